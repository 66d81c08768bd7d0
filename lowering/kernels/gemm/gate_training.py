"""Plans for a gate in training: in the epilogue of a product on Hopper, or else after it."""

from dataclasses import replace
from typing import Any

from torch import Tensor

from fusedk.lowering import ops
from fusedk.lowering.kernels.copies import viewed_as_matrix
from fusedk.lowering.kernels.gemm import linear
from fusedk.lowering.kernels.gemm.formats import Activation
from fusedk.lowering.kernels.gemm.problem import GateProducts, as_matrices
from fusedk.lowering.kernels.gemm.tiled import plan_gemm, suits_warpgroups
from fusedk.lowering.kernels.layouts import is_vectorised
from fusedk.lowering.kernels.pointwise.gate import plan_gate
from fusedk.lowering.kernels.records import Launch, Step
from fusedk.lowering.ops.definition import Op
from fusedk.lowering.runtime.platform import Device


def _step(op: Op[..., Any], result: Any, *args: Any) -> Step:
    return Step(op, op.bind(*args), result)


def _in_epilogue(
    layer: Step, activation: str, pairs: list[tuple[Tensor, Tensor]], device: Device
) -> list[Launch]:
    """Nothing if the layer does not suit it. `pairs` are the fields of `GateProducts`."""
    product, copies = linear.as_product([layer])
    matrices = [[as_matrices(viewed_as_matrix(x, "a product")) for x in pair] for pair in pairs]
    aligned = all(is_vectorised(x, 8) for pair in matrices for x in (*pair, product.ys[0]))
    paired = all(bias is None or is_vectorised(bias, 2) for bias in product.biases)
    if not (aligned and paired and suits_warpgroups(product, device)):
        return []
    changes: Any = {"activation": Activation(activation), "gate_products": GateProducts(*matrices)}
    return [*copies, *plan_gemm(replace(product, **changes), device)]


def plan_forward(step: Step, device: Device) -> list[Launch]:
    (y, up, gate), activation = step.results, step["activation"]
    layer = Step(ops.gated_linear, step.arguments, y)
    if launches := _in_epilogue(layer, activation, [(gate, up)], device):
        return launches
    for name, result in (("gate", gate), ("up", up)):
        part = _step(ops.linear, result, step["x"], step[f"{name}_weight"], step[f"{name}_bias"])
        launches += linear.plan_linear(part, device)
    return [*launches, *plan_gate(_step(ops.apply_gate, y, up, gate, activation), device)]


def plan_backward(step: Step, device: Device) -> list[Launch]:
    (of_up, of_gate, y), operands = step.results, (step["incoming"], step["weight"].T)
    up, gate, activation = given = step["up"], step["gate"], step["activation"]
    pairs = [(gate, up), (of_gate, of_up)]
    if launches := _in_epilogue(_step(ops.linear, y, *operands), activation, pairs, device):
        return launches
    of_y = y.new_empty(y.shape)
    return [
        *linear.plan_linear(_step(ops.linear, of_y, *operands), device),
        *plan_gate(_step(ops.gate_gradients, (of_up, of_gate), of_y, *given), device),
        *plan_gate(_step(ops.apply_gate, y, *given), device),
    ]
