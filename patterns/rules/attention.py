"""Softmax attention, stock or written out, and the copies and scalings in front of it."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from itertools import dropwhile
from typing import Any, NoReturn

import torch
from torch import Tensor, fx

from fusedk.lowering import ops
from fusedk.lowering.graph.effects import under_autocast
from fusedk.lowering.graph.nodes import aten, named_arguments, value_of
from fusedk.lowering.shapes import same, same_shape
from fusedk.patterns.language import (
    ANYTHING,
    PREVIOUS,
    Call,
    Pattern,
    argument,
    call,
    chain,
    one_of,
    tensor,
)
from fusedk.patterns.matcher import Miss, require, rule
from fusedk.patterns.pieces.equations import Labelled, parse
from fusedk.patterns.pieces.scores import (
    NEUTRAL_STEP,
    SCORE_STEP,
    Heads,
    Scores,
    is_shared_by_heads,
    queries_moved,
)
from fusedk.patterns.spellings import (
    as_dtype,
    as_shape,
    channels,
    expanded,
    item,
    joined_last,
    matmul,
    require_floats,
    require_last,
    specialised,
)

query, key, value = tensor("query"), tensor("key"), tensor("value")


def _swaps_last_axes(node: fx.Node) -> bool:
    rank = value_of(node).ndim
    arguments = named_arguments(node)
    order = list(range(rank))
    if "dims" in arguments:
        return [axis % rank for axis in arguments["dims"]] == [*order[:-2], rank - 1, rank - 2]
    return sorted(arguments[name] % rank for name in ("dim0", "dim1")) == order[-2:]


def _transposed(x: Pattern) -> Pattern:
    swap = call(aten.transpose.int, x, ANYTHING, ANYTHING) | call(aten.permute.default, x, ANYTHING)
    return call(aten.mT.default, x) | swap.where(_swaps_last_axes)


def _less_row_maximum(x: Pattern) -> Pattern:
    """`x - max(x)`. The rule checks the axis."""
    rows = tensor("shifted")
    peak = item(call(aten.max.dim, rows, keep="peak"), 0) | call(
        aten.amax.default, rows, keep="peak"
    )
    return x.named("shifted") - (call(aten.detach.default, peak) | peak)


def _normalised_powers(x: Pattern) -> Pattern:
    total = call(aten.sum.dim_IntList, tensor("powers"), dtype=None, keep="softmax")
    return call(aten.exp.default, x).named("powers") / total


def _softmax(x: Pattern) -> Pattern:
    shifted = _less_row_maximum(x)
    return call(aten.softmax.int, shifted | x, keep="softmax") | _normalised_powers(shifted)


_keys = _transposed(key) | tensor("transposed_key")
_product = one_of(
    matmul(query, _keys),
    call(aten.baddbmm.default, ANYTHING, query, _keys, keep="baddbmm"),
    call(ops.einsum, argument("score_equation"), [query, key]),
)
_scores = chain("steps", _product.named("product"), SCORE_STEP)
# For one query the expansion changes nothing, and has been dropped.
_sink_column = call(aten.expand.default, tensor("sinks"), ANYTHING) | tensor("sinks")
_LATER_STEP = NEUTRAL_STEP | call(aten.dropout.default, PREVIOUS, keep="dropout")
_weights = chain(
    "later_steps",
    _softmax(_scores) | channels(_softmax(joined_last([_scores, _sink_column])), "kept"),
    _LATER_STEP,
).named("weights")
_output_equation = argument("output_equation")


@rule(
    matmul(_weights, value)
    | call(ops.einsum, _output_equation, [_weights, value]).meaning("weights_first", True)
    | call(ops.einsum, _output_equation, [value, _weights]).meaning("weights_first", False),
    site="attention",
)
def recognise_written_out(
    query: Tensor,
    value: Tensor,
    product: Tensor,
    steps: list[dict[str, Any]],
    softmax: Call,
    later_steps: list[dict[str, Any]],
    weights: Tensor,
    result: Tensor,
    key: Tensor | None = None,
    transposed_key: Tensor | None = None,
    baddbmm: Call | None = None,
    peak: Call | None = None,
    sinks: Tensor | None = None,
    kept: Any = None,
    score_equation: str | None = None,
    output_equation: str | None = None,
    weights_first: bool = True,
) -> Tensor:
    stages = [product, *(step["result"] for step in (*steps, *later_steps))]
    require_floats(query, value, softmax.result, *stages)
    for what, reduction in (("softmax", softmax), ("the maximum", peak)):
        if reduction is not None:
            require_last(reduction["dim"], reduction["self"], f"{what} is")
            require(reduction.arguments.get("keepdim", True), f"{what} drops its axis")
    dropouts = (step["dropout"] for step in later_steps if "dropout" in step)
    rates = [specialised(x["p"]) for x in dropouts if x["train"] and not same(x["p"], 0)]
    require(len(rates) < 2, "its weights are dropped twice")
    if key is None:
        assert transposed_key is not None
        require(transposed_key.ndim > 1, "the keys are a vector")
        key = transposed_key.mT
    query_axis, restore = -2, None
    if score_equation is not None:
        query, key, query_axis = _score_operands(score_equation, query, key)
    if query_axis != -2:
        kept_shape = all(same_shape(x.shape[:-1], product.shape[:-1]) for x in stages)
        require(kept_shape and output_equation, "the scores' axes of queries and heads are mixed")
    if output_equation is not None:
        value, restore = _value_operand(output_equation, weights, value, weights_first, query_axis)
    require(min(query.ndim, value.ndim) > 1, "the queries or values are a vector")

    heads = Heads.of(stages, query_axis)
    if sinks is not None:
        require(kept.are(0, product.shape[-1]), "the sink's column is not the one dropped")
        heads, sinks = _heads_with_sinks(sinks, stages[len(steps)], query_axis)
    spans = _spans(heads.leading(weights), value)
    require(spans, "the values have more heads or batches than the scores")
    scores = Scores(heads.operand(as_dtype(query, product.dtype), product), heads)
    if baddbmm is not None:
        scores.multiply(specialised(baddbmm["alpha"], query.shape[-1]), product)
        if (beta := specialised(baddbmm["beta"])) != 0:
            scores.add(baddbmm["self"] if beta == 1 else baddbmm["self"] * beta, product)
    for step in steps:
        scores.follow(step)

    grouped = is_shared_by_heads(key) and is_shared_by_heads(value)
    grouped &= same_shape(heads.leading(product)[-1:], heads.leading(weights)[-1:])
    key = heads.operand(as_dtype(key, product.dtype), product, grouped)
    value = heads.operand(as_dtype(value, result.dtype), weights, grouped)
    # Scores may be float32 beside 16-bit values; `absorb_upcasts` then takes these casts back.
    dtype = product.dtype if product.dtype == value.dtype else torch.float32
    # A mask that was drawn before the weights were broadcast is shared by several heads.
    require(not rates or same(weights.numel(), stages[len(steps)].numel()), "heads share a mask")
    output = _attention_with(*rates or [0])(
        as_dtype(scores.query, dtype),
        as_dtype(key, dtype),
        as_dtype(value, dtype),
        mask=scores.mask,
        bias=scores.bias,
        sinks=sinks,
        scale=scores.scale,
        soft_cap=scores.cap,
        masked_score=None if scores.fill == -math.inf else scores.fill,
        nan_if_empty=True,
        round_scores=dtype != torch.float32 and not scores.widened,
        wide_softmax=result.requires_grad and dtype != softmax.result.dtype == torch.float32,
    )
    shape = [*queries_moved(weights.shape, query_axis)[:-1], value.shape[-1]]
    output = as_shape(as_dtype(output, result.dtype), shape)
    return output if restore is None else Labelled(output, restore[0]).arranged(restore[1])


def _attention_with(dropout_p: float) -> Callable[..., Tensor]:
    require(0 <= dropout_p < 1, "its dropout keeps nothing")
    return partial(ops.attention_with_dropout, dropout_p=dropout_p) if dropout_p else ops.attention


def _spans(leading: Sequence[Any], x: Tensor) -> bool:
    """Whether the leading axes of `x` broadcast to these."""
    sizes = zip(reversed(x.shape[:-2]), reversed(leading), strict=False)
    return x.ndim - 2 <= len(leading) and all(same(n, 1) or same(n, m) for n, m in sizes)


def _heads_with_sinks(sinks: Tensor, scores: Tensor, query_axis: int) -> tuple[Heads, Tensor]:
    """Every axis along which the sinks vary counts among the heads."""
    *own, queries, _ = queries_moved([1] * (scores.ndim - sinks.ndim) + [*sinks.shape], query_axis)
    require(same(queries, 1), "each query has a sink of its own")
    axes = max(len(list(dropwhile(lambda size: same(size, 1), own))), 1)
    heads = Heads.of([scores], query_axis, axes)
    sizes = heads.leading(scores)[-axes:] if len(own) > 1 else [1]
    require(len(own) > 1 or same(sinks.numel(), 1), "the sinks are not one a head")
    return heads, expanded(as_shape(sinks, own[-axes:]), sizes).reshape(-1)


def _score_operands(equation: str, a: Tensor, b: Tensor) -> tuple[Tensor, Tensor, int]:
    """Queries and keys as `[..., tokens, width]`, and the queries' axis in the scores."""
    first, second, width, output = parse(equation, a, b)
    require(len(output) > 1, "the scores are a vector")
    queries, keys = (second, first) if output[-1] in first.labels else (first, second)
    own = (axis for axis in range(-2, -len(output) - 1, -1) if output[axis] not in keys.labels)
    axis = next(own, -2)
    order = "".join(queries_moved(output, axis))
    arranged_keys = keys.arranged(order[:-2] + order[-1] + width)
    return queries.arranged(order[:-1] + width), arranged_keys, axis


