"""Plans for the four forms of grouped GEMM."""

from fusedk.lowering import ops
from fusedk.lowering.kernels import table
from fusedk.lowering.kernels.epilogue import Epilogue
from fusedk.lowering.kernels.gemm.groups import Groups
from fusedk.lowering.kernels.gemm.problem import Gemm, as_matrices
from fusedk.lowering.kernels.records import Launch, Step, supported
from fusedk.lowering.kernels.table import Kernel, enter
from fusedk.lowering.ops.grouped import as_weights
from fusedk.lowering.runtime.platform import Device

# The names under which ops take their groups' sizes, and the form of each.
_FORMS = {"groups": "ids", "ends": "ends", "counts": "counts", "lengths": "lengths"}


def groups_of(step: Step, count: int, rows: int) -> Groups:
    """The step's groups. `rows` is the length of the axis that they share, or each has."""
    supported(count or not step["out"].numel(), "there are no groups")
    (name,) = _FORMS.keys() & step.arguments.keys()
    expected = rows if name == "counts" else rows // max(count, 1)
    return Groups(_FORMS[name], step[name], max(step.arguments.get("expected_rows") or expected, 1))


def plan_grouped(step: Step, device: Device) -> list[Launch]:
    a, b = step["a"], as_weights(step["b"], step.arguments.get("layout", "nt"))
    out = step.arguments.get("out", step.result)
    count = len(out if "lengths" in step.arguments else b)
    if not out.numel():
        return []
    groups = groups_of(step, count, a.shape[-2])
    if groups.cuts_sum:
        a, b = a.mT, b.mT
    addend = step.arguments.get("addend")
    gemm = Gemm(
        as_matrices(a, count),
        [as_matrices(b, count)],
        [as_matrices(out, count)],
        epilogue=Epilogue.adding(addend, out.dtype).viewed(lambda x: as_matrices(x, count)),
        groups=groups,
    )
    return table.plan(gemm, device)


enter(
    [ops.grouped_gemm, ops.k_grouped_gemm, ops.masked_grouped_gemm, ops.prefix_grouped_gemm],
    Kernel(plan_grouped, anchors=True),
)
enter([ops.group_products], Kernel(plan_grouped))
