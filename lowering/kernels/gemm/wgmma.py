"""The launch of hopper/gemm.cu, once its tiles are chosen."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from fusedk.lowering.codegen.source import Constant, Enumerator
from fusedk.lowering.expression.ir import IDENTITY
from fusedk.lowering.kernels.epilogue import Epilogue
from fusedk.lowering.kernels.epilogue_params import (
    gradient_constants,
    is_packed,
    pair_constants,
)
from fusedk.lowering.kernels.gemm import adapters, narrow, tiles
from fusedk.lowering.kernels.gemm.dequantise import scale_params
from fusedk.lowering.kernels.gemm.head_rotation import RopeEpilogue
from fusedk.lowering.kernels.gemm.problem import Gemm, is_long
from fusedk.lowering.kernels.gemm.prologue import plan_prologue
from fusedk.lowering.kernels.gemm.tile_params import (
    AXES,
    as_stored,
    describe,
    is_transposed,
    orientations,
    scales_in_step,
    shape_of,
    split_floats,
)
from fusedk.lowering.kernels.gemm.tiles import Layout, Tiling
from fusedk.lowering.kernels.layouts import fits_tma, is_vectorised, reinterpreted, strided
from fusedk.lowering.kernels.pointwise.quantise import NO_SCALING
from fusedk.lowering.kernels.records import Launch, TensorMap, supported
from fusedk.lowering.runtime.platform import Device
from fusedk.lowering.shapes import ceil_div

_MOST_SHARERS = 8
_NO_PARTIALS: dict[str, Tensor | None] = {"quads": None, "counters": None}


def _can_stage(gemm: Gemm) -> bool:
    """Whether results can leave through shared memory, which holds them in the operands' dtype."""
    epilogue, y = gemm.epilogue, gemm.ys[0]
    return (
        all(x.stride(-1) == 1 for x in gemm.ys)
        and y.dtype == gemm.a.dtype
        and (epilogue.is_empty or epilogue.rounding == y.dtype)
        and (epilogue.kept is None or is_vectorised(epilogue.kept.tensor, 8))
    )


def _is_ragged(gemm: Gemm) -> bool:
    """Whether staged results must be stored a number at a time."""
    whole_boxes = gemm.groups is None or gemm.groups.cuts_sum
    return not (all(map(fits_tma, gemm.ys)) and (whole_boxes or is_vectorised(gemm.ys[0], 8)))


