"""How a GEMV is cut into blocks: a pure function of its shape and the device."""

import math
from dataclasses import dataclass
from functools import partial
from typing import Any

from fusedk.lowering.configs.choice import Choice, Rules
from fusedk.lowering.kernels.layouts import VECTOR_BYTES
from fusedk.lowering.ops import mxfp4
from fusedk.lowering.runtime.platform import Device
from fusedk.lowering.shapes import ceil_div

_SPACE = {
    "warps": (2, 3, 4, 6, 8, 12, 16),
    "tiles": (1, 2, 4),
    "stages": (1, 2, 3, 4, 6, 8),
    "resident_blocks": (1, 2, 3, 4, 6),
}
# A multiprocessor holds so many warps, and has so many registers for each of the 32 lanes.
_RESIDENT_WARPS, _WARP_REGISTERS = 48, 2048
_OTHER_REGISTERS = 32  # Besides a batch of weights.


@dataclass(frozen=True)
class GemvProblem:
    tokens: int
    depth: int
    pairs: int  # Half the number of weight rows that are read.
    vector: int
    tensor_cores: bool
    normed: bool
    # A block's pairs must divide this, as a power of two no more than 8 times. 0 if they need not.
    head_pairs: int = 0
    chosen: bool = False
    terms: int = 1
    nibbles: bool = False  # Whether the weights are 4-bit integers.


@dataclass(frozen=True)
class Tiling:
    warps: int
    tiles: int
    stages: int
    resident_blocks: int = 1


