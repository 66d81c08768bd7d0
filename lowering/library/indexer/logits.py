"""The logits by which sparse attention picks its keys: a weighted sum of rectified heads."""

import math
from typing import Any

import torch
from torch import Tensor

from fusedk.lowering.checks import FLOATS, FP8, expect, expect_dtype, expect_tensor
from fusedk.lowering.ops.definition import op
from fusedk.lowering.shapes import ceil_div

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

    These are the logits by which DeepSeek's sparse attention picks its keys: float32
    `[queries, keys]`, with no softmax. All tensors may have a batch axis in front.

    - `query`, `keys`: `[queries, heads, width]` and `[keys, width]`, each in an 8-bit, 16-bit or
      32-bit float.
    - `key_scales`: float32 `[keys]`, or `None`.
    - `weights`: float32 `[queries, heads]`.
    - `starts`, `ends`: int32 `[queries]`. Query `i` sees the keys from `starts[i]` to before
      `ends[i]`, as far as there are any.
    - `clean`: the logits of other keys are `-inf`. Without it they are undefined.
    - `max_keys`: if positive, the result is `[queries, max_keys]`, with key `j` in column
      `j - starts[i]`. It needs `clean=False`.
    - `scale_last`: the scales apply after the sum, which matters only where one is negative.
    - `score_dtype`: the dtype in which stock ops multiply where no kernel runs, by default float32.

    Hopper's fp8 tensor cores keep about 14 bits of a sum, so logits of fp8 operands are that
    accurate there. Where a model widens both to float32, they are multiplied as bfloat16, which
    holds them exactly. Otherwise scores are summed in float32. A score of `-inf` gives NaN, where
    `relu` would give 0.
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
    """Cut the sequences into segments of 256 keys, and share those out evenly among `workers`.

    `workers` is usually `get_num_sms()`. The result is int32 `[workers + 1, 2]`: each worker's
    first sequence and its first segment there, and then `(batch, 0)`.
    """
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
    """`indexer_logits` of each sequence's last `n` queries, against a paged cache.

    The result is `[batch * n, max_context]`. Lengths are read on the device, so a CUDA graph
    follows their changes.

    - `query`, `weights`: `[batch, n, heads, width]` and `[batch * n, heads]`.
    - `cache`: uint8 `[blocks, 64, 1, width + 4]`. A block holds its 64 e4m3fn keys first, and then
      their 64 float32 scales.
    - `lengths`: int32 `[batch]`, and query `r` sees the keys up to and including
      `lengths[b] - n + r`. Or `[batch, n]` with the longest last, and it sees `lengths[b, r]` keys,
      which needs `clean=False`.
    - `table`: int32 `[batch, pages]`. Key `j` of sequence `b` is row `j % 64` of block
      `table[b, j // 64]`. A page that some query sees must lie in the cache, or it is an error,
      which on a GPU is a device-side assertion. Other entries may hold anything.
    - `schedule`: from `indexer_schedule`, so that layers can share one. It affects only speed, and
      without it each call makes its own in a small launch.
    """
    batch, queries = query.shape[:2]
    later = torch.arange(queries - 1, -1, -1, dtype=torch.int32, device=query.device)
    ends = lengths if lengths.ndim == 2 else lengths[:, None] - later
    table = table[:, : ceil_div(max_context, PAGE)]
    first_keys = PAGE * torch.arange(table.shape[1], device=query.device)
    used = (first_keys < ends[..., None]).any(1)
    blocks = cache.index_select(0, table.where(used, 0).flatten())
    keys, scales = (x.unflatten(0, table.shape).flatten(1, 2) for x in keys_and_scales(blocks))
    logits = indexer_logits.reference(
        query, keys, scales, weights.unflatten(0, (batch, queries)), ends=ends
    )
    spare = max_context - logits.shape[2]
    return torch.nn.functional.pad(logits.flatten(0, 1), (0, spare), value=-math.inf)
