"""Routers: the experts with the highest softmax or sigmoid, and their weights."""

from typing import Any

import torch
from torch import Tensor

from fusedk.lowering import ops
from fusedk.lowering.graph.nodes import aten
from fusedk.lowering.ops.routing import MOST_EXPERTS
from fusedk.lowering.shapes import example_size, same_shape
from fusedk.patterns.language import ANYTHING, Call, Pattern, argument, call, number, one_of, tensor
from fusedk.patterns.matcher import SECOND, SEVERAL, require, rule
from fusedk.patterns.pieces.expert_groups import group_arguments, in_best_groups, top
from fusedk.patterns.spellings import (
    as_shape,
    at_least,
    cast,
    is_last,
    item,
    maybe_cast,
    maybe_upcast,
    require_floats,
    sigmoid,
    specialised,
    unchanged_by_views,
)

scores = tensor("scores")


def _softmax(of: Pattern) -> Pattern:
    return call(aten.softmax.int, of, argument("softmax_axis"), ANYTHING).named("softmax")


def _top_values(of: Pattern) -> Pattern:
    return item(top(of, "top").named(SEVERAL), 0)


def _top_ids(of: Pattern) -> Pattern:
    return item(top(of, "top"), 1).named(SECOND)


def _gathered(values: Pattern, ids: Pattern) -> Pattern:
    axis = argument("gather_axis")
    along = call(aten.take_along_dim.default, values, ids, axis)
    return call(aten.gather.default, values, axis, ids) | along


def _chosen_count(scores: Tensor, found: dict[str, Any]) -> int:
    chosen: Call = found["top"]
    axes = (chosen["dim"], found.get("gather_axis", -1))
    require(scores.ndim and all(is_last(axis, scores) for axis in axes))
    require(same_shape(chosen["self"].shape, scores.shape))
    # Sampling from a vocabulary is spelt the same, and is no router.
    require(0 < (example_size(scores.shape[-1]) or 0) <= MOST_EXPERTS and chosen["k"] > 0)
    require_floats(scores)
    return int(chosen["k"])


def _softmax_router(normalise: bool, scores: Tensor, result: Tensor, **found: Any) -> Any:
    k, softmax = _chosen_count(scores, found), found["softmax"]
    require(is_last(found["softmax_axis"], scores))
    require_floats(softmax)
    require(softmax.dtype in (scores.dtype, torch.float32), "the softmax rounds its scores first")
    return ops.top_k_routing(scores, k, normalise, result.dtype, torch.int64, False)


_probabilities = maybe_cast(_softmax(maybe_upcast(scores)).shared()).named("probabilities")


@rule(_top_values(_probabilities) | _gathered(_probabilities, _top_ids(_probabilities)), "router")
def recognise_softmax_first(**found: Any) -> Any:
    return _softmax_router(False, **found)


@rule(_softmax(maybe_upcast(_top_values(scores))), site="router")
def recognise_top_k_first(**found: Any) -> Any:
    return _softmax_router(True, **found)


def _choice(shares: Tensor, found: dict[str, Any], **changes: Any) -> Any:
    k, bias = _chosen_count(shares, found), found.get("bias")
    if bias is not None:
        # Another addend, such as noise or a beam's score, makes it no router.
        require(bias.ndim and same_shape([bias.numel(), bias.shape[-1]], [shares.shape[-1]] * 2))
        require_floats(bias)
        bias = as_shape(bias, shares.shape[-1:])
    arguments = group_arguments(shares, found) | changes
    return ops.choose_experts(shares, k, bias, stable=False, **arguments)


# The op is given the shares and not the logits, so that it chooses exactly as eager does.
_any_shares = tensor("shares")
_sigmoid = maybe_cast(sigmoid(ANYTHING)).all_shared().named("shares")
_positive = _sigmoid | maybe_cast(_softmax(ANYTHING)).all_shared().named("shares")
_biased = unchanged_by_views(_any_shares) + tensor("bias")
_scored = unchanged_by_views((_biased | _any_shares).named("scored"))  # Once for all its uses.
_scores = one_of(_sigmoid, _biased, in_best_groups(_scored))


@rule(_gathered(_any_shares, _top_ids(_scores)) | _top_values(_sigmoid), site="router")
def recognise_choice(shares: Tensor, **found: Any) -> Any:
    return _choice(shares, found)


@rule(_top_values(in_best_groups(_positive)), site="router")
def recognise_best_of_best_groups(shares: Tensor, **found: Any) -> Any:
    """No share is below the fill, so an excluded expert is chosen only in a tie, at no weight."""
    limits = group_arguments(shares, found)
    enough = limits["kept_groups"] * shares.shape[-1] // limits["groups"] >= found["top"]["k"]
    require(enough and found["fill"] <= 0, "it may choose an expert outside the best groups")
    return _choice(shares, found, excluded_score=None)


def _weights_of(op: Any, **arguments: Any) -> Pattern:
    return item(call(op, keep="router", **arguments).named(SEVERAL), 0)


_total = call(aten.sum.dim_IntList, tensor("weights"), argument("axes"), True)
_of_softmax, _of_choice = _weights_of(ops.top_k_routing), _weights_of(ops.choose_experts)
_plain_shares = _weights_of(ops.choose_experts, normalise=False, scale=1.0)
_guarded_total = _total | _total + number("eps") | at_least(_total, number("least_sum"))


@rule(_of_softmax.named("weights") / _total)
def absorb_softmax_normalisation(router: Call, axes: Any, result: Tensor) -> Any:
    require(is_last(axes, result))
    return router(normalise=True, dtype=result.dtype)


@rule(_plain_shares.named("weights") / _guarded_total)
def absorb_normalisation(router: Call, axes: Any, result: Tensor, **found: Any) -> Any:
    require(is_last(axes, result))
    guards = {name: specialised(found[name]) for name in ("eps", "least_sum") if name in found}
    return router(normalise=True, dtype=result.dtype, **guards)


@rule(_of_choice * number("factor"))
def absorb_scale(router: Call, factor: Any) -> Any:
    return router(scale=router["scale"] * specialised(factor))


@rule(cast(_of_softmax | _of_choice))
def absorb_cast(router: Call, result: Tensor) -> Any:
    return router(dtype=result.dtype)


RECOGNISE = (
    recognise_softmax_first,
    recognise_top_k_first,
    recognise_choice,
    recognise_best_of_best_groups,
    absorb_softmax_normalisation,
    absorb_normalisation,
    absorb_scale,
    absorb_cast,
)
