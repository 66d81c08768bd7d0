"""Filling a paged cache from a packed projection, and attending to it."""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from fusedk.lowering.checks import INDICES, expect, expect_choice, expect_tensor
from fusedk.lowering.ops.definition import op
from fusedk.lowering.ops.norm import rms_norm
from fusedk.lowering.ops.overlap import expect_apart
from fusedk.lowering.ops.pages import Pages, as_stored, check_pages, indexable
from fusedk.lowering.ops.rotary_options import PAIRINGS_IN_PLACE, RotaryOptions
from fusedk.lowering.ops.softmax_attention import attention

_WRITTEN = ("key_cache", "value_cache", "key_out", "value_out")


def caches_in(arguments: dict[str, Any]) -> tuple[Pages, Pages]:
    keys = Pages(arguments["key_cache"], False, arguments["key_scale"])
    return keys, Pages(arguments["value_cache"], True, arguments["value_scale"])


def split_heads(qkv: Tensor, keys: Pages, values: Pages) -> Sequence[Tensor]:
    counts = [keys.shape[2], values.shape[2]]
    return qkv.split([qkv.shape[1] - sum(counts), *counts], 1)  # type: ignore[no-any-return]


def _write_layout(qkv: Tensor, table: Tensor, **given: Any) -> Tensor:
    expect_tensor("qkv", qkv, ["tokens", "heads", "width"])
    tokens, heads, width = qkv.shape
    keys, values = caches_in(given)
    check_pages(keys, values, qkv)
    expect(values.shape[3] == width, f"value_cache is {values.shape[3]} wide, expected {width}")
    query_heads = heads - keys.shape[2] - values.shape[2]
    expect(query_heads > 0, f"qkv has {heads} heads, and key_cache and value_cache take them all")
    expect_choice("pairing", given["pairing"], PAIRINGS_IN_PLACE)
    expect_tensor("table", table, ["positions", "width"])
    rotated = table.shape[1]
    expect(table.shape[0] > 0, "table has no rows")
    expect(
        rotated % 2 == 0 and 0 < rotated <= width,
        f"table has the rotary width {rotated}, expected an even number from 2 to {width}",
    )
    axes = []
    if (sections := given["sections"]) is not None:
        expect(
            all(pairs >= 0 for pairs in sections) and sum(sections) == rotated // 2,
            f"sections are {list(sections)}, which do not add up to {rotated // 2} rotated pairs",
        )
        axes = [len(sections)]
    else:
        expect(given["positions"].ndim != 2, "positions has several axes, which needs sections")
    expect_tensor("positions", given["positions"], [*axes, tokens], INDICES)
    expect_tensor("slots", given["slots"], [tokens], INDICES)
    for name in ("query_weight", "key_weight"):
        expect_tensor(name, given[name], [width])
    for name, pages in (("key_out", keys), ("value_out", values)):
        expect_tensor(name, given[name], [tokens, *pages.shape[2:]], [pages.cache.dtype])
    expect_apart({"qkv": qkv, "table": table, **given}, _WRITTEN)
    return qkv.new_empty(tokens, query_heads, width)


def _axis_of_each_pair(sections: Sequence[int], interleaved: bool) -> list[int]:
    pairs, axes = range(sum(sections)), len(sections)
    if interleaved:
        return [i % axes if i < axes * sections[i % axes] else 0 for i in pairs]
    return [sum(i >= end for end in accumulate(sections)) for i in pairs]


