"""The short causal convolution before linear attention, which has a filter for each channel."""

import torch
import torch.nn.functional as F
from torch import Tensor

from fusedk.lowering.checks import expect, expect_tensor, expect_writable
from fusedk.lowering.ops.definition import op

MOST_TAPS = 8


def _layout(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    expect_tensor("x", x, ["batch", "tokens", "channels"])
    expect_tensor("weight", weight, [x.shape[2], "taps"], [x.dtype])
    expect(0 < weight.shape[1] <= MOST_TAPS, f"weight must have 1 to {MOST_TAPS} taps")
    expect_tensor("bias", bias, [x.shape[2]], [x.dtype])
    return x.new_empty(x.shape)


def _filtered(inputs: list[Tensor], weight: Tensor, bias: Tensor | None) -> Tensor:
    """Apply the taps and SiLU as pointwise ops, which Inductor fuses into one kernel."""
    terms = [x.float() * weight[:, tap].float() for tap, x in enumerate(inputs)]
    total = sum(terms[1:], terms[0] if bias is None else terms[0] + bias.float())
    return F.silu(total).to(weight.dtype)


@op(_layout)
def short_convolution(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """A causal convolution with a short filter for each channel, and then SiLU."""
    taps = int(weight.shape[1])
    padded = F.pad(x, (0, 0, taps - 1, 0))
    return _filtered([padded.narrow(1, tap, x.shape[1]) for tap in range(taps)], weight, bias)


def _step_layout(history: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    expect_tensor("x", x, ["batch", "channels"])
    _layout(x[:, None], weight, bias)
    expect_tensor("history", history, [*x.shape, "tokens"], [x.dtype])
    fits = max(weight.shape[1] - 1, 1) <= history.shape[2] <= MOST_TAPS
    expect(fits, f"history has {history.shape[2]} tokens, for {weight.shape[1]} taps")
    expect_writable("history", history)
    return x.new_empty(x.shape)


@op(_step_layout, writes=["history"])
def convolution_step(
    history: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None = None
) -> Tensor:
    """`short_convolution` of one new token, which is shifted into `history` in place."""
    window = torch.cat((history, x[..., None]), -1)
    history.copy_(window[..., 1:])
    return _filtered(list(window[..., -weight.shape[1] :].unbind(-1)), weight, bias)
