"""Cross-entropy of logits, and its gradient."""

from typing import Any

import torch
from torch import Tensor

from fusedk.lowering.checks import expect, expect_rows, expect_tensor, expect_writable
from fusedk.lowering.ops.definition import op
from fusedk.lowering.ops.indices import bounds_checked


def _losses_layout(logits: Tensor, labels: Tensor, **_: Any) -> Tensor:
    expect_rows("logits", logits)
    expect(logits.shape[-1] > 0, "logits has no classes")
    expect_tensor("labels", labels, logits.shape[:-1], [torch.int64])
    return labels.new_empty(labels.shape, dtype=torch.float32)


def _is_label(logits: Tensor, labels: Tensor) -> Tensor:
    """Return a one-hot mask. Unlike a gather's, its gradient fuses with the softmax's."""
    return torch.arange(logits.shape[-1], device=logits.device) == labels[..., None]


def _forward_layout(**given: Any) -> tuple[Tensor, Tensor]:
    losses = _losses_layout(**given)
    return losses, losses.new_empty(*losses.shape, 2)


def capped_logits(logits: Tensor, scale: float, cap: float | None) -> Tensor:
    scaled = logits.float() * scale if scale != 1 else logits.float()
    return scaled if cap is None else scaled.tanh() * cap


@op(_forward_layout)
def cross_entropy_for_backward(
    logits: Tensor,
    labels: Tensor,
    ignore_index: int = -100,
    smoothing: float = 0.0,
    scale: float = 1.0,
    cap: float | None = None,
) -> tuple[Tensor, Tensor]:
    """`cross_entropy`, and each row's log-sum-exp. Both are 0 for an ignored row.

    The log-sum-exp comes as two terms, the row's maximum and the rest. Where a huge bias masks a
    whole row, their sum would round to that bias.
    """
    counts, wide = labels != ignore_index, capped_logits(logits, scale, cap)
    labels = bounds_checked(labels.where(counts, 0), logits.shape[-1])
    peak = wide.detach().amax(-1, keepdim=True)
    shifted = wide - peak
    rest = shifted.exp().sum(-1, keepdim=True).log()
    expected = shifted.where(_is_label(logits, labels), 0).sum(-1)
    if smoothing:
        expected = (1 - smoothing) * expected + smoothing * shifted.mean(-1)
    losses = rest[..., 0] - expected
    return losses.where(counts, 0), torch.cat((peak, rest), -1).where(counts[..., None], 0)


@op(_losses_layout)
def cross_entropy(
    logits: Tensor,
    labels: Tensor,
    ignore_index: int = -100,
    smoothing: float = 0.0,
    scale: float = 1.0,
    cap: float | None = None,
) -> Tensor:
    """The loss of each row, in float32, with labels smoothed as in `F.cross_entropy`.

    The softmax is of `logits * scale`, or with a `cap` of `tanh(logits * scale) * cap`.
    """
    given = (logits, labels, ignore_index, smoothing, scale, cap)
    return cross_entropy_for_backward.reference(*given)[0]


def logit_gradients(
    logits: Tensor,
    labels: Tensor,
    ignore_index: int,
    smoothing: float,
    scale: float,
    cap: float | None,
    log_sum_exp: Tensor,
    incoming: Tensor | float,
) -> Tensor:
    wide = capped_logits(logits, scale, cap)
    probabilities = (wide - log_sum_exp[..., :1] - log_sum_exp[..., 1:]).exp()
    targets = _is_label(logits, labels).float()
    if smoothing:
        targets = (1 - smoothing) * targets + smoothing / logits.shape[-1]
    slopes = probabilities - targets
    if cap is not None:
        slopes = slopes * cap * (1 - (logits.float() * scale).tanh().square())
    counts = (labels != ignore_index)[..., None]
    return (slopes * (incoming * scale)).where(counts, 0).to(logits.dtype)


def _in_place_layout(logits: Tensor, **given: Any) -> Tensor:
    expect_writable("logits", logits)
    return _losses_layout(logits, **given)


@op(_in_place_layout, writes=["logits"])
def cross_entropy_in_place(
    logits: Tensor,
    labels: Tensor,
    ignore_index: int = -100,
    smoothing: float = 0.0,
    scale: float = 1.0,
    cap: float | None = None,
    gain: float = 1.0,
) -> Tensor:
    """`cross_entropy`. The logits are replaced with their gradients, times `gain`."""
    given = (logits, labels, ignore_index, smoothing, scale, cap)
    losses, log_sum_exp = cross_entropy_for_backward.reference(*given)
    logits.copy_(logit_gradients(*given, log_sum_exp, gain))
    return losses