def _value_operand(
    equation: str, weights: Tensor, value: Tensor, weights_first: bool, query_axis: int
) -> tuple[Tensor, tuple[str, str]]:
    """Values as `[..., keys, width]`, and the labels of the product and of the einsum's result."""
    operands = (weights, value) if weights_first else (value, weights)
    first, second, keys, output = parse(equation, *operands)
    scores, values = (first, second) if weights_first else (second, first)
    require(scores.labels[-1] == keys, "the values are not summed over the softmax's axis")
    width = "".join(label for label in output if label not in scores.labels)
    require(len(width) == 1, "the values do not have one axis of channels")
    order = "".join(queries_moved(scores.labels, query_axis))
    return values.arranged(order[:-2] + keys + width), (order[:-1] + width, output)


_any_weights = chain(
    "later_steps",
    call(aten.softmax.int, keep="softmax"),
    _LATER_STEP | SCORE_STEP.meaning("changes", True),
)


@rule(matmul(_any_weights, value), site="attention")
def refuse_other_weights(later_steps: list[dict[str, Any]]) -> NoReturn:
    require(not any("changes" in step for step in later_steps), "the softmax's result is changed")
    raise Miss("the scores are not queries times keys, with only scales, tanh, biases and masks")


@rule(matmul(_normalised_powers(_scores), value), site="attention")
def refuse_unshifted_softmax() -> NoReturn:
    raise Miss("its exp can overflow where softmax would not; subtract each row's maximum first")