# It is not traceable since the number of tokens that are stored is read off the device.
@op(_write_layout, writes=_WRITTEN, traceable=False, refuses_overlap=True)
def rotary_cache_write(
    qkv: Tensor,
    table: Tensor,
    positions: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    slots: Tensor,
    key_out: Tensor | None = None,
    value_out: Tensor | None = None,
    query_weight: Tensor | None = None,
    key_weight: Tensor | None = None,
    eps: float = 1e-6,
    pairing: str = "halves",
    sections: Sequence[int] | None = None,
    interleaved: bool = False,
    key_scale: Tensor | None = None,
    value_scale: Tensor | None = None,
) -> Tensor:
    """Normalise and rotate the queries and keys, cache the keys and values, return the queries.

    This is one launch. Heads are rounded to the dtype of `qkv` after the norm, and again after the
    rotation. A token whose slot is negative or past the cache is not stored. One whose position is
    outside the table is neither rotated nor stored. Both still get their queries.

    - `qkv`: `[tokens, heads, width]`: queries, then as many keys and values as the caches have
      heads.
    - `table`: `[rows, rotated]`: `rotated / 2` cosines, then as many sines. The first `rotated`
      channels are rotated.
    - `positions`: `[tokens]`, or with `sections` `[axes, tokens]`.
    - `slots`: `[tokens]`. Slot `s` is place `s % page_size` of page `s // page_size`. No two tokens
      may share one.
    - `query_weight`, `key_weight`: the RMS norms' weights, `[width]`. Without its weight a norm is
      left out.
    - `pairing`: `"halves"` or `"adjacent"`.
    - `sections`: how many pairs each axis rotates, as in M-RoPE. They add up to `rotated / 2`, and
      each axis takes a run of pairs.
    - `interleaved`: pair `i` instead takes axis `a = i % axes` if `i < axes * sections[a]`, and
      otherwise axis 0.
    - `key_scale`, `value_scale`: one float32 each. An fp8 cache holds `value / scale`, saturated,
      and any other cache ignores them.
    - `key_out`, `value_out`: `[tokens, heads, width]`. They receive a copy of what is stored.

    Caches have the dtype of `qkv`, `float8_e4m3fn` or `float8_e4m3fnuz`. Their number of axes tells
    their layout. A `run` is as many elements as fill 16 bytes, and must divide `width` and
    `page_size`.

        plain, keys and values  [slots, heads, width] or [pages, page_size, heads, width]
        shuffled keys           [pages, heads, width / run, page_size, run]
        shuffled values         [pages, heads, page_size / run, width, run]
    """
    keys, values = Pages(key_cache, False, key_scale), Pages(value_cache, True, value_scale)
    query, key, value = split_heads(qkv, keys, values)
    positions = torch.atleast_2d(positions).long()
    nearest = positions.clamp(0, table.shape[0] - 1)
    found = (nearest == positions).all(0)
    axes = _axis_of_each_pair(sections or [table.shape[1] // 2], interleaved)
    cos, sin = table.gather(0, nearest[axes * 2].T)[:, None].chunk(2, -1)
    rope = RotaryOptions(cos, sin, pairing, table.shape[1])

    def prepared(x: Tensor, weight: Tensor | None) -> Tensor:
        x = x if weight is None else rms_norm.reference(x, weight, eps)
        return torch.where(found[:, None, None], rope.apply(x), x)

    kept = found & (slots >= 0) & (slots < keys.slots)
    for x, pages, out in ((prepared(key, key_weight), keys, key_out), (value, values, value_out)):
        stored = as_stored(x[kept], pages.cache.dtype, pages.scale)
        pages.write(slots[kept].long(), stored)
        if out is not None:
            indexable(out)[kept] = indexable(stored)
    return prepared(query, query_weight)


def _attention_layout(query: Tensor, **given: Any) -> Tensor:
    expect_tensor("query", query, ["batch", "heads", "queries", "width"])
    batch, heads, queries, _ = query.shape
    keys, values = caches_in(given)
    check_pages(keys, values, query)
    groups, window, cap = keys.shape[2], given["window"], given["soft_cap"]
    expect(heads % groups == 0, f"key_cache has {groups} heads, which does not divide {heads}")
    expect(values.shape[2] == groups, f"value_cache has {values.shape[2]} heads, expected {groups}")
    expect_tensor("block_table", given["block_table"], [batch, "pages"], INDICES)
    expect_tensor("lengths", given["lengths"], [batch], INDICES)
    expect_tensor("sinks", given["sinks"], [heads])
    expect(window >= 0, f"window is {window}, expected 0 or more")
    expect(cap is None or cap > 0, f"soft_cap is {cap}, expected more than 0")
    return query.new_empty(batch, queries, heads, values.shape[3]).transpose(1, 2)


@op(_attention_layout)
def paged_attention(
    query: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    block_table: Tensor,
    lengths: Tensor,
    key_scale: Tensor | None = None,
    value_scale: Tensor | None = None,
    sinks: Tensor | None = None,
    scale: float | None = None,
    soft_cap: float | None = None,
    window: int = 0,
) -> Tensor:
    """Causal attention of each sequence's last few tokens, whose keys are already in the cache.

    The caches are those of `rotary_cache_write`, and a plain one is read faster than a shuffled
    one. It is meant for decoding, since every eight query rows read the keys anew. Lengths and
    pages are read on the device, so a CUDA graph follows their changes. Slots past a sequence's
    length may hold anything, and a query that sees no key gives zeros.

    - `query`: `[batch, heads, queries, width]`, as is the result.
    - `block_table`: `[batch, pages]`. Key `j` of sequence `b` is in page
      `block_table[b, j // page_size]`. A cache of three axes has pages of one slot. The keys of a
      page that is outside the cache are hidden.
    - `lengths`: `[batch]`, the number of keys, the queries' own included.
    - `key_scale`, `value_scale`: those with which an fp8 cache was written.
    - `sinks`, `scale`, `soft_cap`: as for `attention`.
    - `window`: each query sees the last `window` keys up to its own, or with 0 all of them.
    """
    caches = Pages(key_cache, False, key_scale), Pages(value_cache, True, value_scale)
    pages, page_size = caches[0].shape[:2]
    nearest, queries = block_table.clamp(0, pages - 1), query.shape[2]
    key = torch.arange(block_table.shape[1] * page_size, device=query.device)
    own_key = lengths[:, None, None] + torch.arange(-queries, 0, device=query.device)[:, None]
    mask = (nearest == block_table)[:, None, key // page_size] & (key <= own_key)
    mask = (mask & (key > own_key - window) if window else mask)[:, None]
    # Slots that were never written may hold NaN.
    key, value = (x.read(nearest).where(mask.any(2)[..., None], 0) for x in caches)
    result = attention.reference(query.float(), key, value, mask, None, sinks, scale, soft_cap)
    return result.to(query.dtype)
