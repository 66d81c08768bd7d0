"""The logits by which sparse attention picks its keys: a weighted sum of rectified heads."""

import math
from typing import Any

import torch
from torch import Tensor

from fusedk.lowering.checks import FLOATS, FP8, expect, expect_dtype, expect_tensor
from fusedk.lowering.ops.definition import op

PAGE = 64  # Keys in a block of the cache.
SEGMENT = 256  # Keys in the unit that a schedule shares out.
OPERANDS = (*FP8, *FLOATS)
_FLOAT32, _INT32 = [torch.float32], [torch.int32]


def _logits_layout(
    query: Tensor,
    keys: Tensor,
    key_scales: Tensor | None,
    weights: Tensor,
    starts: Tensor | None,
    ends: Tensor | None,
    clean: bool,
    max_keys: int,
    score_dtype: torch.dtype | None,
    **_: Any,
) -> Tensor:
    batch = query.shape[: int(query.ndim == 4)]
    expect_tensor("query", query, [*batch, "queries", "heads", "width"], OPERANDS)
    expect_tensor("keys", keys, [*batch, "keys", query.shape[-1]], OPERANDS)
    expect_tensor("key_scales", key_scales, keys.shape[:-1], _FLOAT32)
    expect_tensor("weights", weights, query.shape[:-1], _FLOAT32)
    expect_tensor("starts", starts, query.shape[:-2], _INT32)
    expect_tensor("ends", ends, query.shape[:-2], _INT32)
    expect(max_keys >= 0, f"max_keys is {max_keys}, expected 0 or more")
    expect(not (max_keys and clean), "max_keys selects compact output, which needs clean=False")
    expect_dtype("score_dtype", score_dtype or torch.float32)
    return weights.new_empty(*query.shape[:-2], max_keys or keys.shape[-2])


@op(_logits_layout)
def indexer_logits(
    query: Tensor,
    keys: Tensor,
    key_scales: Tensor | None,
    weights: Tensor,
    starts: Tensor | None = None,
    ends: Tensor | None = None,
    clean: bool = True,
    max_keys: int = 0,
    scale_last: bool = False,
    score_dtype: torch.dtype | None = None,
) -> Tensor:
    """`out[i, j] = Σ_h weights[i, h] · relu(query[i, h] · keys[j] · key_scales[j])`.

    Query `i` sees the keys from `starts[i]` to before `ends[i]`. Its other logits are -inf if
    `clean`, and otherwise undefined. With `max_keys`, key `j` is in column `j - starts[i]`.
    """
    dtype, count = score_dtype or torch.float32, keys.shape[-2]
    scores = torch.einsum("...ihd,...jd->...ihj", query.to(dtype), keys.to(dtype)).float()
    if key_scales is not None and not scale_last:
        scores = scores * key_scales[..., None, None, :]
    logits = (scores.relu() * weights[..., None]).sum(-2)
    if key_scales is not None and scale_last:
        logits = logits * key_scales[..., None, :]
    positions = torch.arange(count, device=query.device)
    if starts is not None:
        logits = logits.masked_fill(positions < starts[..., None], -math.inf)
    if ends is not None:
        logits = logits.masked_fill(positions >= ends[..., None], -math.inf)
    if not max_keys:
        return logits
    taken = torch.arange(max_keys, device=query.device).expand(*logits.shape[:-1], -1)
    taken = taken if starts is None else taken + starts[..., None]
    bordered = torch.nn.functional.pad(logits, (1, 1), value=-math.inf)
    return bordered.gather(-1, taken.clamp(-1, count) + 1)


def _expect_lengths(lengths: Tensor, batch: Any, queries: Any) -> None:
    expect_tensor("lengths", lengths, [batch, queries] if lengths.ndim == 2 else [batch], _INT32)


