"""A norm keeps only its input. Its statistics cost nothing to compute again."""

from typing import Any

from torch import Tensor

from fusedk.lowering import ops
from fusedk.lowering.training.formula import FormulaCall


def backward(call: FormulaCall, incoming: Tensor) -> dict[str, Tensor]:
    given: dict[str, Any] = {name: call[name] for name in ("x", "weight", "eps", "weight_offset")}
    results = call.run(ops.norm_gradients, incoming, **given, centred=call.op is ops.layer_norm)
    found = dict(zip(("x", "weight", "bias"), results, strict=True))
    return {name: found[name].to(call[name].dtype) for name in call.wanted}