def choose_tiling(problem: GemvProblem, device: Device) -> Tiling:
    """Choose a tiling, by a fit to timings of consecutive layers that overlap their launches."""
    stages = ceil_div(problem.depth, 4 * problem.vector)
    best = _preferred_tiling(problem, stages, device)
    tiles = max(best.tiles, _fewest_tiles(problem, device))
    tiles = min(tiles, max(problem.head_pairs // 8, 1)) if problem.head_pairs else tiles
    warps = max(best.warps, ceil_div(problem.tokens * 8 * tiles, 32))
    batches = ceil_div(stages, warps * best.stages)
    return Tiling(warps, tiles, ceil_div(stages, warps * batches), best.resident_blocks)


def _preferred_tiling(problem: GemvProblem, stages: int, device: Device) -> Tiling:
    """The best tiling for a long K. Its stages are the most that a warp should hold."""
    waves = problem.pairs / 8 / device.multiprocessors  # Of blocks with one tile.
    if not problem.tensor_cores:
        return Tiling(8, 1, 4)
    if problem.tokens > 16:  # The inputs of a stage take more registers than its weights.
        return Tiling(8, 1, 32 // problem.vector, 1 if waves <= 1 else 2)
    if _should_persist(problem) and stages <= 32 and waves > 3:
        warps = max(ceil_div(stages, 4), 4)
        return Tiling(warps, 1, 4, (16 if problem.tokens <= 4 else 8) // warps)
    if problem.nibbles:  # Preparing a batch's input takes as long as expanding a stage.
        is_long = stages > 32 and waves <= 2
        if problem.tokens > 4:
            return Tiling(8, 2, 2, 1) if is_long else Tiling(8, 2, 1, 2)
        if is_long:  # With the warps that leave the last batch fullest.
            warps = min((8, 7, 6), key=lambda warps: -stages % (4 * warps))
            return Tiling(16, 1, 4) if waves <= 1 else Tiling(warps, 1, 4, 2)
        return Tiling(4, 1, 8, 3 if waves <= 3 and problem.tokens == 1 else 2)
    if problem.vector == mxfp4.BLOCK:
        if problem.terms > 1:  # Splitting a token into terms is slow, so two tiles share it.
            return Tiling(4, 2, 2, 4)
        # Small blocks pay where they all fit at once.
        warps, resident_blocks = (3, 6) if waves <= 6 else (6, 4)
        return Tiling(min(ceil_div(stages, 4), warps), 1, 4, resident_blocks)
    if problem.chosen:
        return Tiling(8, 1, 4, 2)
    is_plain = problem.tokens == 1 and problem.vector == 8 and not problem.normed
    if is_plain and not device.architecture.dependent_launch:  # No next launch needs room.
        return Tiling(16, 1, 4 if stages <= 64 else 2, 2)  # Refilling four stages would spill.
    if waves <= 1:
        return Tiling(16, 1, 8 if problem.tokens <= 4 else 4)
    if problem.tokens > 8:
        return Tiling(16, 2, 2) if waves < 4 else Tiling(4, 1, 4, 4)
    if stages <= 32:
        return Tiling(16, 2, 2, 2 if waves > 2 and problem.tokens <= 4 else 1)
    if waves <= 2 and not problem.normed and problem.vector == VECTOR_BYTES:
        return Tiling(8, 1, 4, 2)
    if waves <= 2 and not problem.normed:
        return Tiling(16, 2, 4 if problem.tokens <= 4 else 2)
    # Eight warps would leave most of their last batch empty, as with a K of 1,152 or 2,304.
    if waves > 4 and problem.vector == 8 and stages % 16 and stages % (9 * 4) == 0:
        return Tiling(9, 1, 4, 2)
    # Two blocks share a multiprocessor. Smaller ones pay where they leave a fuller last wave.
    smaller = waves > 4 and 2 * math.ceil(waves / 2) < 4 * math.ceil(waves / 4)
    return Tiling(8, 1, 4, 2) if smaller else Tiling(8, 2, 2, 2)


def _should_persist(problem: GemvProblem) -> bool:
    """Whether blocks persist: with narrow weights, starting one costs as much as its rows."""
    is_narrow = problem.nibbles or (problem.vector == VECTOR_BYTES and problem.tokens <= 4)
    return is_narrow and problem.tensor_cores and not (problem.chosen or problem.head_pairs)


def persistent_blocks(
    problem: GemvProblem, tiling: Tiling, works: int, groups: int, device: Device
) -> int:
    """How many blocks share so many `works`, for each of the `groups` of tokens."""
    is_one_batch = problem.depth <= 4 * problem.vector * tiling.warps * tiling.stages
    resident = max(tiling.resident_blocks * device.multiprocessors // groups, 1)
    rounds = ceil_div(works, resident) if _should_persist(problem) and is_one_batch else 1
    return ceil_div(works, max(rounds, 1))


def _fewest_tiles(problem: GemvProblem, device: Device) -> int:
    return problem.head_pairs // (8 * (8 if device.architecture.clusters else 1))


def folded(problem: GemvProblem, tiling: Tiling) -> tuple[int, int]:
    """How many stages share a tensor core's columns, and how many tokens a block then has."""
    fold = math.gcd(max(8 // (problem.tokens * problem.terms), 1), tiling.stages)
    padded = 8 // (fold * problem.terms) if problem.tensor_cores else 0
    return fold, max(problem.tokens, padded)


def _rules(problem: GemvProblem, device: Device, tiling: Tiling) -> Rules:
    most_tiles = max(problem.head_pairs // 8, 1) if problem.head_pairs else tiling.tiles
    yield (
        _fewest_tiles(problem, device) <= tiling.tiles <= most_tiles,
        "a head must be the work of one cluster",
    )
    yield problem.tokens * tiling.tiles <= 4 * tiling.warps, "a pair of results needs a thread"
    finished = folded(problem, tiling)[1] * 8 * tiling.tiles  # Each with a sum from each warp.
    fits = 8 * finished * tiling.warps <= device.architecture.shared_bytes * 2 // 3
    yield fits, "a block has too many results to finish"


def _is_sensible(problem: GemvProblem, tiling: Tiling) -> bool:
    warps = tiling.warps * tiling.resident_blocks
    registers = 8 * tiling.tiles * tiling.stages + _OTHER_REGISTERS
    has_work = (tiling.warps - 1) * tiling.stages < ceil_div(problem.depth, 4 * problem.vector)
    return has_work and warps <= _RESIDENT_WARPS and warps * registers <= _WARP_REGISTERS


def choice_of(problem: GemvProblem, kind: dict[str, Any], device: Device) -> Choice[Tiling]:
    sizes = {"tokens": problem.tokens, "depth": problem.depth, "pairs": problem.pairs}
    kind = kind | {name: x for name, x in vars(problem).items() if name not in sizes}
    return Choice(
        *("few rows", kind, sizes, device, choose_tiling(problem, device), _SPACE),
        rules=partial(_rules, problem, device),
        is_sensible=partial(_is_sensible, problem),
    )
