"""The gradient of a layer whose weight is quantised and frozen, as in QLoRA.

The backward pass expands the weight for its one GEMM, so no expanded weight is kept.
"""

from torch import Tensor

from fusedk.lowering import ops
from fusedk.lowering.kernels.records import supported
from fusedk.lowering.ops.definition import Arguments
from fusedk.lowering.ops.narrow_weights import PARTS, NarrowWeight
from fusedk.lowering.training.formula import FormulaCall
from fusedk.lowering.training.products import sum_of_rows

_LEARNED_SCALES = "its scales are learned"


def check(arguments: Arguments) -> None:
    plain = all(arguments[name] is None for name in ("x_scales", "activation", "gate_weight"))
    supported(plain, "fusedk has a gradient only for a plain layer on stored weights")
    fixed = all(arguments[name] is None or not arguments[name].requires_grad for name in PARTS)
    supported(fixed, _LEARNED_SCALES)


def backward(call: FormulaCall, incoming: Tensor) -> dict[str, Tensor]:
    supported({*call.wanted} <= {"x", "bias", "residual"}, _LEARNED_SCALES)
    found = {"residual": incoming}
    if "bias" in call.wanted:
        found["bias"] = sum_of_rows(call, incoming)
    if "x" in call.wanted:
        stored = NarrowWeight.of(call.arguments).arguments
        weight = call.run(ops.expand_weight, incoming.dtype, **stored)
        found["x"] = call.run(ops.linear, incoming, weight.T)
    return found
