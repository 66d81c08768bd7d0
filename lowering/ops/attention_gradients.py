"""Attention's forward and backward passes in training. Only its gradient formula uses them."""

import math
from typing import Any

import torch
from torch import Tensor

from fusedk.lowering.checks import expect, expect_tensor
from fusedk.lowering.ops.definition import op
from fusedk.lowering.ops.dropout import dropped
from fusedk.lowering.ops.softmax_attention import (
    attention_layout,
    empty_heads,
    scores_of,
    visible_keys,
    weighted_values,
)


def _forward_layout(wide_softmax: bool = False, **given: Any) -> tuple[Tensor, Tensor, Tensor]:
    result = attention_layout(**given)
    expect(not given["dropout_p"] or given["seeds"] is not None, "dropout needs its seeds")
    terms = result.new_empty(*result.shape[:3], 2, dtype=torch.float32)
    return result, terms, terms.new_empty(*result.shape[:3], result.shape[3] if wide_softmax else 0)


@op(_forward_layout)
def attention_for_backward(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None = None,
    bias: Tensor | None = None,
    sinks: Tensor | None = None,
    scale: float | None = None,
    soft_cap: float | None = None,
    causal: bool = False,
    masked_score: float | None = None,
    nan_if_empty: bool = False,
    round_scores: bool = False,
    wide_softmax: bool = False,
    dropout_p: float = 0.0,
    seeds: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """`attention`, each row's log-sum-exp, and the result in float32.

    The log-sum-exp comes as two terms, its float32 value and the rounding error: where a huge bias
    masks a whole row, the first is only that bias. Without `wide_softmax`, the float32 result is
    empty.
    """
    options = (mask, bias, sinks, scale, soft_cap, causal, masked_score)
    scores = scores_of(query, key, *options, round_scores)
    rounded = scores.logsumexp(-1, keepdim=True)
    remainder = (scores - rounded).logsumexp(-1, keepdim=True).where(rounded != -math.inf, 0)
    result = weighted_values(scores, value, nan_if_empty, dropout_p, seeds)
    wide = rounded.new_empty(*rounded.shape[:3], 0)
    if wide_softmax:
        wide = weighted_values(scores, value.float(), nan_if_empty, dropout_p, seeds)
    return result, torch.cat((rounded, remainder), -1), wide


def _gradients_layout(
    incoming: Tensor, result: Tensor, log_sum_exp: Tensor, of_bias: bool, **given: Any
) -> tuple[Tensor, ...]:
    like, terms, _ = _forward_layout(**given, sinks=None)
    expect_tensor("incoming", incoming, like.shape, [like.dtype])
    expect_tensor("result", result, like.shape, [like.dtype, torch.float32])
    expect_tensor("log_sum_exp", log_sum_exp, terms.shape, [terms.dtype])
    expect(not of_bias or given["bias"] is not None, "of_bias is set, but there is no bias")
    operands, rows = [given[name] for name in ("query", "key", "value")], like.shape[:3]
    scores = given["bias"].new_empty(*rows, operands[1].shape[2]) if of_bias else like.new_empty(0)
    return *(empty_heads(x, x.shape[3]) for x in operands), terms.new_empty(rows), scores


@op(_gradients_layout)
def attention_gradients(
    incoming: Tensor,
    result: Tensor,
    log_sum_exp: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None = None,
    bias: Tensor | None = None,
    scale: float | None = None,
    soft_cap: float | None = None,
    causal: bool = False,
    masked_score: float | None = None,
    nan_if_empty: bool = False,
    round_scores: bool = False,
    of_bias: bool = False,
    dropout_p: float = 0.0,
    seeds: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    """The gradients of `attention`'s operands, and each row's sum of `incoming * result`.

    The last result is the bias's gradient in the scores' shape, and is empty without `of_bias`.
    Where one key has nearly all the weight, a kernel's gradients are only as accurate as `result`.
    """
    heads, groups = query.shape[1], key.shape[1]
    scores = scores_of(
        query, key, mask, bias, None, scale, soft_cap, causal, masked_score, round_scores
    )
    rounded, remainder = log_sum_exp[..., :1], log_sum_exp[..., 1:]
    weights = (scores - rounded - remainder).exp()
    weights = weights.where(rounded != -math.inf, math.nan if nan_if_empty else 0)

    q, gradient = query.float(), incoming.float()
    k, v = (x.float().repeat_interleave(heads // groups, 1) for x in (key, value))
    of_weights = dropped(gradient @ v.mT, dropout_p, seeds)
    sums = (weights * of_weights).sum(-1)
    of_scores = weights * (of_weights - sums[..., None])
    if (visible := visible_keys(query, key, mask, causal)) is not None:
        of_scores = of_scores.where(visible, 0)
    scale = 1 / math.sqrt(query.shape[3]) if scale is None else scale
    of_products = of_scores * scale
    if soft_cap is not None:
        of_products = of_products * (1 - torch.tanh(q @ k.mT * scale / soft_cap).square())

    def by_group(x: Tensor) -> Tensor:
        return torch.unflatten(x, 1, (groups, heads // groups)).sum(2).to(query.dtype)

    return (
        (of_products @ k).to(query.dtype),
        by_group(of_products.mT @ q),
        by_group(dropped(weights, dropout_p, seeds).mT @ gradient),
        sums,
        of_scores.to(bias.dtype) if of_bias and bias is not None else query.new_empty(0),
    )
