"""The pieces of experts that are spelt by sorting the tokens and multiplying them in groups.

Ids past the last expert sort to the end, and belong to no group. A model that has such ids masks
their rows.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import fx

from fusedk.lowering.checks import INDICES
from fusedk.lowering.graph.nodes import aten, is_tensor, is_view, value_of
from fusedk.lowering.shapes import same, same_shape
from fusedk.patterns.language import ANYTHING, Match, Pattern, call, number, one_of, tensor
from fusedk.patterns.matcher import require
from fusedk.patterns.pieces.permutations import gathered, scattered
from fusedk.patterns.spellings import indexed, item, maybe_cast, reshaped

# Transformers registers the second, and uses it for dtypes other than bfloat16.
_PRODUCTS = ("aten._grouped_mm.default", "transformers.grouped_mm_fallback.default")
ids = tensor("ids").where(lambda node: value_of(node).dtype in INDICES)


def _match_flat_ids(node: Any, so_far: Match) -> Iterator[Match]:
    """A model may flatten its ids anew for each use."""
    if not is_tensor(node) or value_of(node).ndim != 1:
        return
    if (known := so_far.captures.get("ids")) is None or known is node:
        yield from ids.match(node, so_far)
    elif is_view(node) and is_view(known) and node.args[0] is known.args[0]:
        flattens = all(any(reshaped(ANYTHING).match(n, Match())) for n in (node, known))
        yield from [so_far.including(node)] if flattens else []


_flat_ids = Pattern(_match_flat_ids).all_shared()
_sort = one_of(
    call(aten.sort.default, _flat_ids, ANYTHING),
    call(aten.sort.stable, _flat_ids, dim=ANYTHING, stable=ANYTHING),
).named("sort")
_argsort = one_of(
    call(aten.argsort.default, _flat_ids, ANYTHING),
    call(aten.argsort.stable, _flat_ids, dim=ANYTHING, stable=ANYTHING),
).named("sort")
ORDER = (item(_sort.shared(), 1) | _argsort).shared()
_SORTED = (item(_sort.shared(), 0) | gathered(_flat_ids, ORDER)).shared()


def _match_places(node: Any, so_far: Match) -> Iterator[Match]:
    if isinstance(node, fx.Node) and node.target is torch.arange and len(node.args) == 1:
        yield from so_far.including(node).capture("places", node)


_INVERSE = one_of(
    call(aten.argsort.default, ORDER, ANYTHING),
    call(aten.argsort.stable, ORDER, dim=ANYTHING, stable=ANYTHING),
    scattered(Pattern(_match_places).shared(), ORDER),
)


def unsorted(rows: Pattern) -> Pattern:
    """The sorted `rows`, back in the order of the ids."""
    return gathered(rows, _INVERSE) | scattered(rows, ORDER)


_counted = _SORTED | _flat_ids
_exact = call(aten.to.dtype, _counted, ANYTHING).where(lambda node: value_of(node).itemsize >= 4)
_counts = call(aten.histc.default, _exact | _counted, number("count"), 0, number("top")).shared()
_totals = call(aten.cumsum.default, _counts, ANYTHING, dtype=ANYTHING).shared()
ENDS = (_totals | call(aten.to.dtype, _totals, torch.int32)).where(
    lambda node: all(value_of(n).itemsize >= 4 for n in (node, *node.all_input_nodes))
)
_STRAYS = call(aten.unsqueeze.default, call(aten.ge.Scalar, _SORTED, number("count")), -1)


def _masked(rows: Pattern) -> Pattern:
    return call(aten.masked_fill.Scalar, rows, _STRAYS, 0)


_tokens = gathered(tensor("x"), call(aten.floor_divide.default, ORDER, number("repeats")))
TOKENS = maybe_cast(_masked(_tokens) | _tokens)
_weights = gathered(tensor("weights"), ORDER)
WEIGHT_COLUMN = (reshaped(_weights) | _weights).named("column")


def _product(rows: Pattern, weight: Pattern) -> Pattern:
    def match(node: Any, so_far: Match) -> Iterator[Match]:
        if isinstance(node, fx.Node) and str(node.target) in _PRODUCTS:
            yield from call(node.target, rows, weight, ENDS).match(node, so_far)

    return Pattern(match)


def layer(name: str, rows: Pattern) -> Pattern:
    plain = _product(rows, tensor(f"{name}_weight"))
    clamped = call(aten.clamp.default, _SORTED, None, number("last"))
    by = clamped | _SORTED.meaning("unclamped", 1)
    biased = plain + indexed(tensor(f"{name}_bias"), by) | plain
    return _masked(biased).meaning(f"{name}_masked", 1) | biased


def layers_in(found: dict[str, Any]) -> dict[str, Any]:
    """The weights and biases as `ops.experts` takes them, and what it must do with stray ids."""
    count = found["count"]
    by_expert = same(found["top"] + 1, count) or same(found["top"], count)
    require(by_expert, "the tokens are not counted by expert")
    require(same(found.get("last", count - 1) + 1, count), "the ids are clamped below the last")
    if (places := found.get("places")) is not None:
        require(same_shape(places.shape, found["ids"].shape) and places.itemsize >= 4)
    skips = "down_masked" in found and "unclamped" not in found
    layers: dict[str, Any] = {"out_of_range": "skip" if skips else "error"}
    if same(found["top"], count) and not skips:  # The last bin takes its upper edge too.
        layers["ids"] = found["ids"].clamp(0, count - 1)
    for name in ("gate", "up", "down"):
        if (weight := found.get(f"{name}_weight")) is not None:
            require(weight.ndim == 3 and same(weight.shape[0], count))
            layers[f"{name}_weight"] = weight.mT
        if (bias := found.get(f"{name}_bias")) is not None:
            require(bias.dtype == found[f"{name}_weight"].dtype, "a bias has another dtype")
    return layers
