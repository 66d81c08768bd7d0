"""Plans for portable/decode_attention.cu."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fusedk.lowering.codegen.source import Constant
from fusedk.lowering.kernels.layouts import VECTOR_BYTES, ceil_div, is_vectorised
from fusedk.lowering.kernels.records import Launch, Step, supported
from fusedk.lowering.runtime.platform import Device

_MOST_QUERIES = 16
_MOST_ROWS = 8
_WIDEST = 256
_TILE = 16
_SHARED_BYTES = 48 * 1024
_MERGE_THREADS = 128


@dataclass(frozen=True)
class Split:
    """The keys are dealt to `clusters · cluster` blocks of `warps` warps."""

    warps: int
    cluster: int
    clusters: int = 1
    resident_blocks: int = 1


def choose_split(units: int, keys: int, rows: int, value_width: int, device: Device) -> Split:
    """`units` is the number of blocks there would be with the keys undivided."""
    tiles = ceil_div(keys, _TILE)
    warp_bytes = 4 * rows * (64 * ceil_div(value_width, 64) + 6)
    inbox_bytes = 12 * (rows * value_width + 8)
    warps = 8
    while warps > 1 and (warps >= 2 * tiles or warps * warp_bytes + inbox_bytes > _SHARED_BYTES):
        warps //= 2
    wanted = max(1, min(2 * device.multiprocessors // units, tiles // warps))
    splits = 1 << (wanted.bit_length() - 1)
    if not device.clusters:
        return Split(warps, 1, min(splits, 32))
    # A second launch to merge clusters costs more than it saves, until a warp has many tiles.
    cluster = min(splits, 8)
    clusters = splits // cluster if tiles > 8 * cluster * warps else 1
    return Split(warps, cluster, min(clusters, 32))


def _heads(x: Tensor | None) -> dict[str, Any]:
    names = ("batch_stride", "head_stride", "token_stride", "step")
    return {"data": x} | dict(zip(names, (0,) * 4 if x is None else x.stride(), strict=True))


def _is_vectorised(step: Step) -> bool:
    vector = VECTOR_BYTES // step["query"].element_size()
    return all(is_vectorised(step[name], vector) for name in ("query", "key", "value"))


def plan_attention(step: Step, device: Device) -> list[Launch]:
    query, key, value, sinks = (step[name] for name in ("query", "key", "value", "sinks"))
    batch, heads, queries, key_width = query.shape
    key_heads, keys, value_width = value.shape[1:]
    supported(max(key_width, value_width) <= _WIDEST, f"heads are over {_WIDEST} wide")
    supported(keys > 0 and max(keys, heads * queries) < 2**30, "there are no keys, or too many")
    mask, bias = (
        None if step[name] is None else step[name].expand(batch, heads, queries, keys)
        for name in ("mask", "bias")
    )
    group = heads // key_heads
    rows = min(group * queries, _MOST_ROWS)
    one_mask = queries == 1 and all(x is None or x.stride(1) == 0 for x in (mask, bias))
    units = batch * key_heads * ceil_div(group * queries, rows)
    split = choose_split(units, keys, rows, value_width, device)
    vector = VECTOR_BYTES // query.element_size() if _is_vectorised(step) else 1

    result_constants: dict[str, Constant] = {
        "T": query.dtype,
        "Sink": query.dtype if sinks is None else sinks.dtype,
        "NAN_IF_EMPTY": step["nan_if_empty"],
        "VALUE_WIDTH": value_width,
    }
    constants = result_constants | {
        "Bias": torch.float32 if bias is None else bias.dtype,
        "MASKED": mask is not None,
        "BIASED": bias is not None,
        "CAUSAL": step["causal"],
        "CAPPED": step["soft_cap"] is not None,
        "ROUND_SCORES": step["round_scores"],
        "KEY_WIDTH": key_width,
        "GROUP": group,
        "ROWS": rows,
        "MASK_ROWS": 1 if one_mask else rows,
        "WARPS": split.warps,
        "CLUSTER": split.cluster,
        "RESIDENT_BLOCKS": split.resident_blocks,
        "VECTOR": vector,
        "TENSOR_CORES": device.tensor_cores and vector == 8,
    }
    elements = step.result.numel()
    partials = None
    if split.clusters > 1:
        partials = query.new_empty(elements, split.clusters, 3, dtype=torch.float32)
    output = {
        "y": _heads(step.result),
        "sinks": sinks,
        "sink_stride": 0 if sinks is None else sinks.stride(0),
    }
    params = {
        "query": _heads(query),
        "key": _heads(key),
        "value": _heads(value),
        "scores": {
            "mask": _heads(mask),
            "bias": _heads(bias),
            "scale": key_width**-0.5 if step["scale"] is None else float(step["scale"]),
            "cap": float(step["soft_cap"] or 0),
            "masked_score": -math.inf
            if step["masked_score"] is None
            else float(step["masked_score"]),
        },
        "output": output,
        "partials": partials,
        "key_heads": key_heads,
        "queries": queries,
        "keys": keys,
        "splits": split.cluster * split.clusters,
    }
    launch = Launch(
        "portable/decode_attention",
        constants,
        params,
        blocks=units * split.cluster * split.clusters,
        threads=32 * split.warps,
        cluster=split.cluster,
        early=[mask, bias],
    )
    if partials is None:
        return [launch]
    merge = Launch(
        "portable/merge_attention",
        result_constants | {"PARTS": split.clusters, "THREADS": _MERGE_THREADS},
        {
            "partials": partials,
            "output": output,
            "heads": heads,
            "queries": queries,
            "elements": elements,
        },
        blocks=ceil_div(elements, _MERGE_THREADS),
        threads=_MERGE_THREADS,
    )
    return [launch, merge]


def check_attention_is_faster(step: Step) -> None:
    batch, _, queries, _ = step["query"].shape
    few = queries == 1 or batch * queries <= _MOST_QUERIES
    supported(few, f"the vendor's attention is faster for over {_MOST_QUERIES} queries")
    supported(_is_vectorised(step), "the vendor's attention is faster where heads are not aligned")
