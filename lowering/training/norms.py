"""The gradients of norms, which save only their input and recompute its statistics."""

import torch
from torch import Tensor

from fusedk.lowering import ops
from fusedk.lowering.training.formula import FormulaCall


def backward(call: FormulaCall, incoming: Tensor) -> dict[str, Tensor]:
    """Compute the gradients in two ops, which share one kernel in a launch list."""
    given = incoming, call["x"], call["eps"], call.op is ops.layer_norm
    found = {}
    if "x" in call.wanted:
        found["x"] = call.run(ops.norm_gradient, *given, call["weight"], call["weight_offset"])
    if learned := [name for name in ("weight", "bias") if name in call.wanted]:
        dtypes = {call[name].dtype for name in learned}
        dtype = dtypes.pop() if len(dtypes) == 1 else torch.float32
        sums = call.run(ops.norm_weight_gradients, *given, "bias" in learned, dtype)
        found |= {name: sums[name == "bias"].to(call[name].dtype) for name in learned}
    return found
