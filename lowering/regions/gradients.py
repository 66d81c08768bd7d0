"""The steps of a backward pass that share their launches."""

from functools import partial

from fusedk.lowering import ops
from fusedk.lowering.kernels.gemm import linear
from fusedk.lowering.kernels.layouts import is_same_view
from fusedk.lowering.kernels.norm.gradients import plan_norm_gradients
from fusedk.lowering.kernels.pointwise.expressions import expression_of
from fusedk.lowering.kernels.records import Step
from fusedk.lowering.regions.dataflow import Dataflow
from fusedk.lowering.regions.sharing import Attempts, Fusion, fused
from fusedk.lowering.runtime.platform import Device


def _partner_of(of_x: Step, flow: Dataflow) -> Step | None:
    """The gradients of the same norm's weights."""
    for step, _ in flow.readers(of_x["incoming"]):
        if step.op is ops.norm_weight_gradients:
            same_tensors = all(is_same_view(step[name], of_x[name]) for name in ("incoming", "x"))
            if same_tensors and all(step[name] == of_x[name] for name in ("eps", "centred")):
                return step
    return None


def _one_pass(first: Step | None, of_x: Step, flow: Dataflow, device: Device) -> Fusion:
    steps = [*filter(None, [first, of_x, of_weights := _partner_of(of_x, flow)])]
    uses = flow.uses(first.result) if first else []
    stores_first = uses is None or any(reader not in steps for reader, _ in uses)
    launches = plan_norm_gradients(of_x, of_weights, device, first, stores_first)
    return fused(steps, [of_x["x"], *steps[0].operands.values()], launches)


def of_norm(step: Step, flow: Dataflow, device: Device) -> Attempts:
    if _partner_of(step, flow):
        yield partial(_one_pass, None, step, flow, device)


def after_pointwise(step: Step, flow: Dataflow, device: Device) -> Attempts:
    """A sum of gradients, in the pass of the norm that it flows into."""
    for reader, x in flow.readers(step.result):
        flows_in = reader.op is ops.norm_gradient and x is reader["incoming"]
        if flows_in and is_same_view(x, step.result):
            yield partial(_one_pass, step, reader, flow, device)


def of_bias(step: Step, flow: Dataflow, device: Device) -> Attempts:
    """The sums of a matrix's columns, within a GEMM that sums over the same rows."""
    expression, (matrix, *others) = expression_of(step)
    is_plain = expression.is_identity and not others and step["reduction"] == "sum"
    if not (is_plain and matrix.ndim == 2 and list(step["dims"]) == [0]):
        return

    def fuse(layer: Step, name: str) -> Fusion:
        launches = linear.plan_with_sums(layer, layer[name], step.result.view(-1), device)
        return fused([step, layer], [layer["x"]], launches)

    for layer, _ in flow.readers(matrix):
        if layer.op is ops.linear and flow.kernels.get(layer) is linear.TILED:
            names = (name for name in ("x", "weight") if is_same_view(layer[name], matrix.T))
            yield from (partial(fuse, layer, name) for name in names)
