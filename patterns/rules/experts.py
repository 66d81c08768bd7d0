"""Routed experts: two layers around an activation or a gate, weighted and summed for each token."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from fusedk.lowering import ops
from fusedk.lowering.graph.nodes import aten, value_of
from fusedk.lowering.shapes import same, same_shape
from fusedk.patterns.language import ANYTHING, Call, Pattern, argument, call, number, tensor
from fusedk.patterns.matcher import require, rule
from fusedk.patterns.pieces import sorted_rows
from fusedk.patterns.pieces.equations import parse
from fusedk.patterns.pieces.gates import first_layers, gate_arguments
from fusedk.patterns.spellings import (
    as_dtype,
    as_shape,
    batched_matmul,
    cast,
    item,
    maybe_cast,
    maybe_upcast,
    require_floats,
    reshaped,
    unchanged_by_views,
)

x, ids, weights = tensor("x"), tensor("ids"), tensor("weights")


def _experts(x: Tensor, ids: Tensor, weights: Tensor, result: Tensor, **found: Any) -> Tensor:
    require_floats(x, weights, result)
    return ops.experts(
        as_dtype(x, found["up_weight"].dtype if found.get("up_scales") is None else x.dtype),
        ids,
        weights,
        down_weight=found["down_weight"],
        down_bias=found.get("down_bias"),
        down_scales=found.get("down_scales"),
        out_of_range=found["out_of_range"],
        dtype=result.dtype,
        **gate_arguments(found),
    )


def _summed(terms: Pattern) -> Pattern:
    """Over each token's experts, whose axis `terms` may have merged with that of the tokens."""
    return call(aten.sum.dim_IntList, (reshaped(terms) | terms).named("terms"), argument("axes"))


def _in_any_shape(outputs: Pattern) -> Pattern:
    return (reshaped(outputs) | outputs).named("outputs")


def _weighted(outputs: Pattern) -> Pattern:
    return maybe_upcast(_in_any_shape(maybe_upcast(outputs))) * weights


def _contracted(outputs: Pattern) -> Pattern:
    """Weighted and summed by one einsum."""
    factors, equation = [maybe_cast(_in_any_shape(outputs)), weights], argument("equation")
    in_order = call(ops.einsum, equation, factors).meaning("order", 1)
    return in_order | call(ops.einsum, equation, factors[::-1]).meaning("order", -1)


def _multiplied(outputs: Pattern) -> Pattern:
    """Weighted and summed by a product with a row of weights for each token."""
    return batched_matmul(weights, maybe_cast(_in_any_shape(maybe_upcast(outputs))))


def _routes(terms: Tensor, ids: Tensor, weights: Tensor, **found: Any) -> dict[str, Tensor]:
    """The ids and the weights, with the axes that the terms of the sum have."""
    width = found["down_weight"].shape[1]
    require(same(terms.shape[-1], width) and same(found["outputs"].shape[-1], width))
    shape = terms.shape[:-1]
    return {"ids": as_shape(ids, shape), "weights": as_shape(weights, shape)}


def _routes_of_sum(axes: Any, **found: Any) -> dict[str, Tensor]:
    rank, one_each = found["terms"].ndim, [*found["outputs"].shape[:-1], 1]
    require(rank > 1 and axes in ([-2], [rank - 2]))
    require(same_shape(found["weights"].shape, one_each), "the weights are not one for each id")
    return _routes(**found)


def _routes_of_einsum(equation: str, order: int, **found: Any) -> dict[str, Tensor]:
    outputs, weights = found["outputs"], found["weights"]
    *operands, summed, output = parse(equation, *(outputs, weights)[::order])
    z, w = operands[::order]
    require(z.labels == output[:-1] + summed + output[-1:] and w.labels == z.labels[:-1])
    require(same_shape(weights.shape, outputs.shape[:-1]), "the weights are not one for each id")
    return _routes(outputs, **found)


def _routes_of_product(**found: Any) -> dict[str, Tensor]:
    require(found["outputs"].ndim > 1)
    *tokens, k, _ = found["outputs"].shape
    require(
        same_shape(found["weights"].shape, [*tokens, 1, k]), "the weights are not one for each id"
    )
    return _routes(found["outputs"], **found)


def _chosen(name: str, rows: Pattern) -> Pattern:
    parts = (tensor(f"{name}_weight"), argument(f"{name}_bias"), argument(f"{name}_scales"))
    return call(ops.chosen_linear, rows, ids, *parts)


_repeated = call(aten.repeat_interleave.self_int, x, number("repeats"), 0)
_once = unchanged_by_views(x, added_axis=-2)
# The gate and the up projection may each have their own view of the tokens.
_tokens = (
    unchanged_by_views(_repeated)
    | (_once | call(aten.expand.default, _once, ANYTHING)).meaning("repeats", "broadcast")
    | x.where(lambda node: value_of(node).ndim > 1).meaning("repeats", "given")
)
_outputs = _chosen("down", unchanged_by_views(first_layers(lambda name: _chosen(name, _tokens))))


def _chosen_experts(routes: dict[str, Tensor], x: Tensor, repeats: Any, **found: Any) -> Tensor:
    ids = routes["ids"]
    require(isinstance(repeats, str) == same_shape(ids.shape, found["ids"].shape))
    if not isinstance(repeats, str):
        require(same_shape([x.shape[0], repeats], ids.shape) and x.ndim == 2)
    elif repeats == "given":
        require(x.ndim == ids.ndim + 1 and same(x.shape[-2], 1))
        x = x.squeeze(-2)
    require(same_shape(x.shape[:-1], ids.shape[:-1]), "the tokens are not one for each row of ids")
    return _experts(x, out_of_range="wrap", **found | routes)