def _partials(gemm: Gemm, tiling: Tiling, works: int) -> dict[str, Tensor | None]:
    """The `Partials` of hopper/gemm/partials.h. A GEMM that stores its splits apart has none."""
    if gemm.ys[0].shape[2] == tiling.splits:
        return _NO_PARTIALS
    count, empty = works * tiling.cluster, gemm.a.new_empty
    return {
        "quads": empty(
            count, tiling.rows, tiling.columns + 8 * gemm.scales_last, dtype=torch.float32
        ),
        "counters": empty(count // tiling.splits, 8, dtype=torch.int32),
    }


def _row_sums(
    gemm: Gemm, tiling: Tiling
) -> tuple[dict[str, Constant], dict[str, Any], list[Tensor]]:
    """The constants, the `RowSums` and the counters of hopper/gemm/row_sums.h."""
    sums, partials, counters = gemm.row_sums, None, None
    sharers = min(ceil_div(gemm.ys[0].shape[4], tiling.columns), _MOST_SHARERS)
    if sums is not None:
        plain = is_transposed(gemm.a) and gemm.a.shape[:3].numel() == 1 and not gemm.scaling
        supported(plain, "only the rows of one transposed matrix are summed")
        boxes = ceil_div(len(sums), 64)
        if (parts := tiling.splits * sharers) > 1:
            partials = sums.new_empty(boxes, parts, 64, dtype=torch.float32)
            counters = sums.new_empty(boxes, dtype=torch.int32)
    dtype = torch.float32 if sums is None else sums.dtype
    params = {"sums": sums, "partials": partials, "counters": counters, "sharers": sharers}
    zeroed = [] if counters is None else [counters]
    return {"ROW_SUMS": sums is not None, "RowSum": dtype}, params, zeroed


def _staged_constants(epilogue: Epilogue, dtype: torch.dtype) -> dict[str, Constant]:
    """The constants of hopper/gemm/staged_inputs.h."""
    long = is_long(epilogue.expression)
    tile_sized = (
        index
        for index, x in enumerate(epilogue.inputs)
        if x.dtype == dtype and is_packed(x, 8) and x.shape[2] == 1 and x.stride(3)
    )
    return pair_constants(epilogue, dtype, 8) | {
        "HAS_EPILOGUE": not epilogue.is_empty,
        "HELD_INPUT": next(tile_sized, -1),
        "LONG_EPILOGUE": long,
    }


def persistent_layout(gemm: Gemm, tiling: Tiling, device: Device) -> Layout:
    room, scales = device.architecture.most_shared_bytes, 4 * scales_in_step(gemm, tiling)
    memory = tiles.share_memory(shape_of(gemm, tiles.TILE_K), tiling, tiling.rows, room, 8, scales)
    return Layout(
        tiling, tiling.rows, device.multiprocessors // tiling.cluster, room, False, *memory
    )


def plan_wgmma(gemm: Gemm, layout: Layout, device: Device) -> Launch:
    tiling = layout.tiling
    a, to = gemm.a, gemm.quantising
    if staged := _can_stage(gemm):  # Staging does the epilogue's first rounding.
        gemm = replace(gemm, epilogue=replace(gemm.epilogue, rounding=torch.float32))
    constants, problem = describe(
        gemm, tiling, tiles.TILE_K, device.compiled_dims, 8 if staged else 2
    )
    box = tiles.output_box(shape_of(gemm, tiles.TILE_K), tiling)
    training = gemm.gate_pair
    kept, gradients = (training.kept, training.gradients) if training else ((), ())
    ragged = staged and not to and _is_ragged(gemm)
    supported(not gemm.slots.is_used or (staged and not ragged), "the results are not aligned")
    partials = _NO_PARTIALS if layout.is_skinny else _partials(gemm, tiling, problem["works"])
    counters = [x for x in [partials["counters"]] if x is not None]
    rotation = gemm.rotation or RopeEpilogue.none(a, len(gemm.ys))
    constants |= (
        rotation.constants | gemm.slots.constants | _staged_constants(gemm.epilogue, a.dtype)
    )
    if gemm.has_few_rows:  # Trading entries between lanes saves loads, but lengthens the epilogue.
        constants["TABLE_VECTOR"] = 2
    constants |= gradient_constants(gemm.activation if gradients else IDENTITY)
    constants |= orientations(gemm) | {
        "PING_PONG": tiling.alternating,
        "SKINNY": layout.is_skinny,
        "A_ROWS": layout.loaded_rows,
        "STAGES": layout.stages,
        "HELD_RUNS": layout.held_runs,
        "STAGED_OUTPUT": staged,
        "RAGGED": ragged,
        "GATHERS": bool(counters),
        "OUTPUT_BOX": box,
        "OUTPUT_BUFFERS": layout.output_buffers,
        "QUANTISES": to is not None,
        "GATE_PASS": Enumerator(
            "GatePass", "backward" if gradients else "forward" if kept else "none"
        ),
        **(to.constants if to else {"FP4": False, "POWER_OF_TWO": False}),
    }
    ys = (
        [reinterpreted(to.values, a.dtype)]
        if to
        else gemm.ys
        if staged and not ragged
        else [as_stored(a)] * len(gemm.ys)
    )

    def operand(x: Tensor, rows: int) -> TensorMap:
        if gemm.floats and not gemm.is_split:
            return TensorMap(reinterpreted(x, torch.float32), rows, tiles.TILE_K // 2)
        return TensorMap(as_stored(x), tiles.TILE_K if is_transposed(x) else rows)

    clusters = min(problem["works"], layout.most_clusters)
    prologue = plan_prologue(gemm.prologue, a)
    of_sums, row_sums, sum_counters = _row_sums(gemm, tiling)
    constants |= of_sums | {"EARLY_WEIGHTS": gemm.has_few_rows}
    of_narrow, narrow_weights = narrow.described(gemm.narrow)
    scaled_last = gemm.scaling or gemm.scales_last
    supported(not (gemm.adapters and scaled_last), "its scales would also meet the adapters")
    of_adapters, terms = adapters.described(gemm.adapters or [()] * len(gemm.bs))
    weights = [x for weight in gemm.narrow for x in weight.tensors] or gemm.bs
    params = {
        "a": operand(a, layout.loaded_rows),
        "b": narrow.tensor_maps(gemm.narrow, tiling.columns)
        or [operand(b, tiling.columns // 2) for b in gemm.bs],
        "y": [TensorMap(y, 16, box) for y in (ys if gradients else (*ys, *kept))],
        "problem": problem,
        "rotation": rotation.params,
        "quantiser": {
            "scales": scale_params(to.scales if to else None),
            "scaling": to.scaling if to else NO_SCALING,
        },
        "products": {
            name: [strided(x, AXES) for x in (pair if gradients else (None, None))]
            for name, pair in (("kept", kept), ("gradients", gradients))
        },
        "partials": partials,
        "row_sums": row_sums,
        "prologue": prologue.params,
        "slots": gemm.slots.params,
        "narrow": narrow_weights,
        "adapters": terms,
        "floats": split_floats(gemm),
        "clusters": clusters,
    }
    return Launch(
        "hopper/gemm",
        constants | of_narrow | of_adapters | prologue.constants,
        params,
        blocks=clusters * tiling.cluster,
        threads=256 if layout.is_skinny else 384,
        cluster=tiling.splits if layout.is_skinny else tiling.cluster,
        shared_bytes=layout.shared_bytes,
        early=[*weights, *prologue.early] if gemm.has_few_rows else (),
        has_strayed=gemm.slots.has_strayed,
        waits_first=bool(constants["ROW_GROUPS"]),
        zeroed=[*counters, *sum_counters, *prologue.zeroed],
    )
