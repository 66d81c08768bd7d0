"""The ways in which new keys and values enter a cache."""

from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor

from fusedk.lowering.checks import (
    FLOATS,
    INDICES,
    expect,
    expect_dtype,
    expect_tensor,
    expect_writable,
)
from fusedk.lowering.ops.definition import op
from fusedk.lowering.ops.pages import CACHE_FP8, as_stored, expect_scale, indexable


def _with_slots(
    cache: Tensor, axis: int, slots: Any, dtypes: Collection[torch.dtype] = FLOATS
) -> list[Any]:
    """The shape of `cache` with another number of slots."""
    expect_dtype("cache", cache.dtype, dtypes)
    expect(-cache.ndim <= axis < cache.ndim, f"axis is {axis}, but cache has {cache.ndim} axes")
    shape = list(cache.shape)
    shape[axis] = slots
    return shape


def _check_write(
    cache: Tensor, axis: int, positions: Tensor, values: Tensor, wrap: bool, scale: Tensor | None
) -> None:
    expect_tensor("positions", positions, ["count"], INDICES)
    shape = _with_slots(cache, axis, positions.shape[0], FLOATS + CACHE_FP8)
    expect_tensor("values", values, shape, FLOATS if cache.dtype in CACHE_FP8 else [cache.dtype])
    expect_scale("scale", scale)
    expect_writable("cache", cache)


@op(_check_write, writes=["cache"])
def cache_write(
    cache: Tensor,
    axis: int,
    positions: Tensor,
    values: Tensor,
    wrap: bool = False,
    scale: Tensor | None = None,
) -> None:
    """Store slice `i` of `values` in slot `positions[i]` of `cache`, both along `axis`.

    - `positions`: a vector of int64 or int32. One outside the cache is an error, which on a GPU is
      a device-side assertion as in eager. Nothing outside the cache is written.
    - `wrap`: negative positions count from the end.
    - `scale`: an fp8 cache holds `values / scale`, saturated.
    """
    cache, values = indexable(cache), indexable(as_stored(values, cache.dtype, scale))
    if wrap:
        cache[(slice(None),) * (axis % cache.ndim) + (positions,)] = values
    else:
        cache.index_copy_(axis, positions.long(), values)


def _check_roll(cache: Tensor, axis: int, values: Tensor) -> None:
    expect_tensor("values", values, _with_slots(cache, axis, 1), [cache.dtype])
    expect(cache.shape[axis] > 0, "cache has no slots")
    expect_writable("cache", cache)


@op(_check_roll, writes=["cache"])
def cache_roll(cache: Tensor, axis: int, values: Tensor) -> None:
    """Drop the oldest slot of a full window, move the others down and store `values` last."""
    cache.copy_(torch.cat((cache.narrow(axis, 1, cache.shape[axis] - 1), values), axis))


def _append_layout(cache: Tensor, axis: int, values: Tensor) -> Tensor:
    expect_tensor("values", values, _with_slots(cache, axis, "count"), [cache.dtype])
    return cache.new_empty(_with_slots(cache, axis, cache.shape[axis] + values.shape[axis]))


@op(_append_layout)
def cache_append(cache: Tensor, axis: int, values: Tensor) -> Tensor:
    """A new cache, longer by `values`."""
    return torch.cat((cache, values), axis)


def _claim_layout(length: Tensor, count: int) -> Tensor:
    expect_dtype("length", length.dtype, [torch.int64])
    expect(length.ndim <= 1 and length.numel() == 1, "length is not a single number")
    expect(count >= 0, f"count is {count}, expected 0 or more")
    return length.new_empty(count)


@op(_claim_layout, writes=["length"])
def claim_slots(length: Tensor, count: int) -> Tensor:
    """The positions of the next `count` slots of a cache. Adds `count` to its `length`."""
    positions = torch.arange(count, device=length.device) + length
    length.add_(count)
    return positions
