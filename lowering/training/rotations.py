"""A rotation is linear, so its gradient is its transpose, which runs on the same kernel."""

from torch import Tensor

from fusedk.lowering.kernels.records import supported
from fusedk.lowering.training.formula import FormulaCall


def backward(call: FormulaCall, incoming: Tensor) -> dict[str, Tensor]:
    supported(set(call.wanted) == {"x"}, "its tables need a gradient")
    transposed = {"x": incoming, "dtype": call["x"].dtype, "backward": not call["backward"]}
    return {"x": call.run(call.op, **call.arguments | transposed)}
