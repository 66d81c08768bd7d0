"""Softmax attention."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from fusedk.lowering.checks import expect, expect_broadcasts, expect_dtype, expect_tensor
from fusedk.lowering.expression.ir import Expression
from fusedk.lowering.expression.pytorch import evaluate
from fusedk.lowering.ops.definition import op
from fusedk.lowering.ops.dropout import check_dropout, dropped
from fusedk.lowering.ops.expressions import common_shape
from fusedk.lowering.shapes import same


def attention_layout(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    bias: Tensor | None,
    sinks: Tensor | None,
    soft_cap: float | None,
    dropout_p: float = 0.0,
    seeds: Tensor | None = None,
    **_: Any,
) -> Tensor:
    expect_tensor("query", query, ["batch", "heads", "queries", "width"])
    batch, heads, queries, width = query.shape
    expect(width > 0, "query has no channels")
    expect_tensor("key", key, [batch, "heads", "keys", width], [query.dtype])
    expect_tensor("value", value, [*key.shape[:3], "width"], [query.dtype])
    expect(
        key.shape[1] > 0 and heads % key.shape[1] == 0,
        f"key has {key.shape[1]} heads, which does not divide the {heads} of query",
    )
    scores = [batch, heads, queries, key.shape[2]]
    if mask is not None:
        expect_dtype("mask", mask.dtype, [torch.bool])
        expect_broadcasts("mask", mask, scores)
    if bias is not None:
        expect_dtype("bias", bias.dtype)
        expect_broadcasts("bias", bias, scores)
    expect_tensor("sinks", sinks, [heads])
    expect(soft_cap is None or soft_cap > 0, f"soft_cap is {soft_cap}, expected more than 0")
    check_dropout(query, dropout_p, seeds)
    return empty_heads(query, value.shape[3])


def empty_heads(like: Tensor, width: Any) -> Tensor:
    """Allocate [batch, head, token, width], token-major in memory as the projections want it."""
    batch, heads, tokens, _ = like.shape
    return like.new_empty(batch, tokens, heads, width).transpose(1, 2)


def visible_keys(query: Tensor, key: Tensor, mask: Tensor | None, causal: bool) -> Tensor | None:
    """`mask` and `causal` as one mask."""
    if not causal:
        return mask
    earlier = query.new_ones(query.shape[2], key.shape[2], dtype=torch.bool).tril()
    return earlier if mask is None else mask & earlier


def needs_scores(arguments: Mapping[str, Any]) -> bool:
    """Whether stock attention cannot do this, so that stock ops would write the scores out."""
    mask = arguments["mask"]
    # Stock kernels add -inf, which hides no NaN. Keys that no query sees can be cleared instead.
    fills = arguments["nan_if_empty"] and mask is not None and not hides_whole_keys(mask)
    extras = any(arguments[name] is not None for name in ("sinks", "soft_cap", "masked_score"))
    return bool(fills or extras or arguments["wide_softmax"])


def hides_whole_keys(mask: Tensor) -> bool:
    """Whether the mask is the same for all heads and queries."""
    return all(same(size, 1) for size in mask.shape[-3:-1])


def scores_of(
    query: Tensor,
    key: Tensor,
    mask: Tensor | None,
    bias: Tensor | None,
    sinks: Tensor | None,
    scale: float | None,
    soft_cap: float | None,
    causal: bool,
    masked_score: float | None,
    round_scores: bool,
) -> Tensor:
    """Compute the scaled, capped, biased and masked scores, in float32."""
    batch, heads, queries, width = query.shape
    groups, keys = key.shape[1:3]
    # Grouped-query heads become rows of one GEMM, so keys and values are not repeated.
    rows = (batch, groups, heads // groups * queries)
    dtype = query.dtype if round_scores else torch.float32
    scores = query.reshape(*rows, width).to(dtype) @ key.to(dtype).mT
    scores = scores.reshape(batch, heads, queries, keys)
    scores = scores * (1 / math.sqrt(width) if scale is None else scale)
    if soft_cap is not None:
        scores = torch.tanh(scores / soft_cap) * soft_cap
    if bias is not None:
        scores = scores + bias
    scores = scores.float()
    if (visible := visible_keys(query, key, mask, causal)) is not None:
        scores = torch.where(visible, scores, -math.inf if masked_score is None else masked_score)
    if sinks is not None:
        scores = torch.cat((scores, sinks.float()[:, None, None].expand(batch, -1, queries, 1)), -1)
    return scores


def weighted_values(
    scores: Tensor,
    value: Tensor,
    nan_if_empty: bool,
    dropout_p: float = 0.0,
    seeds: Tensor | None = None,
) -> Tensor:
    """`softmax(scores) @ value`. The scores may have one more column, for a sink."""
    batch, heads, queries, _ = scores.shape
    groups, keys, width = value.shape[1:]
    weights = scores.softmax(-1) if nan_if_empty else torch.ops.aten._safe_softmax(scores, -1)
    rows = (batch, groups, heads // groups * queries)
    weights = dropped(weights[..., :keys].to(value.dtype), dropout_p, seeds)
    result: Tensor = weights.reshape(*rows, keys) @ value
    return result.reshape(batch, heads, queries, width)


@op(attention_layout)
def attention(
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
) -> Tensor:
    """`softmax(cap(scale · query @ key.mT) + bias) @ value`, over the keys that `mask` keeps.

    The result is `[batch, heads, queries, value width]`, laid out in memory as
    `[batch, queries, heads, value width]`. NaN or infinity in keys and values that are masked out
    need not reach it.

    - `query`: `[batch, heads, queries, width]`.
    - `key`, `value`: `[batch, groups, keys, width]`. `groups` divides `heads`, as in GQA. Values
      may have another width.
    - `mask`: boolean, and true where a key is visible. It broadcasts to
      `[batch, heads, queries, keys]`.
    - `bias`: is added to the scores, and broadcasts as the mask does.
    - `sinks`: `[heads]`, one more score for each head, which has no value.
    - `scale`: by default `1 / sqrt(width)`.
    - `soft_cap`: `cap(s)` is `soft_cap * tanh(s / soft_cap)`.
    - `causal`: query `i` sees keys `0` to `i`, also where there are more keys than queries.
    - `masked_score`: the score of a hidden key, by default `-inf`.
    - `nan_if_empty`: a row whose scores are all `-inf` gives NaN instead of zeros.
    - `round_scores`: scores may be held in the dtype of `query`, as written-out attention holds
      them.
    - `wide_softmax`: gradients are as accurate as those of a softmax in float32, at the cost of one
      more saved tensor.
    """
    scores = scores_of(
        query, key, mask, bias, sinks, scale, soft_cap, causal, masked_score, round_scores
    )
    return weighted_values(scores, value, nan_if_empty)


@op(attention_layout, is_random=True)
def attention_with_dropout(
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
) -> Tensor:
    """`attention` with dropout of its weights.

    On fusedk's kernels it is given `seeds`, one for each head. Otherwise it dissolves.
    """
    scores = scores_of(
        query, key, mask, bias, sinks, scale, soft_cap, causal, masked_score, round_scores
    )
    return weighted_values(scores, value, nan_if_empty, dropout_p, seeds)


def _expression_layout(operands: list[Tensor], bias_dtype: torch.dtype, **others: Any) -> Tensor:
    bias = others["query"].new_empty((), dtype=bias_dtype).expand(common_shape(operands))
    return attention_layout(bias=bias, **others)


def _bias_of(expression: str, operands: list[Tensor], bias_dtype: torch.dtype) -> Tensor:
    return evaluate(Expression.parse(expression), operands).to(bias_dtype)


@op(_expression_layout)
def attention_with_expression(
    expression: str,
    operands: list[Tensor],
    bias_dtype: torch.dtype,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None = None,
    sinks: Tensor | None = None,
    scale: float | None = None,
    soft_cap: float | None = None,
    causal: bool = False,
    masked_score: float | None = None,
    nan_if_empty: bool = False,
    round_scores: bool = False,
    wide_softmax: bool = False,
) -> Tensor:
    """`attention` whose bias is an expression of operands that broadcast.

    `expression` is an `Expression`, serialised, whose values `bias_dtype` holds exactly.
    """
    bias = _bias_of(expression, operands, bias_dtype)
    scores = scores_of(
        query, key, mask, bias, sinks, scale, soft_cap, causal, masked_score, round_scores
    )
    return weighted_values(scores, value, nan_if_empty)


@attention_with_expression.vendor_spelling
def _with_stored_bias(
    expression: str, operands: list[Tensor], bias_dtype: torch.dtype, **others: Any
) -> Any:
    return attention.vendor(bias=_bias_of(expression, operands, bias_dtype), **others)
