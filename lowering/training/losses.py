"""Cross-entropy's gradient, which saves no float32 logits, and with its linear layer no logits."""

from torch import Tensor

from fusedk.lowering import ops
from fusedk.lowering.ops.linear_loss import gain_for
from fusedk.lowering.ops.losses import logit_gradients
from fusedk.lowering.training.formula import FormulaCall

_LEARNED = ("x", "weight", "bias")


def forward(call: FormulaCall) -> tuple[Tensor, ...]:
    return tuple(call.run(ops.cross_entropy_for_backward, **call.arguments))


def backward(call: FormulaCall, incoming: Tensor, log_sum_exp: Tensor) -> dict[str, Tensor]:
    """Compute the gradient in stock ops, which Inductor fuses with the logits' other gradients."""
    found = logit_gradients(**call.arguments, log_sum_exp=log_sum_exp, incoming=incoming[..., None])
    return {"logits": found}


def forward_in_chunks(call: FormulaCall) -> tuple[Tensor, ...]:
    """Compute the gradients with the loss. That is a scalar, so backward only scales them."""
    wanted = [name in call.wanted for name in _LEARNED]
    return tuple(call.run(ops.cross_entropy_in_chunks, **call.arguments, wanted=wanted))


def backward_in_chunks(call: FormulaCall, incoming: Tensor, *unscaled: Tensor) -> dict[str, Tensor]:
    # A mean over no tokens sends back an infinite gradient, which must reach nothing.
    any_counts = (call["labels"] != call["ignore_index"]).any()
    factor = incoming.where(any_counts, 0) / gain_for(call["x"].dtype, call["scale"], call["cap"])
    found = dict(zip(_LEARNED, unscaled, strict=True))
    return {name: (found[name].float() * factor).to(call[name].dtype) for name in call.wanted}