_stock = call(aten.scaled_dot_product_attention.default, keep="stock")


def _has_mask_autocast(node: fx.Node) -> bool:
    mask = value_of(named_arguments(node)["attn_mask"])
    differs = mask is not None and mask.dtype not in (torch.bool, value_of(node).dtype)
    return differs and under_autocast(node)


@rule(_stock.where(_has_mask_autocast).meaning("casts_mask", True) | _stock, site="attention")
def recognise_stock(stock: Call, result: Tensor, casts_mask: bool = False) -> Tensor:
    query, key, value = (stock[name] for name in ("query", "key", "value"))
    require_floats(query, key, value)
    attention = _attention_with(specialised(stock["dropout_p"]))
    heads = Heads.of([result])
    query, key, value = (as_dtype(x, result.dtype) for x in (query, key, value))
    if not (stock["enable_gqa"] and result.ndim == 4):
        spans = all(_spans(result.shape[:-2], x) for x in (key, value))
        require(spans, "grouped heads need four axes")
        grouped = all(x.ndim < 3 or same(x.shape[-3], 1) for x in (key, value))
        key, value = (heads.operand(x, result, grouped) for x in (key, value))
    mask = None if stock["attn_mask"] is None else heads.addend(stock["attn_mask"], result)
    boolean = mask is None or mask.dtype == torch.bool
    if mask is not None and casts_mask:
        mask = mask.to(result.dtype)  # The lowest float32 becomes -inf, which hides a row whole.
    output = attention(
        heads.operand(query, result),
        key,
        value,
        mask=mask if boolean else None,
        bias=None if boolean else mask,
        scale=None if stock["scale"] is None else specialised(stock["scale"], query.shape[-1]),
        causal=stock["is_causal"],
    )
    return as_shape(output, result.shape)


RECOGNISE = (
    recognise_written_out,
    recognise_stock,
    refuse_other_weights,
    refuse_unshifted_softmax,
)