@rule(_summed(_weighted(_outputs)), site="moe")
def recognise_weighted_sum(**found: Any) -> Tensor:
    return _chosen_experts(_routes_of_sum(**found), **found)


@rule(_contracted(_outputs), site="moe")
def recognise_einsum(**found: Any) -> Tensor:
    return _chosen_experts(_routes_of_einsum(**found), **found)


@rule(_multiplied(_outputs), site="moe")
def recognise_product(result: Tensor, **found: Any) -> Tensor:
    routes = _routes_of_product(**found)
    return as_shape(_chosen_experts(routes, result=result, **found), result.shape)


def _sorted_layers(rows: Pattern) -> Pattern:
    hidden = first_layers(lambda name: sorted_rows.layer(name, rows))
    return sorted_rows.layer("down", maybe_cast(hidden))


_sorted_outputs = _sorted_layers(sorted_rows.TOKENS)
_unsorted_outputs = sorted_rows.unsorted(maybe_upcast(_sorted_outputs))


def _sorted_experts(routes_of: Callable[..., dict[str, Tensor]], **found: Any) -> Tensor:
    found |= sorted_rows.layers_in(found)
    routes = routes_of(**found)
    tokens = [found["x"].shape[0], found["repeats"]]
    require(same_shape(routes["ids"].shape, tokens), "the tokens are not one for each row of ids")
    return _experts(**found | routes)


_weighted_while_sorted = maybe_upcast(_sorted_outputs).named("outputs") * sorted_rows.WEIGHT_COLUMN


@rule(_summed(sorted_rows.unsorted(maybe_cast(_weighted_while_sorted))), site="moe")
def recognise_weighted_then_unsorted(weights: Tensor, column: Tensor, **found: Any) -> Tensor:
    one_each = same(weights.shape[0], found["ids"].shape[0])
    require(one_each, "the weights are not one for each id")
    return _sorted_experts(_routes_of_sum, weights=as_shape(weights, column.shape), **found)


@rule(_summed(_weighted(_unsorted_outputs)), site="moe")
def recognise_unsorted_then_weighted(**found: Any) -> Tensor:
    return _sorted_experts(_routes_of_sum, **found)


@rule(_contracted(_unsorted_outputs), site="moe")
def recognise_unsorted_then_einsum(**found: Any) -> Tensor:
    return _sorted_experts(_routes_of_einsum, **found)


@rule(_multiplied(_unsorted_outputs), site="moe")
def recognise_unsorted_then_product(result: Tensor, **found: Any) -> Tensor:
    return as_shape(_sorted_experts(_routes_of_product, result=result, **found), result.shape)


_weighted_tokens = maybe_cast(maybe_upcast(sorted_rows.TOKENS) * sorted_rows.WEIGHT_COLUMN)
_of_weighted_tokens = _sorted_layers(_weighted_tokens.named("rows")).named("outputs")


@rule(_summed(sorted_rows.unsorted(maybe_upcast(_of_weighted_tokens))), site="moe")
def recognise_weighted_tokens(weights: Tensor, column: Tensor, result: Tensor, **found: Any) -> Any:
    """Each of a token's experts has an input of its own, so to the op each is a token."""
    found |= sorted_rows.layers_in(found)
    require(same(weights.shape[0], found["ids"].shape[0]), "the weights are not one for each id")
    routes = _routes_of_sum(weights=as_shape(weights, column.shape), **found)
    x, ids, weights = found["x"], routes["ids"].unsqueeze(-1), routes["weights"].unsqueeze(-1)
    tokens = [x.shape[0], found["repeats"], 1]
    require(same_shape(ids.shape, tokens), "the tokens are not one for each row of ids")
    alone = {"x": x.unsqueeze(1) * weights, "ids": ids, "weights": weights.new_ones(ids.shape)}
    return _experts(result=result, **found | alone).sum(1)


def _mixture(**arguments: Any) -> Pattern:
    return call(ops.experts, keep="mixture", residual=None, **arguments)


@rule(cast(_mixture()))
def absorb_cast(mixture: Call, result: Tensor) -> Any:
    return mixture(dtype=result.dtype)


@rule((reshaped(_mixture()) | _mixture()).named("sum") + tensor("addend"))
def absorb_residual(mixture: Call, sum: Tensor, addend: Tensor) -> Any:
    require(same_shape(addend.shape, sum.shape) and addend.dtype == sum.dtype)
    return as_shape(mixture(residual=as_shape(addend, mixture.result.shape)), sum.shape)


_router = call(ops.top_k_routing, tensor("scores"), keep="_") | call(
    ops.choose_experts, tensor("scores"), keep="_"
)
_routed = item(_router.shared(), 1).shared().named("ids")
_clamped = call(aten.clamp.default, reshaped(_routed) | _routed, 0, number("highest")).shared()


@rule(_mixture(ids=reshaped(_clamped) | _clamped))
def drop_clamp(mixture: Call, scores: Tensor, ids: Tensor, highest: Any) -> Any:
    """A router's ids are in range. Left to Inductor, the clamp would cut the launch list."""
    require(same(scores.shape[-1], highest + 1))
    return mixture(ids=as_shape(ids, mixture["ids"].shape))


SORTED = (
    recognise_weighted_then_unsorted,
    recognise_unsorted_then_weighted,
    recognise_unsorted_then_einsum,
    recognise_unsorted_then_product,
    recognise_weighted_tokens,
)
RECOGNISE = (recognise_weighted_sum, recognise_einsum, recognise_product, *SORTED)
ABSORB = (drop_clamp, absorb_cast, absorb_residual)
