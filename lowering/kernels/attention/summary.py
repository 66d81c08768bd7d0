"""Plans for portable/summarise_mask.cu and transpose_summary.cu."""

import math
from typing import Any

import torch
from torch import Tensor

from fusedk.lowering import ops
from fusedk.lowering.codegen.source import Constant
from fusedk.lowering.kernels.attention import scores
from fusedk.lowering.kernels.attention.scores import heads_of
from fusedk.lowering.kernels.layouts import is_vectorised, widest_vector
from fusedk.lowering.kernels.records import Launch, Step, supported
from fusedk.lowering.runtime.platform import Device
from fusedk.lowering.shapes import ceil_div
from fusedk.lowering.torch_internals import storage_of

_MOST_KEY_TILES = 4096
# Reading a dense bias takes about as long as attending with it, and may find no tile to skip. So
# it is summarised only if each of its elements meets so many scores in the launch list.
_LEAST_USES = 6
_OPTIONS = ("scale", "causal", "masked_score")


def tile_constants(step: Step, query_tile: int, key_tile: int) -> dict[str, Constant]:
    _, bias = scores.mask_and_bias(step)
    vector = 1 if bias is None else widest_vector([bias])
    return {"QUERY_TILE": query_tile, "KEY_TILE": key_tile, "BIAS_VECTOR": vector}


def summarised(step: Step, key_tile: int) -> Step:
    """The step as its summary sees it. That leaves out a bias which is not worth reading."""
    if not scores.is_biased(step):
        return step
    pairs, all_pairs = math.prod(_distinct(step)), math.prod(step["query"].shape[:2])
    if step["key"].shape[2] > key_tile:
        bias = scores.dense_bias(step)
        readers = 0 if bias is None else step.readers.get(storage_of(bias), 1)
        if bias is None or _LEAST_USES * pairs <= all_pairs * readers:
            return step
    given = {
        name: step.arguments.get(name) for name in ("query", "key", "value", "mask", *_OPTIONS)
    }
    return Step(ops.attention, ops.attention.bind(**given), step.result, step.reusable)


def _distinct(step: Step) -> list[int]:
    """How many batches and heads have distinct masks. Those that share one share its summary."""
    given = scores.score_tensors(step)
    sizes = enumerate(step["query"].shape[:2])
    return [size if any(x.stride(axis) for x in given) else 1 for axis, size in sizes]


def _words(step: Step, *shape: int) -> Tensor:
    """Allocate 32-bit words of this shape for each distinct mask, broadcast to all heads."""
    room: Tensor = step["query"].new_empty(*_distinct(step), *shape, dtype=torch.int32)
    return room.expand(*step["query"].shape[:2], -1, -1)


def summary_of(
    step: Step,
    query_tile: int,
    key_tile: int,
    device: Device,
    launches: list[Launch],
) -> dict[str, Any]:
    """The `Summary` of portable/attention/summary.h. If it is new, its launch is added."""
    was_biased, step = scores.is_biased(step), summarised(step, key_tile)
    mask, _ = scores.mask_and_bias(step)
    batch, heads, queries, _ = step["query"].shape
    keys = step["key"].shape[2]
    query_tiles, key_tiles = ceil_div(queries, query_tile), ceil_div(keys, key_tile)
    supported(key_tiles <= _MOST_KEY_TILES, "there are too many keys")
    constants = scores.score_constants(step) | tile_constants(step, query_tile, key_tile)
    constants |= {"CAPPED": False, "ROUND_SCORES": False, "DROPS": False, "THREADS": 1024}
    constants["UNREAD_BIAS"] = was_biased and not scores.is_biased(step)
    given = scores.score_tensors(step)
    views = tuple((storage_of(x), x.storage_offset(), x.stride()) for x in given)
    sources = frozenset(storage for storage, _offset, _strides in views)
    identity = (views, batch, heads, queries, keys, step["masked_score"], *constants.values())
    summaries: dict[Any, dict[str, Any]] = step.reusable.setdefault(sources, {})
    if identity in summaries:
        return summaries[identity]

    bits = None
    if mask is not None:
        bits = _words(step, queries if mask.stride(2) else 1, key_tiles * key_tile // 32)
        bits = bits.expand(-1, -1, queries, -1)
    summary = {
        "lists": heads_of(_words(step, query_tiles, 1 + key_tiles)),
        "bits": heads_of(bits),
        "counter": _words(step, 1, 1),
    }
    # Where lengths vary, few are whole vectors, so a second kernel would not repay compiling.
    in_vectors = mask is not None and is_vectorised(mask, 16) and not device.tokens_vary
    constants["MASK_VECTOR"] = 16 if in_vectors else 1
    distinct = _distinct(step)
    params: dict[str, Any] = {"scores": scores.score_params(step), "summary": summary}
    params |= {"heads": distinct[1], "queries": queries, "keys": keys}
    blocks = math.prod(distinct) * query_tiles
    launches.append(
        Launch("portable/summarise_mask", constants, params, blocks, 1024, auxiliary=True)
    )
    summaries[identity] = summary
    return summary


def transposed(
    step: Step, summary: dict[str, Any], key_tile: int, launches: list[Launch]
) -> dict[str, Any]:
    """Add a launch that transposes the mask's summary, to a list for each tile of keys."""
    step = summarised(step, key_tile)
    lists, distinct = summary["lists"]["data"], _distinct(step)
    query_tiles, key_tiles = lists.shape[2], lists.shape[3] - 1
    by_keys = heads_of(_words(step, key_tiles, 1 + query_tiles))
    params = {"by_queries": summary["lists"], "by_keys": by_keys, "heads": distinct[1]}
    params |= {"query_tiles": query_tiles, "key_tiles": key_tiles}
    blocks = math.prod(distinct) * key_tiles
    launches.append(Launch("portable/transpose_summary", {}, params, blocks, 32, auxiliary=True))
    return summary | {"lists": by_keys}