def _schedule_layout(lengths: Tensor, workers: int) -> Tensor:
    _expect_lengths(lengths, "batch", "queries")
    expect(lengths.ndim == 1 or lengths.shape[1] > 0, "lengths has no column")
    expect(workers > 0, f"workers is {workers}, expected 1 or more")
    return lengths.new_empty(workers + 1, 2)


@op(_schedule_layout)
def indexer_schedule(lengths: Tensor, workers: int) -> Tensor:
    """Each worker's first segment, as its sequence and its place there; then `(batch, 0)`."""
    longest = lengths if lengths.ndim == 1 else lengths[:, -1]
    segments = (longest.long().clamp(min=0) + SEGMENT - 1) // SEGMENT
    before = torch.nn.functional.pad(segments.cumsum(0), (1, 0))
    worker = torch.arange(workers + 1, device=lengths.device)
    first = worker * (before[-1] // workers) + worker.minimum(before[-1] % workers)
    sequence = (before[1:] <= first[:, None]).sum(1)
    return torch.stack([sequence, first - before[sequence]], 1).int()


def _paged_layout(
    query: Tensor,
    cache: Tensor,
    weights: Tensor,
    lengths: Tensor,
    table: Tensor,
    max_context: int,
    schedule: Tensor | None,
    clean: bool,
) -> Tensor:
    expect_tensor("query", query, ["batch", "queries", "heads", "width"], OPERANDS)
    batch, queries, heads, width = query.shape
    expect(width % 4 == 0, f"query is {width} wide, expected a multiple of 4")
    expect_tensor("cache", cache, ["blocks", PAGE, 1, width + 4], [torch.uint8])
    expect(cache.shape[0] > 0, "cache has no blocks")
    expect_tensor("weights", weights, [batch * queries, heads], _FLOAT32)
    _expect_lengths(lengths, batch, queries)
    expect(lengths.ndim == 1 or not clean, "lengths with a column for each query need clean=False")
    expect_tensor("table", table, [batch, "pages"], _INT32)
    expect(max_context >= 0, f"max_context is {max_context}, expected 0 or more")
    expect_tensor("schedule", schedule, ["workers + 1", 2], _INT32)
    expect(schedule is None or schedule.shape[0] > 1, "schedule has no worker")
    return weights.new_empty(batch * queries, max_context)


def keys_and_scales(cache: Tensor) -> tuple[Tensor, Tensor]:
    """The two parts of each block, as `[blocks, PAGE, width]` and `[blocks, PAGE]`."""
    width = cache.shape[3] - 4
    keys, scales = cache.flatten(1).split([PAGE * width, PAGE * 4], 1)
    return keys.view(torch.float8_e4m3fn).unflatten(1, (PAGE, width)), scales.view(torch.float32)


@op(_paged_layout)
def paged_indexer_logits(
    query: Tensor,
    cache: Tensor,
    weights: Tensor,
    lengths: Tensor,
    table: Tensor,
    max_context: int,
    schedule: Tensor | None = None,
    clean: bool = True,
) -> Tensor:
    """`indexer_logits` of each sequence's last queries, whose keys are in the pages of `table`."""
    batch, queries = query.shape[:2]
    later = torch.arange(queries - 1, -1, -1, dtype=torch.int32, device=query.device)
    ends = lengths if lengths.ndim == 2 else lengths[:, None] - later
    table = table[:, : -(-max_context // PAGE)]
    first_keys = PAGE * torch.arange(table.shape[1], device=query.device)
    used = (first_keys < ends[..., None]).any(1)
    blocks = cache.index_select(0, table.where(used, 0).flatten())
    keys, scales = (x.unflatten(0, table.shape).flatten(1, 2) for x in keys_and_scales(blocks))
    logits = indexer_logits.reference(
        query, keys, scales, weights.unflatten(0, (batch, queries)), ends=ends
    )
    spare = max_context - logits.shape[2]
    return torch.nn.functional.pad(logits.flatten(0, 1), (0, spare), value=-math.inf)
