"""Writes to a KV cache: at positions, into a slice, by rolling a window and by growing."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, fx

from fusedk.lowering import ops
from fusedk.lowering.graph.effects import erase_unused, is_barrier, reads, writes
from fusedk.lowering.graph.nodes import (
    aten,
    base_of,
    between,
    is_stored,
    is_tensor,
    is_view,
    named_arguments,
    storages,
    value_of,
)
from fusedk.lowering.graph.sites import origin_of
from fusedk.lowering.ops.pages import CACHE_FP8
from fusedk.lowering.shapes import same, same_shape
from fusedk.lowering.torch_internals import storage_of
from fusedk.patterns.constants import number_in
from fusedk.patterns.language import ANYTHING, argument, call, number, one_of, pattern_for, tensor
from fusedk.patterns.matcher import require, rule
from fusedk.patterns.spellings import (
    as_dtype,
    expanded,
    joined,
    maybe_upcast,
    require_floats,
    specialised,
)


def _is_returned(node: fx.Node) -> bool:
    return bool(storages([node]) & storages(node.graph.output_node().all_input_nodes))


def _is_attended_to(node: fx.Node) -> bool:
    """Whether attention takes the node as keys or values, or is to have them made from it."""
    outlives_call = _is_returned(node)
    pending, seen = [node], {node}
    for source in pending:
        for user in source.users:
            if user.target is ops.attention.opaque:
                if source in user.args[1:3]:
                    return True
            elif (outlives_call or is_view(user)) and user not in seen:
                seen.add(user)
                pending.append(user)
    return False


def _is_cache(node: fx.Node) -> bool:
    """A cache outlives the call, and has axes for at least batch or heads, slots and channels."""
    base, has_axes = base_of(node), value_of(node).ndim >= 3
    return has_axes and (is_stored(base) or (_is_returned(base) and _is_attended_to(base)))


cache, values, axis = tensor("cache").where(_is_cache), tensor("values"), argument("axis")
indices = argument("indices")


def _slots(values: Tensor, cache: Tensor, axis: int, count: Any, quantises: bool = False) -> Tensor:
    """The values as the write takes them: `count` slots, in the dtype of any but an 8-bit cache."""
    require_floats(values, *([] if quantises else [cache]))
    require(not (cache.requires_grad or values.requires_grad), "a gradient flows through the write")
    require(storage_of(values) != storage_of(cache), "the values are a view of the cache")
    shape = list(cache.shape)
    shape[axis] = count
    return expanded(values if quantises else as_dtype(values, cache.dtype), shape)


def _indexed_axis(indices: Sequence[Tensor | None]) -> tuple[int, Tensor]:
    given = [(axis, index) for axis, index in enumerate(indices) if index is not None]
    require(len(given) == 1, "several axes are indexed at once")
    positions = given[0][1]
    require(
        positions.ndim == 1 and positions.dtype != torch.bool, "the index is not a list of slots"
    )
    return given[0]


@rule(call(aten.index_copy_.default, cache, axis, tensor("positions"), values), site="kv_write")
def recognise_index_copy(cache: Tensor, axis: int, positions: Tensor, values: Tensor) -> None:
    ops.cache_write(cache, axis, positions, _slots(values, cache, axis, positions.numel()))


_slot, _page_size = tensor("slots"), number("page_size")
_page = one_of(
    call(aten.floor_divide.default, _slot, _page_size),
    call(aten.div.Tensor_mode, _slot, _page_size, rounding_mode="floor"),
)
_in_pages = pattern_for([_page.shared(), call(aten.remainder.Scalar, _slot, _page_size).shared()])
_scaled = maybe_upcast(values) / (tensor("scale") | number("scale")) | maybe_upcast(values)
_saturated = call(aten.clamp.default, _scaled, number("low"), number("high"))
_in_8_bits = call(aten.to.dtype, _saturated, ANYTHING).where(
    lambda node: value_of(node).dtype in CACHE_FP8
)


def _assigned(
    cache: Tensor, indices: Sequence[Tensor | None], slots: Tensor | None, page_size: Any
) -> tuple[Tensor, int, Tensor]:
    """The cache with one axis of slots, that axis, and the positions along it."""
    if slots is not None:
        require(same(page_size, cache.shape[1]), "the slots are not divided by the size of a page")
        dense = same(cache.stride(0), page_size * cache.stride(1))
        require(dense, "there are gaps between the pages")
        cache, indices = cache.flatten(0, 1), [slots]
    return cache, *_indexed_axis(indices)


@rule(call(aten.index_put_.default, cache, _in_pages | indices, values), site="kv_write")
def recognise_assignment(
    cache: Tensor,
    values: Tensor,
    indices: Sequence[Tensor | None] = (),
    slots: Tensor | None = None,
    page_size: Any = None,
) -> None:
    """`cache[..., positions] = values`, or by page and slot within it."""
    cache, axis, positions = _assigned(cache, indices, slots, page_size)
    values = _slots(values, cache, axis, positions.numel())
    ops.cache_write(cache, axis, positions, values, wrap=True)


@rule(call(aten.index_put_.default, cache, _in_pages | indices, _in_8_bits), site="kv_write")
def recognise_assignment_in_8_bits(
    cache: Tensor,
    values: Tensor,
    low: Any,
    high: Any,
    scale: Any = None,
    indices: Sequence[Tensor | None] = (),
    slots: Tensor | None = None,
    page_size: Any = None,
) -> None:
    saturates = cache.dtype in CACHE_FP8 and high == -low == torch.finfo(cache.dtype).max
    require(saturates, "the values are not clamped to the range of the cache")
    cache, axis, positions = _assigned(cache, indices, slots, page_size)
    values = _slots(values, cache, axis, positions.numel(), quantises=True)
    scale = None if scale is None else _as_scale(scale, cache)
    ops.cache_write(cache, axis, positions, values, wrap=True, scale=scale)


def _as_scale(scale: Any, cache: Tensor) -> Tensor:
    if not isinstance(scale, Tensor):
        return torch.full((), specialised(scale), dtype=torch.float32, device=cache.device)
    require_floats(scale)
    require(not scale.requires_grad, "a gradient flows through the write")
    return as_dtype(scale, torch.float32)


_start = argument("start")
_run_of_slots = one_of(
    call(aten.slice.Tensor, cache, axis, _start, ANYTHING),
    call(aten.narrow.default, cache, axis, _start, ANYTHING),
    call(aten.select.int, cache, axis, _start),
).named("slots")


@rule(call(aten.copy_.default, _run_of_slots, values, ANYTHING), site="kv_write")
def recognise_slice_assignment(
    cache: Tensor, axis: int, start: Any, slots: Tensor, values: Tensor
) -> None:
    if slots.ndim < cache.ndim:
        values, count = expanded(values, slots.shape).unsqueeze(axis), 1
    else:
        count = slots.shape[axis]
    start = start or 0
    if start < 0:
        start = start + cache.shape[axis] if -start <= cache.shape[axis] else 0
    values = _slots(values, cache, axis, count)
    positions = torch.arange(start, start + count, device=cache.device)
    # Without `wrap` it would dissolve into `index_copy_`, which tracing makes contiguous.
    ops.cache_write(cache, axis, positions, values, wrap=True)


_rolled = call(aten.roll.default, cache, [-1], [axis])
_at_last_slot = indices.where(
    lambda items: [number_in(item) for item in items if item is not None] == [-1]
)


@rule(
    call(aten.copy_.default, cache, call(aten.index_put.default, _rolled, _at_last_slot, values)),
    site="kv_write",
)
def recognise_roll(cache: Tensor, axis: int, indices: list[Tensor | None], values: Tensor) -> None:
    require(_indexed_axis(indices)[0] == axis % cache.ndim, "it rolls one axis and indexes another")
    ops.cache_roll(cache, axis, _slots(values, cache, axis, 1))


_all_but_oldest = call(aten.slice.Tensor, cache, axis, 1, ANYTHING).named("kept")


@rule(
    call(aten.copy_.default, cache, joined([_all_but_oldest, values], argument("joined_axis"))),
    site="kv_write",
)
def recognise_shift(
    cache: Tensor, axis: int, joined_axis: int, kept: Tensor, values: Tensor
) -> None:
    require((axis - joined_axis) % cache.ndim == 0, "it shifts one axis and extends another")
    one_slot = values.ndim == cache.ndim and same(values.shape[axis], 1)
    require(one_slot and same(kept.shape[axis] + 1, cache.shape[axis]), "it drops several slots")
    ops.cache_roll(cache, axis, _slots(values, cache, axis, 1))


_nothing = tensor("nothing").where(lambda node: same_shape(value_of(node).shape, [0]))


@rule(joined([cache | _nothing, values], axis).where(_is_attended_to), site="kv_write")
def recognise_growth(
    values: Tensor, axis: int, result: Tensor, cache: Tensor | None = None
) -> Tensor:
    require_floats(values, result)
    values = as_dtype(values, result.dtype)
    return ops.cache_append(values.narrow(axis, 0, 0) if cache is None else cache, axis, values)


def absorb_slot_counters(graph: fx.Graph) -> None:
    """Make one op of `positions = arange(n) + length` and `length.add_(n)`.

    Left to Inductor these would be two tiny kernels for each layer. No rule can match them,
    since neither uses the other's result.
    """
    for increment in graph.find_nodes(op="call_function", target=aten.add_.Tensor):
        length, count, alpha = named_arguments(increment).values()
        if alpha != 1 or is_tensor(count) or not _is_counter(length):
            continue
        positions = next((n for n in length.users if _counts_from(n, length, count)), None)
        if positions is None or not positions < increment:
            continue
        memory = storages([length])
        crossed = between(positions, increment)
        if any(is_barrier(node) or memory & (reads(node) | writes(node)) for node in crossed):
            continue
        with graph.inserting_before(positions):
            claim = graph.call_function(ops.claim_slots.opaque, (length, count))
        claim.meta = origin_of(positions)
        positions.replace_all_uses_with(claim)
        graph.erase_node(increment)
        erase_unused([positions])


def _is_counter(node: fx.Node) -> bool:
    value = value_of(node)
    single = is_tensor(node) and value.ndim <= 1 and same(value.numel(), 1)
    return single and value.dtype == torch.int64


def _counts_from(node: fx.Node, length: fx.Node, count: Any) -> bool:
    """Whether the node is `arange(count) + length`, and positions a cache write."""
    if node.target is not aten.add.Tensor or node.kwargs:
        return False
    offsets = node.args[0] if node.args[1] is length else node.args[1]
    return (
        isinstance(offsets, fx.Node)
        and offsets.target is torch.arange
        and len(offsets.args) == len(offsets.users) == 1
        and not offsets.kwargs.keys() - {"device", "dtype"}
        and same(value_of(offsets.args[0]), value_of(count))
        and value_of(offsets).dtype == torch.int64
        and value_of(offsets).device == value_of(length).device
        and any(user.target is ops.cache_write.opaque for user in node.users)
    )


RECOGNISE = (
    recognise_index_copy,
    recognise_assignment,
    recognise_slice_assignment,
    recognise_roll,
    recognise_shift,
    recognise_growth,
)
IN_8_BITS = (recognise_assignment_in_8_bits,)
