"""Plans for hopper/flash_attention.cu and its portable sibling, and for their mask's summary."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fusedk.lowering.codegen.source import Constant
from fusedk.lowering.graph.nodes import storage_of
from fusedk.lowering.kernels.attention import scores
from fusedk.lowering.kernels.attention.scores import heads_of
from fusedk.lowering.kernels.layouts import (
    HOPPER_SHARED_BYTES,
    VECTOR_BYTES,
    ceil_div,
    fits_copy_engine,
    is_vectorised,
    widest_vector,
)
from fusedk.lowering.kernels.records import Launch, Step, TensorMap, supported
from fusedk.lowering.runtime.platform import Device

_MOST_KEY_TILES = 4096
_L2_BYTES = 24 * 2**20  # The part that keys and values may fill.

# The summaries that a list of launches has made so far, by what they summarise.
Summaries = dict[Any, dict[str, Any]]


@dataclass(frozen=True)
class Tiling:
    queries: int
    keys: int
    turns: bool = True


def choose_tiling(key_width: int, value_width: int, queries: int, capped: bool) -> Tiling:
    if key_width > 192 or value_width > 128:
        return Tiling(128, 64)
    # Narrow heads are bound by the softmax, which a third warpgroup hides better.
    padding = ceil_div(queries, 192) * 192 / (ceil_div(queries, 128) * 128)
    if max(key_width, value_width) <= 64 and not capped and padding < 1.13:
        return Tiling(192, 128)
    return Tiling(128, 128, turns=not capped)


def suits_warpgroups(step: Step, device: Device) -> bool:
    operands = (step[name] for name in ("query", "key", "value"))
    return device.warpgroups and all(map(fits_copy_engine, operands))


def plan_attention(step: Step, device: Device, summaries: Summaries) -> list[Launch]:
    query, value = step["query"], step["value"]
    batch, heads, queries, key_width = query.shape
    key_heads, keys, value_width = value.shape[1:]
    hopper = suits_warpgroups(step, device)
    capped = step["soft_cap"] is not None
    tiling = choose_tiling(key_width, value_width, queries, capped) if hopper else Tiling(64, 32)
    supported(ceil_div(keys, tiling.keys) <= _MOST_KEY_TILES, "there are too many keys")
    _, bias = scores.mask_and_bias(step)
    tile_constants: dict[str, Constant] = {
        "QUERY_TILE": tiling.queries,
        "KEY_TILE": tiling.keys,
        "BIAS_VECTOR": 1 if bias is None else widest_vector([bias]),
    }
    launches: list[Launch] = []
    summary = _summary(step, tile_constants, tiling, summaries, launches)

    params = scores.score_params(step)
    factor, fill = params["cap"] or params["scale"], params["masked_score"]
    hides = fill <= (-6e4 if query.dtype == torch.float16 else -1e9)
    constants = scores.score_constants(step) | scores.result_constants(step) | tile_constants
    constants |= {
        "KEY_WIDTH": key_width,
        "FOLDED": bias is None and hides and 1e-6 < factor < 1e6,
        "FILLED": fill != -math.inf,
        "RESULT_VECTOR": 4 if query.element_size() == 2 and is_vectorised(step.result, 4) else 1,
    }
    log_sum_exp = step.arguments.get("log_sum_exp")
    problem = {
        "scores": params,
        "summary": summary,
        "output": scores.output_params(step),
        "log_sum_exp": heads_of(None if log_sum_exp is None else log_sum_exp[..., None]),
        "batches": batch,
        "heads": heads,
        "group": heads // key_heads,
        "queries": queries,
        "keys": keys,
    }
    jobs = batch * heads * ceil_div(queries, tiling.queries)
    supported(jobs < 2**30, "there are too many queries")
    attend = _plan_hopper if hopper else _plan_portable
    return [*launches, attend(step, constants, problem, tiling, jobs, device)]


def _plan_hopper(
    step: Step,
    constants: dict[str, Constant],
    problem: dict[str, Any],
    tiling: Tiling,
    jobs: int,
    device: Device,
) -> Launch:
    query, key, value = (step[name] for name in ("query", "key", "value"))
    key_row, value_row = (128 * ceil_div(x.shape[3], 64) for x in (key, value))
    query_stage, stage = tiling.queries * key_row, tiling.keys * (key_row + value_row)
    room = HOPPER_SHARED_BYTES - 512  # Less the barriers.
    query_stages = min((room - 2 * stage) // query_stage, 2)
    stages = min((room - query_stages * query_stage) // stage, 4)
    heads_in_l2 = max(_L2_BYTES // (key.shape[2] * (key_row + value_row)), 1) * problem["group"]
    all_heads = math.prod(query.shape[:2])
    params = {
        "query": TensorMap(query, tiling.queries),
        "key": TensorMap(key, tiling.keys),
        "value": TensorMap(value, tiling.keys),
        "problem": problem,
        "blocks": min(jobs, device.multiprocessors),
        "jobs": jobs,
        "section": ceil_div(all_heads, ceil_div(all_heads, heads_in_l2)),
    }
    return Launch(
        "hopper/flash_attention",
        constants | {"QUERY_STAGES": query_stages, "STAGES": stages, "TURNS": tiling.turns},
        params,
        blocks=min(jobs, device.multiprocessors),
        threads=2 * tiling.queries + 128,
        shared_bytes=HOPPER_SHARED_BYTES,
    )


def _plan_portable(
    step: Step,
    constants: dict[str, Constant],
    problem: dict[str, Any],
    tiling: Tiling,
    jobs: int,
    device: Device,
) -> Launch:
    size, threads = step["query"].element_size(), 2 * tiling.queries
    constants = constants | {
        "VECTOR": VECTOR_BYTES // size if scores.has_aligned_heads(step) else 1,
        "THREADS": threads,
        "TENSOR_CORES": device.tensor_cores and size == 2,
    }
    params = {name: heads_of(step[name]) for name in ("query", "key", "value")}
    return Launch(
        "portable/flash_attention", constants, params | {"problem": problem}, jobs, threads
    )


def _summary(
    step: Step,
    tile_constants: dict[str, Constant],
    tiling: Tiling,
    summaries: Summaries,
    launches: list[Launch],
) -> dict[str, Any]:
    """The `Summary` of portable/attention/summary.h. If it is new, its launch is added."""
    mask, bias = scores.mask_and_bias(step)
    given = [x for x in (mask, bias) if x is not None]
    batch, heads, queries, _ = step["query"].shape
    keys = step["key"].shape[2]
    constants = scores.score_constants(step) | tile_constants
    constants |= {"CAPPED": False, "ROUND_SCORES": False, "THREADS": 1024}
    views = tuple((storage_of(x), x.storage_offset(), x.stride()) for x in given)
    identity = (views, batch, heads, queries, keys, step["masked_score"], *constants.values())
    if identity in summaries:
        return summaries[identity]

    # Batches and heads that share a mask share its summary.
    distinct = [n if any(x.stride(i) for x in given) else 1 for i, n in enumerate((batch, heads))]
    query_tiles, key_tiles = ceil_div(queries, tiling.queries), ceil_div(keys, tiling.keys)

    def words(*shape: int) -> Tensor:
        room: Tensor = step["query"].new_empty(*distinct, *shape, dtype=torch.int32)
        return room.expand(batch, heads, -1, -1)

    bits = None
    if mask is not None:
        bits = words(queries if mask.stride(2) else 1, key_tiles * tiling.keys // 32)
        bits = bits.expand(-1, -1, queries, -1)
    summary = summaries[identity] = {
        "lists": heads_of(words(query_tiles, 1 + key_tiles)),
        "bits": heads_of(bits),
        "counter": words(1, 1),
    }
    constants["MASK_VECTOR"] = 16 if mask is not None and is_vectorised(mask, 16) else 1
    params = {"scores": scores.score_params(step), "summary": summary}
    params |= {"heads": distinct[1], "queries": queries, "keys": keys}  # type: ignore[dict-item]
    blocks = math.prod(distinct) * query_tiles
    launches.append(Launch("portable/summarise_mask", constants, params, blocks, 1024))
    return summary


def drop_stale(summaries: Summaries, written: set[int]) -> None:
    """Forget those whose mask or bias lies in a storage that has been written."""
    for identity in list(summaries):
        views, *_ = identity
        if any(storage in written for storage, _offset, _strides in views):
            del summaries[identity]
