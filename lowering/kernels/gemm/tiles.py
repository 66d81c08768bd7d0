"""How a GEMM is cut into tiles: a pure function of its shape and the device.

In the GEMM planners, `rows`, `columns` and `depth` are M, N and K.
"""

import math
from collections.abc import Hashable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cache, lru_cache, partial
from itertools import starmap
from typing import Any

from fusedk.lowering.architectures.architecture import Tile
from fusedk.lowering.configs.choice import MOST_WORKSPACE_BYTES, Choice, Rules, powers_of_two
from fusedk.lowering.kernels.spans import Span, samples_of, span_of
from fusedk.lowering.runtime.platform import Device
from fusedk.lowering.shapes import ceil_div

TILE_K = 64


@dataclass(frozen=True)
class Shape:
    batches: int
    rows: int
    columns: tuple[int, ...]  # Of each result.
    steps: int
    gated: bool
    two_transposed: bool  # Whether a tile takes its columns from two transposed weights.
    activated: bool
    adds: bool
    may_sum_apart: bool = True  # Whether a later launch can add up split-K partials.
    may_split: bool = True
    expands: bool = False  # Whether its weights are narrow.
    step_unit: int = 1  # A split starts at a multiple of so many steps.
    scales_last: bool = False  # Whether it applies an RMS norm on the way.
    scaled: bool = False
    has_terms: bool = False  # Whether its operands are split floats.
    output_columns: int = 0  # Of a tile, if they are prescribed.
    head_width: int = 0  # Of a rotation, whose tiles hold whole heads.
    row_unit: int = 0  # If `rows` is only a mean, what each batch's rows are a multiple of.


@dataclass(frozen=True)
class Tiling:
    rows: int  # The tile's M.
    columns: int  # The tile's N.
    alternating: bool = False  # Ping-pong: each warpgroup takes whole tiles.
    cluster: int = 1
    splits: int = 1  # Split-K.
    # The rasterisation group, in clusters. With 16 tiles, those in flight cover about a square.
    band: int = 8

    def output_columns(self, gated: bool) -> int:
        return self.columns // (2 if gated else 1)

    @property
    def tile(self) -> Tile:
        return self.rows, self.columns, self.alternating

    @property
    def kernel(self) -> Hashable:
        """What identifies the compiled kernel: tilings that agree in this share one."""
        return self.rows, self.columns, self.alternating, self.cluster, self.splits > 1


_PORTABLE_TILE = Tiling(64, 64)
_SPLITS = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 128)
_BARRIER_BYTES, _RUN_BYTES_IN_FLIGHT = 416, 2**16
_LONG_SPLIT = 24  # A split of so many K steps repays storing its partials.
_SPACE = {
    "rows": (64, 128, 256),
    "columns": (64, 128, 192, 256),
    "alternating": (False, True),
    "cluster": (1, 2),
    "splits": _SPLITS,
    "band": powers_of_two(2, 32),
}
# A span's kernel can be slower than this where only its shortest lengths need a split sum.
_MOST_SPAN_LOSS = 1.6


def _rates(shape: Shape, device: Device) -> Mapping[Tile, float]:
    model = device.architecture.gemm
    if shape.has_terms:
        return model.split_tiles
    return model.fp8_tiles if shape.scaled else model.narrow_tiles if shape.expands else model.tiles


def tile_count(shape: Shape, tiling: Tiling) -> int:
    width, height = tiling.output_columns(shape.gated), tiling.rows * tiling.cluster
    row_tiles = shape.batches * ceil_div(shape.rows, height)
    if shape.row_unit and shape.rows > height // 2:  # On average, half of a last tile is spare.
        spare = max(height - shape.row_unit, 0) // 2
        row_tiles = ceil_div(shape.batches * (shape.rows + spare), height)
    return row_tiles * tiling.cluster * sum(ceil_div(n, width) for n in shape.columns)


def _with_splits(tiling: Tiling, steps: int, wanted: int) -> Tiling:
    """Split K up to `wanted` ways, so that no split is left without a K step."""
    return replace(tiling, splits=ceil_div(steps, ceil_div(steps, wanted)) if wanted > 1 else 1)


def _rules(shape: Shape, device: Device, tiling: Tiling) -> Rules:
    yield tiling.tile in _rates(shape, device), "the kernel has no such tile"
    yield from weight_rules(shape, tiling)
    yield (
        shape.output_columns in (0, tiling.output_columns(shape.gated)),
        "a tile's columns must be a block of the quantised result",
    )
    shares = shape.rows > tiling.rows and tiling.columns >= 128 and device.multiprocessors > 1
    yield tiling.cluster == 1 or device.architecture.wgmma, "only TMA shares its loads"
    yield (
        tiling.cluster == 1 or shares,
        "a cluster needs two tiles of rows and 128 columns",
    )
    yield (
        not (shape.scales_last and tiling.alternating and tiling.rows * tiling.columns > 128 * 128),
        "the accumulators leave no registers for the rows",
    )
    yield tiling.cluster == 1 or not shape.expands, "each block expands its own weights"
    yield from split_rules(shape, tiling)


