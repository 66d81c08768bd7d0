"""Attention's gradient, which saves the result and each row's log-sum-exp, but no weights."""

from torch import Tensor

from fusedk.lowering import ops
from fusedk.lowering.training.formula import FormulaCall


def forward(call: FormulaCall) -> tuple[Tensor, ...]:
    result, log_sum_exp, wide = call.run(ops.attention_for_backward, **call.arguments)
    return result, wide if call["wide_softmax"] else result, log_sum_exp


def backward(
    call: FormulaCall, incoming: Tensor, result: Tensor, log_sum_exp: Tensor
) -> dict[str, Tensor]:
    given = {name: x for name, x in call.arguments.items() if name not in ("sinks", "wide_softmax")}
    of_bias = "bias" in call.wanted
    *of_heads, sums, of_scores = call.run(
        ops.attention_gradients, incoming, result, log_sum_exp, **given, of_bias=of_bias
    )
    found = dict(zip(("query", "key", "value"), of_heads, strict=True))
    if of_bias:
        found["bias"] = of_scores.sum_to_size(call["bias"].shape)
    if "sinks" in call.wanted:
        weights = (call["sinks"][:, None] - log_sum_exp[..., 0] - log_sum_exp[..., 1]).exp()
        found["sinks"] = -(weights * sums).sum((0, 2)).to(call["sinks"].dtype)
    return found
