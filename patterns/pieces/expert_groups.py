"""The spellings of confining a router's choice to the best groups of experts."""

import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from fusedk.lowering.graph.nodes import aten, is_tensor, is_view
from fusedk.lowering.shapes import same, same_shape
from fusedk.patterns.language import (
    ANYTHING,
    PREVIOUS,
    Call,
    Match,
    Pattern,
    Steps,
    argument,
    call,
    chain,
    number,
    one_of,
)
from fusedk.patterns.matcher import require
from fusedk.patterns.spellings import is_last, item, reshaped, specialised

_FILLS: dict[Any, int] = {
    **dict.fromkeys((torch.zeros, torch.zeros_like, "new_zeros", aten.new_zeros.default), 0),
    **dict.fromkeys((torch.ones, torch.ones_like, "new_ones", aten.new_ones.default), 1),
}
_OTHER_MASK = "its mask is not that of the best groups"


def top(scores: Pattern, name: str) -> Pattern:
    """A `topk`. Where it need not be sorted, sorted will do."""
    return call(aten.topk.default, scores, largest=True, keep=name)


def _match_filled(node: Any, so_far: Match) -> Iterator[Match]:
    """Zeros or ones. The views that only lend them a shape go with them."""
    if is_tensor(node) and node.target in _FILLS:
        so_far = so_far.including(node)
        for model in filter(is_tensor, node.all_input_nodes):
            while is_view(model):
                so_far, model = so_far.including(model), model.all_input_nodes[0]
        yield from so_far.capture("background", _FILLS[node.target])


def _reduced(groups: Pattern) -> Pattern:
    axis = argument("group_axis")
    return one_of(
        call(aten.sum.dim_IntList, item(top(groups, "group_top"), 0) | groups, axis),
        call(aten.amax.default, groups, axis).meaning("peaks", True),
        item(call(aten.max.dim, groups, axis), 0).meaning("peaks", True),
    )


_MASK_STEP = one_of(
    call(aten.to.dtype, PREVIOUS, ANYTHING),
    call(aten.bitwise_not.default, PREVIOUS).meaning("inverts", True),
    call(aten.logical_not.default, PREVIOUS).meaning("inverts", True),
    call(aten.expand.default, PREVIOUS, ANYTHING).meaning("spreads", True),
    reshaped(PREVIOUS),
)


def in_best_groups(scores: Pattern) -> Pattern:
    """`scores`, with those outside the best groups filled."""
    groups = reshaped(scores).named("groups")
    best = item(top(_reduced(groups), "best"), 1)
    blank, mark = Pattern(_match_filled), argument("mark")
    marked = call(aten.scatter.value, blank, argument("mark_axis"), best, mark).named("marked")
    mask = chain("masking", marked, _MASK_STEP).named("mask")
    filled = call(
        aten.masked_fill.Scalar, (groups | scores).named("unmasked"), mask, number("fill")
    )
    return reshaped(filled) | filled


def group_arguments(shares: Tensor, found: dict[str, Any]) -> dict[str, Any]:
    """The arguments of `ops.choose_experts` for the captures of `in_best_groups`."""
    if (groups := found.get("groups")) is None:
        return {}
    best: Call = found["best"]
    require(groups.ndim > 1 and same(math.prod(groups.shape[-2:]), shares.shape[-1]))
    along_last = is_last(found["group_axis"], groups) and is_last(best["dim"], best["self"])
    terms = 1 if "peaks" in found else groups.shape[-1]
    if (highest := found.get("group_top")) is not None:
        along_last, terms = along_last and is_last(highest["dim"], groups), highest["k"]
    require(along_last, "its groups are not runs of experts")
    _require_others_masked(groups, found["masking"], found)
    fill = specialised(found["fill"])
    return {
        "groups": int(groups.shape[-2]),
        "kept_groups": int(best["k"]),
        "group_terms": int(terms),
        "excluded_score": None if fill == -math.inf else fill,
    }


def _require_others_masked(groups: Tensor, steps: Steps, found: dict[str, Any]) -> None:
    marked, column = found["marked"], [*groups.shape[:-1], 1]
    require(same_shape(marked.shape, column[:-1]), _OTHER_MASK)
    require(is_last(found["mark_axis"], marked), _OTHER_MASK)
    require(found["mark"] == 1 - found["background"], _OTHER_MASK)
    for step in steps:
        if "inverts" in step:
            require(step["result"].dtype == torch.bool, _OTHER_MASK)
        elif "spreads" in step:
            require(same_shape(step["previous"].shape, column), _OTHER_MASK)
            require(same_shape(step["result"].shape, groups.shape), _OTHER_MASK)
    require((found["background"] + sum("inverts" in step for step in steps)) % 2, _OTHER_MASK)
    mask, unmasked = found["mask"].shape, found["unmasked"].shape
    broadcasts = same_shape(mask, column) and same_shape(unmasked, groups.shape)
    require(broadcasts or same_shape(mask, unmasked), _OTHER_MASK)