def weight_rules(shape: Shape, tiling: Tiling) -> Rules:
    yield (
        not (shape.two_transposed and tiling.columns % 128),
        "a transposed box is 64 wide, and may not hold parts of both weights",
    )


def split_rules(shape: Shape, tiling: Tiling) -> Rules:
    yield tiling.splits == 1 or shape.may_split, "this sum cannot be split"
    yield (
        tiling.splits == 1 or ceil_div(shape.steps, tiling.splits) % shape.step_unit == 0,
        "a split would start among steps that belong together",
    )
    yield (
        tiling.splits == 1
        or (tiling.splits - 1) * ceil_div(shape.steps, tiling.splits) < shape.steps,
        "a split would have none of the sum",
    )


def holds_heads(shape: Shape, tiling: Tiling) -> bool:
    return not shape.head_width or tiling.columns % shape.head_width == 0


def _is_sensible(shape: Shape, device: Device, tiling: Tiling) -> bool:
    waves = tile_count(shape, tiling) / device.multiprocessors
    workspace = 8 * shape.batches * shape.rows * sum(shape.columns) * tiling.splits
    splits_pay = waves * tiling.splits <= 4 and workspace <= MOST_WORKSPACE_BYTES
    usual_band = 16 if tiling.cluster == tiling.splits == 1 else 8
    return (
        holds_heads(shape, tiling)
        and (tiling.splits == 1 or (splits_pay and waves < 2))
        and (tiling.band == usual_band or waves > 2)
    )


def candidates(shape: Shape, device: Device) -> Iterator[Tiling]:
    for tile in starmap(Tiling, _rates(shape, device)):
        paired = replace(tile, cluster=2)
        split = [*_split(shape, tile, device), *_split(shape, paired, device)]
        for tiling in (replace(tile, band=16), paired, *split):
            if all(holds for holds, _ in _rules(shape, device, tiling)):
                yield tiling


