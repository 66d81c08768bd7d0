"""How a GEMM of few rows is cut into tiles: the SKINNY form of hopper/gemm.cu.

One tile holds all the rows, so each weight is read once. Such a launch takes as long as its weights
take to arrive, if enough blocks ask for them and the rows that each block reads beside them do not
crowd L2.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from itertools import product
from typing import Any

from fusedk.lowering.configs.choice import Choice, Rules
from fusedk.lowering.kernels.gemm import tiles
from fusedk.lowering.kernels.gemm.tiles import TILE_K, Layout, Shape
from fusedk.lowering.kernels.spans import count_to_choose_for
from fusedk.lowering.runtime.platform import Device
from fusedk.lowering.shapes import ceil_div

MOST_ROWS = 64  # With more, two warpgroups and a deep ring are faster.
_MOST_SHARING_BYTES = 96 * 2**20  # Over more weights, a deep ring gains more than an early start.
_SPACE = {"columns": (64, 128), "splits": (1, 2, 3, 4, 6, 8), "resident_blocks": (1, 2)}
_STEP_CYCLES, _ROW_CYCLES = 260, 6  # Of expanding a step of narrow weights, and each row of it.


@dataclass(frozen=True)
class Strips:
    columns: int  # The tile's N.
    splits: int = 1  # Split-K, over the blocks of a cluster.
    resident_blocks: int = 2  # With two, the next launch starts beside this one.


def layout_of(shape: Shape, strips: Strips, device: Device) -> Layout:
    rows = 32 * ceil_div(count_to_choose_for(shape.rows, device), 32)
    tiling = tiles.Tiling(MOST_ROWS, strips.columns, splits=strips.splits)
    room = device.architecture.shared_bytes_of_each(strips.resident_blocks)
    works = tiles.tile_count(shape, tiling) * strips.splits
    waves = 1 if strips.splits > 1 else ceil_div(works, device.multiprocessors)
    stages, _, runs = tiles.share_memory(shape, tiling, rows, room, warps=4)
    return Layout(tiling, rows, ceil_div(works, waves), room, True, stages, 1, runs)


def _rules(shape: Shape, device: Device, strips: Strips) -> Rules:
    layout = layout_of(shape, strips, device)
    yield from tiles.weight_rules(shape, layout.tiling)
    yield from tiles.split_rules(shape, layout.tiling)
    bands = strips.splits * ceil_div(layout.loaded_rows // 16, strips.splits)
    ring = layout.stages * 2 * TILE_K * (layout.loaded_rows + strips.columns)
    yield 4 * 16 * bands * (strips.columns + 8) <= ring, "the splits do not fit in shared memory"


def _is_sensible(shape: Shape, device: Device, strips: Strips) -> bool:
    """Whether all its blocks start at once. A cluster lies in one GPC, which leaves some over."""
    room = device.multiprocessors
    room = room * 7 // 8 if strips.splits > 2 and strips.resident_blocks == 1 else room
    return layout_of(shape, strips, device).most_clusters <= room


def _cycles(shape: Shape, device: Device, strips: Strips) -> float:
    model, layout = device.architecture.gemm, layout_of(shape, strips, device)
    works = tiles.tile_count(shape, layout.tiling) * strips.splits
    steps = ceil_div(works, layout.most_clusters) * ceil_div(shape.steps, strips.splits)
    loaded = steps * 2 * TILE_K * (layout.loaded_rows + strips.columns)
    # Two blocks of one launch may land on one multiprocessor, and then share its port to L2.
    rate = model.l2_bytes_per_cycle / (1 + 0.7 * (strips.resident_blocks > 1))
    block = max(
        loaded / rate, shape.expands * steps * (_STEP_CYCLES + strips.columns * _ROW_CYCLES)
    )
    weights = 2 * TILE_K * shape.steps * works // strips.splits * strips.columns
    streaming = max(block, weights / (1 + shape.expands) / model.memory_bytes_per_cycle) + block / 8
    summing = model.l2_latency_cycles + 4 * layout.loaded_rows * strips.columns / rate
    apart = 0 if tiles.holds_heads(shape, layout.tiling) else 2 * model.launch_cycles
    return streaming + summing * (strips.splits > 1) + 8 * strips.columns + apart


def _candidates(shape: Shape, device: Device) -> Iterator[Strips]:
    weights = 2 * TILE_K * shape.steps * sum(shape.columns) * (1 + shape.gated)
    shares = weights <= _MOST_SHARING_BYTES and not shape.expands
    for columns, splits in product(_SPACE["columns"], _SPACE["splits"]):
        strips = Strips(columns, splits, 2 if shares else 1)
        valid = all(holds for holds, _ in _rules(shape, device, strips))
        if valid and _is_sensible(shape, device, strips):
            yield strips


def choice_of(shape: Shape, kind: Mapping[str, Any], device: Device) -> Choice[Strips]:
    fullest = replace(shape, rows=count_to_choose_for(shape.rows, device))
    ranked = sorted(_candidates(fullest, device), key=partial(_cycles, fullest, device))
    return Choice(
        *("skinny gemm", kind, tiles.sizes_of(shape), device, ranked[0], _SPACE),
        rules=partial(_rules, shape, device),
        is_sensible=partial(_is_sensible, shape, device),
        hints=lambda: ranked[:4],
    )
