"""Plans for the block-scaled GEMMs that are stored in a tensor of the caller's."""

from dataclasses import replace

from torch import Tensor

from fusedk.lowering.kernels import table
from fusedk.lowering.kernels.copies import plan_copy
from fusedk.lowering.kernels.epilogue import Epilogue
from fusedk.lowering.kernels.gemm.formats import extents_of
from fusedk.lowering.kernels.gemm.grouped import groups_of
from fusedk.lowering.kernels.gemm.groups import Groups
from fusedk.lowering.kernels.gemm.problem import as_matrices, scaled_gemm_of
from fusedk.lowering.kernels.records import Launch, Step, supported
from fusedk.lowering.kernels.table import Kernel, enter
from fusedk.lowering.library.fp8.gemm import (
    around_gaps,
    gapped_gemm,
    heads_in,
    scaled_einsum,
    scaled_gemm,
)
from fusedk.lowering.library.fp8.grouped import (
    depth_of,
    grouped_operands,
    scaled_grouped_gemm,
    scaled_k_grouped_gemm,
    scaled_masked_grouped_gemm,
    scaled_prefix_grouped_gemm,
)
from fusedk.lowering.library.fp8.operands import operands_in
from fusedk.lowering.ops.blocks import Scaled
from fusedk.lowering.ops.grouped import ALIGNMENT
from fusedk.lowering.runtime.platform import Device


def _plan(
    device: Device,
    a: Scaled,
    b: Scaled,
    out: Tensor,
    addend: Tensor | None = None,
    groups: Groups | None = None,
    concatenated: bool = False,
) -> list[Launch]:
    if not out.numel():
        return []
    launches: list[Launch] = []
    gemm = scaled_gemm_of(a, [b], [out], launches, groups, concatenated)
    if addend is not None:
        epilogue = Epilogue.adding(as_matrices(addend, len(gemm.a)), out.dtype)
        gemm = replace(gemm, epilogue=epilogue)
    return [*launches, *table.plan(gemm, device)]


def plan_dense(step: Step, device: Device) -> list[Launch]:
    return _plan(device, *operands_in(step.arguments), step["out"], step["addend"])


def plan_einsum(step: Step, device: Device) -> list[Launch]:
    return _plan(device, *heads_in(step.arguments))


def plan_grouped(step: Step, device: Device) -> list[Launch]:
    a, b = grouped_operands(step.arguments)
    return _plan(device, a, b, step["out"], groups=groups_of(step, b.shape[0], a.shape[-2]))


def plan_k_grouped(step: Step, device: Device) -> list[Launch]:
    out, stacked = step["out"], step["layout"] == "tn"
    depth = depth_of(step["a"], out.shape[1], step["layout"])

    def operand(name: str, rows: int) -> Scaled:
        x, scales = step[name], step[f"{name}_scales"]
        supported(stacked or x.is_contiguous(), "the groups' matrices are strided")
        views = (x.T, scales.T) if stacked else (x.view(rows, depth), scales)
        return Scaled(*views, block=(1, ALIGNMENT))

    a, b = operand("a", out.shape[1]), operand("b", out.shape[2])
    groups = groups_of(step, len(out), depth)
    return _plan(device, a, b, out, step["addend"], groups, concatenated=not stacked)


def plan_gapped(step: Step, device: Device) -> list[Launch]:
    """Plan a GEMM over heads for each side of the gaps, or copy where a block spans a gap."""
    (a, b), (left, _, right) = operands_in(step.arguments), step["splits"]
    sides = around_gaps(step["out"], *step["splits"])
    heads, block = len(sides[0]), extents_of(b)[0]
    if not step["out"].numel():
        return []
    if left % block or right % block or b.packed_axis == -2:
        whole = step["out"].new_empty(a.shape[0], b.shape[0])
        parts = whole.view(len(whole), heads, -1).transpose(0, 1).split([left, right], 2)
        copies = (plan_copy(x, y) for x, y in zip(parts, sides, strict=True) if y.numel())
        return [*_plan(device, a, b, whole), *copies]

    data = b.data.unflatten(0, (heads, -1)).split([left, right], 1)
    scales = b.scales.unflatten(0, (heads, -1)).split([left // block, right // block], 1)
    return [
        launch
        for x, its_scales, y in zip(data, scales, sides, strict=True)
        for launch in _plan(device, a, replace(b, data=x, scales=its_scales), y)
    ]


enter([scaled_gemm], Kernel(plan_dense, anchors=True))
enter([scaled_einsum], Kernel(plan_einsum, anchors=True))
enter([gapped_gemm], Kernel(plan_gapped, anchors=True))
enter([scaled_k_grouped_gemm], Kernel(plan_k_grouped, anchors=True))
enter(
    [scaled_grouped_gemm, scaled_masked_grouped_gemm, scaled_prefix_grouped_gemm],
    Kernel(plan_grouped, anchors=True),
)