def _split(shape: Shape, tile: Tiling, device: Device) -> list[Tiling]:
    """The ways to split K that fill one wave of blocks, or a few if K is long."""

    def at_whole_units(most: int) -> int:
        fewer = range(most, 1, -1)
        return next((n for n in fewer if ceil_div(shape.steps, n) % shape.step_unit == 0), 1)

    count, room = tile_count(shape, tile), device.multiprocessors
    ways = {min(room // count, shape.steps // 4)}
    ways |= {n for waves in (2, 3) if (n := waves * room // count) <= shape.steps // _LONG_SPLIT}
    return [_with_splits(tile, shape.steps, n) for n in sorted(map(at_whole_units, ways)) if n > 1]


def _summing_cycles(shape: Shape, tiling: Tiling, device: Device) -> tuple[float, float]:
    """The cycles to add up split-K partials within the GEMM's launch, and in a second launch."""
    model = device.architecture.gemm
    partial_bytes = 4 * min(tiling.rows, shape.rows) * tiling.columns
    each = max(partial_bytes / model.l2_bytes_per_cycle, model.l2_latency_cycles)
    within = 2 * model.l2_latency_cycles + (1 + tiling.splits) * each
    columns = sum(shape.columns) * (2 if shape.gated else 1)
    moved = 8 * shape.batches * tiling.splits * shape.rows * columns
    apart = model.launch_cycles + each + 0.75 * moved / model.memory_bytes_per_cycle
    return (
        within if device.architecture.wgmma else math.inf,
        apart if shape.may_sum_apart else math.inf,
    )


def gathers(shape: Shape, tiling: Tiling, device: Device) -> bool:
    """Whether the GEMM's own launch adds up its split-K partials."""
    within, apart = _summing_cycles(shape, tiling, device)
    return within <= apart


def cycles(shape: Shape, tiling: Tiling, device: Device) -> float:
    model, rate = device.architecture.gemm, _rates(shape, device)[tiling.tile]
    works = tile_count(shape, tiling) * tiling.splits
    waves = ceil_div(works, device.multiprocessors)
    area = tiling.rows * tiling.columns
    loaded = 2 * TILE_K * (min(tiling.rows, shape.rows) + tiling.columns / tiling.cluster)
    step = max(
        area * TILE_K / model.multiplications_per_cycle / rate, loaded / model.l2_bytes_per_cycle
    )
    main_loop = step * ceil_div(shape.steps, tiling.splits)
    epilogue = 300 + area * (0.04 + 0.08 * shape.activated + 0.02 * shape.adds)
    if tiling.alternating:  # One warpgroup takes twice as long, but beside the next main loop.
        total = waves * max(main_loop, epilogue) + 2 * epilogue
    else:
        total = waves * (main_loop + epilogue)
    columns = sum(shape.columns) * (2 if shape.gated else 1)
    operands = (
        2 * shape.batches * (shape.rows + columns / (1 + shape.expands)) * shape.steps * TILE_K
    )
    total = max(total, operands / model.memory_bytes_per_cycle + total / 10)
    if tiling.splits > 1:
        total += min(_summing_cycles(shape, tiling, device))
    if not holds_heads(shape, tiling):  # RoPE then takes a pass of its own.
        total += model.launch_cycles + 4 * shape.rows * columns / model.memory_bytes_per_cycle
    # Sharing loads saves power, and under a long load that is what limits a 16-bit GEMM's clock.
    shared = total if shape.scaled else 0.98 * total
    return shared + model.cluster_cycles if tiling.cluster > 1 else total


def choose(shape: Shape, device: Device) -> Tiling:
    return min(candidates(shape, device), key=lambda tiling: cycles(shape, tiling, device))


def choose_for_span(shape: Shape, device: Device) -> Tiling:
    costs = _costs_over(span_of(shape.rows), replace(shape, rows=0), device)
    here = {tiling: cycles(shape, tiling, device) for tiling in candidates(shape, device)}
    shared = min(here, key=lambda tiling: costs.get(tiling.kernel, math.inf))
    best = min(here, key=here.__getitem__)
    return shared if here[shared] <= _MOST_SPAN_LOSS * here[best] else best


@lru_cache(256)
def _costs_over(span: Span, shape: Shape, device: Device) -> dict[Hashable, float]:
    """Each kernel's cycles, multiplied over the span: infinite unless it suits all of it."""
    samples = [replace(shape, rows=rows) for rows in samples_of(span)]
    costs = [{x.kernel: cycles(at, x, device) for x in candidates(at, device)} for at in samples]
    return {kernel: math.prod(at.get(kernel, math.inf) for at in costs) for kernel in costs[0]}


def _portable_may_split(shape: Shape) -> bool:
    return shape.may_split and shape.may_sum_apart


def choose_portable(shape: Shape, device: Device) -> Tiling:
    tile = _PORTABLE_TILE
    spare = min(2 * device.multiprocessors // tile_count(shape, tile), shape.steps // 16)
    return _with_splits(tile, shape.steps, spare) if _portable_may_split(shape) else tile


def sizes_of(shape: Shape) -> dict[str, int]:
    counts = shape.batches, shape.rows, sum(shape.columns), shape.steps
    return dict(zip(("batches", "rows", "columns", "steps"), counts, strict=True))


def portable_choice(shape: Shape, kind: Mapping[str, Any], device: Device) -> Choice[Tiling]:
    return Choice(
        *("gemm", {"portable": True, **kind}, sizes_of(shape), device),
        default=choose_portable(shape, device),
        space={"splits": _SPLITS},
        rules=partial(split_rules, replace(shape, may_split=_portable_may_split(shape))),
        is_sensible=lambda x: tile_count(shape, x) * (x.splits - 1) < 8 * device.multiprocessors,
    )


def modelled_choice(shape: Shape, kind: Mapping[str, Any], device: Device) -> Choice[Tiling]:
    @cache
    def resized(columns: int, **sizes: int) -> tuple[Shape, float]:
        other = replace(shape, columns=(columns,), **sizes)  # type: ignore[arg-type]
        return other, cycles(other, choose(other, device), device)

    def traits(sizes: Mapping[str, int], tiling: Tiling) -> Iterable[float]:
        other, fewest = resized(**sizes)
        waves = tile_count(other, tiling) * tiling.splits / device.multiprocessors
        slowness = cycles(other, tiling, device) / fewest
        return fewest, slowness, waves, other.steps / tiling.splits, other.rows / tiling.rows

    default = (choose_for_span if device.tokens_vary else choose)(shape, device)
    return Choice(
        *("gemm", kind, sizes_of(shape), device, default, _SPACE),
        rules=partial(_rules, shape, device),
        is_sensible=partial(_is_sensible, shape, device),
        hints=lambda: sorted(candidates(shape, device), key=lambda x: cycles(shape, x, device))[:6],
        traits=traits,
    )


@dataclass(frozen=True)
class Layout:
    """A launch of hopper/gemm.cu: its tiles, its blocks, and what its shared memory holds."""

    tiling: Tiling
    loaded_rows: int  # Of a tile.
    most_clusters: int
    shared_bytes: int
    is_skinny: bool
    stages: int
    output_buffers: int  # For each warp.
    held_runs: int  # Of narrow weights.


def share_memory(
    shape: Shape, tiling: Tiling, rows: int, room: int, warps: int, extra_bytes: int = 0
) -> tuple[int, int, int]:
    """The stages, output buffers and held runs that fit. A stage has `extra_bytes` for scales."""
    stage = 2 * TILE_K * (rows + tiling.columns + shape.scales_last) + extra_bytes
    buffer = warps * 16 * 2 * output_box(shape, tiling)
    runs = shape.expands * min(_RUN_BYTES_IN_FLIGHT // (128 * tiling.columns), 8)
    room -= _BARRIER_BYTES + runs * (128 * tiling.columns + 32)
    # With a short sum, the results are most of the traffic.
    stages = min((room - buffer) // stage, 10 if shape.steps > 4 else max(shape.steps + 1, 3))
    return stages, min((room - stages * stage) // buffer, 6), runs


def output_box(shape: Shape, tiling: Tiling) -> int:
    return math.gcd(64, tiling.output_columns(shape.gated))
