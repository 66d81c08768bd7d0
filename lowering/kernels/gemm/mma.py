"""The launch of ampere/gemm.cu, once its tiles are chosen."""

from dataclasses import replace

from fusedk.lowering.kernels.gemm import narrow, tiles
from fusedk.lowering.kernels.gemm.head_rotation import RopeEpilogue
from fusedk.lowering.kernels.gemm.problem import Gemm
from fusedk.lowering.kernels.gemm.tile_params import (
    AXES,
    TERMS,
    as_stored,
    describe,
    is_transposed,
    orientations,
    scales_in_step,
    shape_of,
    split_floats,
)
from fusedk.lowering.kernels.gemm.tiles import Tiling
from fusedk.lowering.kernels.layouts import is_vectorised, strided
from fusedk.lowering.kernels.records import Launch, supported
from fusedk.lowering.runtime.platform import Device

SLICE = 16  # The elements that one mma sums.
_WARP_COLUMNS, _LEAST_WARPS = 64, 4
_LEAST_STAGES, _MOST_STAGES = 3, 5
_WARPS_OF_ALL_REGISTERS = 8  # So many take all of a multiprocessor's registers.


def cost(gemm: Gemm, device: Device) -> float:
    supported(not gemm.needs_wgmma, "only the wgmma GEMM has this epilogue")
    supported(not gemm.scaling or device.architecture.fp8_mma, "its tensor cores lack fp8")
    operands = [as_stored(x) for x in (gemm.a, *gemm.bs)]
    aligned = all(x.itemsize == 2 and x.numel() and is_vectorised(x, 8) for x in operands)
    alike = len(set(map(is_transposed, gemm.bs))) == 1
    supported(aligned and alike, "the operands are not 16-bit and aligned")
    return device.architecture.costs.mma_gemm


def shape_for(gemm: Gemm) -> tiles.Shape:
    """The GEMM's shape for mma.sync, where only a later launch can add up split-K partials."""
    shape = shape_of(gemm, tiles.TILE_K)
    may_split = shape.may_split and not (gemm.interleaved or gemm.rotation)
    return replace(shape, may_sum_apart=may_split, may_split=may_split, step_unit=1)


def _warp_tile(gemm: Gemm, tiling: Tiling) -> tuple[int, int]:
    """A warp's strips of 16 rows, and its columns, which hold whole heads."""
    head = gemm.rotation.head_width if gemm.rotation else 1
    columns = min(_WARP_COLUMNS * (1 + (head > _WARP_COLUMNS)), tiling.columns)
    supported(columns % head == 0, "a warp's columns do not hold whole heads")
    accumulators = 64 if gemm.scaling or gemm.is_split or gemm.narrow else 128
    warps_down = max(_LEAST_WARPS * columns // tiling.columns, 1)
    return min(2 * accumulators // columns, tiling.rows // (16 * warps_down)), columns


def _ring(gemm: Gemm, tiling: Tiling, abreast: int, room: int) -> tuple[int, int, int]:
    """The K of a step, the stages, and their bytes. Deeper steps read whole lines."""
    scales = 4 * abreast * scales_in_step(gemm, tiling)
    for tile_k in [TERMS * SLICE] if gemm.is_split else [64, 32]:
        stage = 2 * tile_k * (tiling.rows + tiling.columns) + scales
        if (stages := min(room // stage, _MOST_STAGES)) >= _LEAST_STAGES:
            break
    return tile_k, stages, stages * stage


def plan_mma(gemm: Gemm, tiling: Tiling, device: Device) -> Launch:
    strips, columns = _warp_tile(gemm, tiling)
    abreast = tiling.columns // columns
    warps = abreast * tiling.rows // (16 * strips)
    resident = max(_WARPS_OF_ALL_REGISTERS // warps, 1)
    room = device.architecture.shared_bytes_of_each(resident)
    tile_k, stages, shared_bytes = _ring(gemm, tiling, abreast, room)
    supported(stages > 1, "the tiles do not fit in shared memory")
    constants, problem = describe(gemm, tiling, tile_k, device.compiled_dims, abreast=abreast)
    rotation = gemm.rotation or RopeEpilogue.none(gemm.a, len(gemm.ys))
    of_narrow, narrow_weights = narrow.described(gemm.narrow, "ampere")
    if gemm.narrow:
        narrow_weights["weight_strides"] = [
            x.matrix.stride(0) if gemm.groups else 0 for x in gemm.narrow
        ]
    constants |= rotation.constants | orientations(gemm) | of_narrow
    constants |= {
        "STRIPS": strips,
        "STAGES": stages,
        "RESIDENT": resident,
        "SHARED_BYTES": shared_bytes,
        "STAGED_OUTPUT": all(y.itemsize == 2 and is_vectorised(y, 8) for y in gemm.ys),
    }
    params = {
        "a": strided(gemm.a, AXES),
        "b": [strided(None if gemm.narrow else b, AXES) for b in gemm.bs],
        "problem": problem,
        "rotation": rotation.params,
        "narrow": narrow_weights,
        "floats": split_floats(gemm),
    }
    return Launch(
        "ampere/gemm", constants, params, problem["works"], 32 * warps, shared_bytes=shared_bytes
    )
