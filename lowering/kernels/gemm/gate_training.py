"""Plans for a gate in training: in the epilogue of a GEMM on Hopper, or else after it."""

from dataclasses import replace
from typing import Any

from torch import Tensor

from fusedk.lowering import ops
from fusedk.lowering.kernels import table
from fusedk.lowering.kernels.epilogue import activation_of
from fusedk.lowering.kernels.gemm import linear
from fusedk.lowering.kernels.gemm.problem import GatePair, as_matrices
from fusedk.lowering.kernels.layouts import is_vectorised, viewed_as_matrix
from fusedk.lowering.kernels.pointwise.gate import plan_gate
from fusedk.lowering.kernels.records import Launch, Step, supported
from fusedk.lowering.kernels.table import Kernel, enter, with_wgmma
from fusedk.lowering.ops.definition import Op
from fusedk.lowering.runtime.platform import Device


def _step(op: Op[..., Any], result: Any, *args: Any) -> Step:
    return Step(op, op.bind(*args), result)


def _in_epilogue(
    layer: Step, activation: str, pairs: list[tuple[Tensor, Tensor]], device: Device
) -> list[Launch]:
    """Plan the gate's pass in the GEMM's epilogue. `pairs` are the fields of `GatePair`."""
    gemm, copies = linear.as_gemm([layer])
    matrices = [[as_matrices(viewed_as_matrix(x, "a product")) for x in pair] for pair in pairs]
    aligned = all(is_vectorised(x, 8) for pair in matrices for x in (*pair, gemm.ys[0]))
    paired = all(bias is None or is_vectorised(bias, 2) for bias in gemm.biases)
    supported(aligned and paired, "the products are not aligned")
    gate = activation_of(activation, layer.result.dtype, gated=True)
    changes: Any = {"activation": gate, "gate_pair": GatePair(*matrices)}
    return [*copies, *table.plan(replace(gemm, **changes), device)]


def _forward_in_epilogue(step: Step, device: Device) -> list[Launch]:
    y, up, gate = step.results
    layer = Step(ops.gated_linear, step.arguments, y)
    return _in_epilogue(layer, step["activation"], [(gate, up)], device)


def _forward_in_passes(step: Step, device: Device) -> list[Launch]:
    (y, up, gate), activation, launches = step.results, step["activation"], []
    for name, result in (("gate", gate), ("up", up)):
        part = _step(ops.linear, result, step["x"], step[f"{name}_weight"], step[f"{name}_bias"])
        launches += table.plan(part, device)
    return [*launches, *plan_gate(_step(ops.apply_gate, y, up, gate, activation), device)]


def _backward_in_epilogue(step: Step, device: Device) -> list[Launch]:
    of_up, of_gate, y = step.results
    layer = _step(ops.linear, y, step["incoming"], step["weight"].T)
    pairs = [(step["gate"], step["up"]), (of_gate, of_up)]
    return _in_epilogue(layer, step["activation"], pairs, device)


def _backward_in_passes(step: Step, device: Device) -> list[Launch]:
    (of_up, of_gate, y), operands = step.results, (step["incoming"], step["weight"].T)
    given = step["up"], step["gate"], step["activation"]
    of_y = y.new_empty(y.shape)
    return [
        *table.plan(_step(ops.linear, of_y, *operands), device),
        *plan_gate(_step(ops.gate_gradients, (of_up, of_gate), of_y, *given), device),
        *plan_gate(_step(ops.apply_gate, y, *given), device),
    ]


def _cost_in_passes(step: Step, device: Device) -> float:
    return device.architecture.costs.unfused


enter(
    [ops.gated_linear_for_backward],
    Kernel(_forward_in_epilogue, runs_on=with_wgmma),
    Kernel(_forward_in_passes, _cost_in_passes),
)
enter(
    [ops.gradients_through_gate],
    Kernel(_backward_in_epilogue, runs_on=with_wgmma),
    Kernel(_backward_in_passes, _cost_in_passes),
)
