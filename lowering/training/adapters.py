"""The gradients of LoRA's projections, and of a gate of two adapted layers. None saves a result."""

from torch import Tensor

from fusedk.lowering import ops
from fusedk.lowering.shapes import as_matrix
from fusedk.lowering.training.formula import FormulaCall


def projection_backward(call: FormulaCall, incoming: Tensor) -> dict[str, Tensor]:
    found = {}
    if "down" in call.wanted:
        found["down"] = call.run(ops.linear, as_matrix(incoming).T, as_matrix(call["x"]).T)
    if "x" in call.wanted:
        found["x"] = call.run(ops.linear, incoming, call["down"].T)
    return found


def sum_backward(call: FormulaCall, incoming: Tensor) -> dict[str, Tensor]:
    found, scale = {"y": incoming}, call["scale"]
    if "up" in call.wanted:
        found["up"] = call.run(ops.linear, as_matrix(incoming).T, as_matrix(call["low"]).T) * scale
    if "low" in call.wanted:
        found["low"] = call.run(ops.linear, incoming, call["up"].T) * scale
    return found


def gate_backward(call: FormulaCall, incoming: Tensor) -> dict[str, Tensor]:
    of_h, of_gate = call.run(ops.gate_gradients, incoming, *call.arguments.values())
    return {"h": of_h, "separate_gate": of_gate}
