"""Plans for portable/decode_attention.cu."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fusedk.lowering.codegen.source import Constant, Header
from fusedk.lowering.configs.choice import Choice, Rules, powers_of_two
from fusedk.lowering.kernels.attention import scores
from fusedk.lowering.kernels.attention.scores import heads_of
from fusedk.lowering.kernels.layouts import VECTOR_BYTES
from fusedk.lowering.kernels.records import Launch, Step, supported
from fusedk.lowering.kernels.spans import count_to_choose_for
from fusedk.lowering.runtime.platform import Device
from fusedk.lowering.shapes import ceil_div

_MOST_ROWS = 8
_TILE = 16
_MERGE_THREADS = 128
# The warps that a multiprocessor's registers hold. With wide heads it is half as many.
_RESIDENT_WARPS = 16
_SPACE = {
    "warps": powers_of_two(1, 16),
    "cluster": powers_of_two(1, 8),
    "clusters": powers_of_two(1, 32),
    "resident_blocks": (1, 2),
}


@dataclass(frozen=True)
class Split:
    """The keys are dealt to `clusters · cluster` blocks of `warps` warps."""

    warps: int
    cluster: int
    clusters: int = 1
    resident_blocks: int = 1


@dataclass(frozen=True)
class Source:
    """How the kernel finds keys and values. `constants` name the header, which takes `params`."""

    constants: dict[str, Constant]
    params: dict[str, Any]
    aligned: bool
    early: Sequence[Tensor] = ()


def dense_source(step: Step) -> Source:
    key, value = step["key"], step["value"]
    supported(max(key.stride(2), value.stride(2)) < 2**27, "the keys or values are too far apart")
    return Source(
        {"FK_KEYS": Header("portable/attention/dense_keys.h")},
        {"key": heads_of(key), "value": heads_of(value)},
        scores.has_aligned_heads(step),
    )


def _fits(warps: int, rows: int, value_width: int, device: Device) -> bool:
    warp_bytes = 4 * rows * (64 * ceil_div(value_width, 64) + 6)
    inbox_bytes = 16 * (rows * value_width * device.architecture.clusters + 9)
    return warps * warp_bytes + inbox_bytes <= device.architecture.shared_bytes


def choose_split(units: int, keys: int, rows: int, value_width: int, device: Device) -> Split:
    """Choose how to split the keys. `units` is the number of blocks without a split."""
    tiles, warps = ceil_div(keys, _TILE), 8
    while warps > 1 and (warps >= 2 * tiles or not _fits(warps, rows, value_width, device)):
        warps //= 2
    wanted = max(1, min(2 * device.multiprocessors // units, tiles // warps))
    splits = 1 << (wanted.bit_length() - 1)
    # Merging more than 8 parts costs more than it saves, until a warp has many tiles.
    cluster, clusters = min(splits, 8), 1
    needs_more = splits > cluster and tiles > 8 * cluster * warps
    if not device.architecture.clusters:
        return Split(warps, 1, min(splits, 32) if needs_more else cluster)
    if needs_more:
        # One large block for each multiprocessor. Small clusters are the quickest to start.
        warps *= 2 if value_width <= 64 and _fits(2 * warps, rows, value_width, device) else 1
        cluster = min(max(splits // 16, 2), 8)
        clusters = min(splits // 2 // cluster, 32)
    # Blocks that all start at once also end together.
    resident = _RESIDENT_WARPS * device.multiprocessors // min(ceil_div(value_width, 64), 2)
    while warps > 1 and units * cluster * clusters * warps > resident:
        warps //= 2
    return Split(warps, cluster, clusters)


def _choice(step: Step, source: Source, units: int, rows: int, device: Device) -> Choice[Split]:
    keys, value_width = step["value"].shape[2:]

    def rules(split: Split) -> Rules:
        yield split.cluster == 1 or device.architecture.clusters, "the device has no clusters"
        yield _fits(split.warps, rows, value_width, device), "the sums do not fit in shared memory"

    def is_sensible(split: Split) -> bool:
        splits = split.cluster * split.clusters
        has_work = splits * split.warps < 2 * ceil_div(keys, _TILE)
        fills = splits == 1 or units * splits <= 8 * device.multiprocessors
        return has_work and fills and split.warps * split.resident_blocks <= 16

    kind = scores.kind_of(step) | {"paged": bool(source.early), "unaligned": not source.aligned}
    kind["tensor cores"] = device.architecture.tensor_cores
    batch = len(step["query"])
    most_units = units // batch * count_to_choose_for(batch, device)
    default = choose_split(most_units, keys, rows, value_width, device)
    return Choice(
        "decode attention", kind, scores.sizes_of(step), device, default, _SPACE, rules, is_sensible
    )


def plan_attention(step: Step, device: Device, source: Source) -> list[Launch]:
    query, value = step["query"], step["value"]
    batch, heads, queries, key_width = query.shape
    key_heads, keys = value.shape[1:3]
    levels = scores.score_tensors(step)
    group = heads // key_heads
    rows = min(group * queries, _MOST_ROWS)
    sharers = rows if queries == 1 else math.gcd(group, _MOST_ROWS)
    units = batch * key_heads * ceil_div(group * queries, rows)
    choice = _choice(step, source, units, rows, device)
    split = choice.config
    merges = split.clusters > 1 and device.architecture.clusters
    counters = query.new_empty(units, split.cluster, dtype=torch.int32) if merges else None
    vector = VECTOR_BYTES // query.element_size() if source.aligned else 1

    constants = scores.score_constants(step) | scores.result_constants(step) | source.constants
    constants |= {
        "KEY_WIDTH": key_width,
        "GROUP": group,
        "ROWS": rows,
        "MASK_STEP": sharers if all(x.stride(1) == 0 for x in levels) else 1,
        "PARTS": split.clusters if merges else 1,
        "WARPS": split.warps,
        "CLUSTER": split.cluster,
        "RESIDENT_BLOCKS": split.resident_blocks,
        "VECTOR": vector,
        "TENSOR_CORES": device.architecture.tensor_cores and vector == 8,
    }
    elements = step.result.numel()
    partials = None
    if split.clusters > 1:
        partials = query.new_empty(elements, split.clusters, 3, dtype=torch.float32)
    output = scores.output_params(step)
    params = {
        "query": heads_of(query),
        "source": source.params,
        "scores": scores.score_params(step),
        "output": output,
        "partials": partials,
        "counters": counters,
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
        early=[*levels, *source.early],
        zeroed=[] if counters is None else [counters],
        choice=choice,
    )
    if partials is None or merges:
        return [launch]
    merge = Launch(
        "portable/merge_attention",
        scores.result_constants(step) | {"PARTS": split.clusters, "THREADS": _MERGE_THREADS},
        {
            "partials": partials,
            "output": output,
            "heads": heads,
            "queries": queries,
            "elements": elements,
        },
        blocks=ceil_div(elements, _MERGE_THREADS),
        threads=_MERGE_THREADS,
        auxiliary=True,
    )
    return [launch, merge]
