"""Plans for tiled GEMMs: hopper/gemm.cu, or portable/gemm.cu."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from fusedk.lowering.codegen.source import Constant, Enumerator
from fusedk.lowering.expression.ir import IDENTITY
from fusedk.lowering.kernels.epilogue import Epilogue
from fusedk.lowering.kernels.epilogue_params import (
    activation_constants,
    gradient_constants,
    is_packed,
    matrix_epilogue,
    pair_constants,
)
from fusedk.lowering.kernels.gemm import tiles
from fusedk.lowering.kernels.gemm.dequantise import scale_params
from fusedk.lowering.kernels.gemm.formats import WHOLE, bias_dtype
from fusedk.lowering.kernels.gemm.groups import plan_schedule
from fusedk.lowering.kernels.gemm.head_rotation import RopeEpilogue
from fusedk.lowering.kernels.gemm.problem import Gemm, Scaling, folded, is_long
from fusedk.lowering.kernels.gemm.tiles import Tiling
from fusedk.lowering.kernels.layouts import (
    VECTOR_BYTES,
    ceil_div,
    fits_tma,
    is_vectorised,
    reinterpreted,
    strided,
)
from fusedk.lowering.kernels.records import Launch, TensorMap, supported
from fusedk.lowering.kernels.table import Kernel, enter, with_wgmma
from fusedk.lowering.runtime.platform import Device

MOST_PARTS = 3
_WGMMA_ONLY = "only the wgmma GEMM has this epilogue"
_AXES = ("outer_stride", "inner_stride", "fold_stride", "row_stride", "step")


def _portable_tile_k(gemm: Gemm) -> int:
    """The elements in a K step of 32 numbers."""
    return 16 if gemm.scaling else 32


def _is_transposed(x: Tensor) -> bool:
    """Whether the operand lies in memory across the summed axis."""
    return x.stride(-2) == 1 and x.stride(-1) != 1 and x.shape[-2] > 1


def _stored(x: Tensor) -> Tensor:
    return x.mT if _is_transposed(x) else x


def _shape(gemm: Gemm, tile_k: int) -> tiles.Shape:
    shape = tiles.Shape(
        gemm.batches,
        gemm.a.shape[3],
        tuple(y.shape[4] for y in gemm.ys),
        gemm.steps(tile_k),
        gemm.gated,
        _is_transposed(gemm.bs[0]) and len(gemm.bs) > len(gemm.ys),
        not gemm.activation.is_identity or is_long(gemm.epilogue.expression),
        bool(gemm.epilogue.inputs),
        # The sum of split-K partials reads a gate and its partner from two tensors.
        may_split=not (gemm.groups or gemm.interleaved or gemm.quantising or gemm.gate_pair),
        scaled=gemm.scaling is not None,
        output_columns=gemm.quantising.block[1] if gemm.quantising else 0,
        head_width=gemm.rotation.head_width if gemm.rotation else 0,
    )
    if (groups := gemm.groups) is None:
        return shape
    if groups.cuts_sum:
        return replace(shape, steps=ceil_div(groups.expected_rows, tile_k * (1 + shape.scaled)))
    batches = min(shape.batches, shape.rows) if groups.form == "offsets" else shape.batches
    return replace(shape, batches=batches, rows=groups.expected_rows, row_unit=groups.alignment)


def _kind(gemm: Gemm, shape: tiles.Shape) -> dict[str, Any]:
    scaling, training = gemm.scaling, gemm.gate_pair
    return {
        "operands": gemm.a.dtype,
        "results": gemm.ys[0].dtype,
        "scaled": scaling and f"{scaling.a_block} by {scaling.b_block}",
        "mxfp4": gemm.mxfp4 is not None,
        "a transposed": _is_transposed(gemm.a),
        "b transposed": _is_transposed(gemm.bs[0]),
        "ragged": not all(map(fits_tma, gemm.ys)),
        "parts": len(gemm.ys) > 1 and len(gemm.ys),
        "gated": shape.gated,
        "activated": shape.activated,
        "adds": shape.adds,
        "rotated heads": shape.head_width,
        "normalised heads": gemm.rotation and gemm.rotation.normalises,
        "groups by": gemm.groups and gemm.groups.form,
        "quantises": gemm.quantising is not None,
        "gate pass": training and ("backward" if training.gradients else "forward"),
    }


def _wgmma_cost(gemm: Gemm, device: Device) -> float:
    alike = len(set(map(_is_transposed, gemm.bs))) == 1
    operands = map(_stored, (gemm.a, *gemm.bs))
    supported(alike and all(map(fits_tma, operands)), "the operands are not 16-bit and aligned")
    return device.architecture.costs.wgmma_gemm


def _portable_cost(gemm: Gemm, device: Device) -> float:
    supported(not (gemm.quantising or gemm.gate_pair or gemm.rotation), _WGMMA_ONLY)
    return device.architecture.costs.portable_gemm


def _plan(gemm: Gemm, device: Device, hopper: bool) -> list[Launch]:
    gemm = folded(gemm)
    largest = max(n for x in (gemm.a, *gemm.bs) for n in x.shape)
    supported(largest < 2**30, "the matrices are too large")
    shape = _shape(gemm, tiles.TILE_K if hopper else _portable_tile_k(gemm))
    choose = tiles.hopper_choice if hopper else tiles.portable_choice
    choice = choose(shape, _kind(gemm, shape), device)
    tiling = choice.config
    if gemm.rotation:
        supported(tiles.holds_heads(shape, tiling), "the best tiles do not hold whole heads")

    def multiply(gemm: Gemm) -> Launch:
        launch = (_plan_hopper if hopper else _plan_portable)(gemm, tiling, device)
        launch.choice = choice
        return launch

    if gemm.groups:
        tile_rows = tiling.rows * tiling.cluster
        extent = gemm.a.shape[4] * (1 + shape.scaled) if gemm.groups.cuts_sum else gemm.a.shape[3]
        first, groups = plan_schedule(gemm.groups, len(gemm.a), extent, tile_rows, tiling.band)
        return [first, multiply(replace(gemm, groups=groups))]
    if tiling.splits == 1:
        return [multiply(gemm)]
    splits = [_room_for_splits(gemm, b, tiling.splits) for b in gemm.bs]
    first = multiply(Gemm(gemm.a, gemm.bs, splits, scaling=gemm.scaling))
    return [first, _plan_sum(gemm, splits)]


def _room_for_splits(gemm: Gemm, b: Tensor, splits: int) -> Tensor:
    rows, columns = gemm.a.shape[3], b.shape[3]
    padded = (*b.shape[:2], splits, rows, columns + columns % 2)
    return b.new_empty(padded, dtype=torch.float32)[..., :columns]


def _problem(
    gemm: Gemm, tiling: Tiling, tile_k: int, compiled_dims: str = "", vector: int = 2
) -> tuple[dict[str, Constant], dict[str, Any]]:
    """The constants and the `Problem` of portable/gemm/problem.h."""
    a, ys = gemm.a, gemm.ys
    of_epilogue, tensors = matrix_epilogue(gemm.epilogue, ys[0].dtype, vector)
    stored = ys[0].dtype if gemm.epilogue.is_empty else None
    biases = gemm.biases or [None] * len(gemm.bs)
    output_columns = tiling.output_columns(gemm.gated)
    *first_tiles, column_tiles = accumulate(
        (ceil_div(y.shape[4], output_columns) for y in ys), initial=0
    )
    row_tiles = ceil_div(a.shape[3], tiling.rows * tiling.cluster)
    works = gemm.batches * tiling.splits * row_tiles * column_tiles
    schedule = gemm.groups.schedule if gemm.groups else None
    row_groups = gemm.groups is not None and not gemm.groups.cuts_sum
    if row_groups and schedule is not None:
        works = (len(schedule) - 1) * column_tiles
    supported(works < 2**30, "the matrices are too large")
    constants: dict[str, Constant] = (
        activation_constants(gemm.activation, stored)
        | of_epilogue
        | {
            "T": a.dtype,
            "Out": ys[0].dtype,
            "Bias": bias_dtype(biases),
            "GATED": gemm.gated,
            "BIASED": any(bias is not None for bias in biases),
            "INTERLEAVED": gemm.interleaved,
            "PARTS": len(ys),
            "BATCHED": gemm.batches > 1 and not row_groups,
            "ROW_GROUPS": row_groups,
            "K_GROUPS": gemm.groups is not None and not row_groups,
            "SPLIT": tiling.splits > 1,
            "PAIRED": _is_paired(gemm),
            "TILE_M": tiling.rows,
            "TILE_N": tiling.columns,
            "TILE_K": tile_k,
            "CLUSTER": tiling.cluster,
            "HEAD_WIDTH": gemm.rotation.head_width if gemm.rotation else 0,
        }
    )
    steps = gemm.steps(tile_k)
    sizes = {
        "m": {"ROWS": a.shape[3], "ROW_TILES": row_tiles},
        "n": {"COLUMNS": ys[0].shape[4] if len(ys) == 1 else 0, "COLUMN_TILES": column_tiles},
        "k": {"DEPTH": a.shape[4], "STEPS": steps},
    }
    for dim, named in sizes.items():
        constants |= {f"COMPILED_{name}": n * (dim in compiled_dims) for name, n in named.items()}
    return constants | _scaling_constants(gemm.scaling), {
        "works": works,
        "inner_batches": a.shape[1],
        "rows": a.shape[3],
        "depth": a.shape[4],
        "row_tiles": row_tiles,
        "column_tiles": column_tiles,
        "band": min(tiling.band, row_tiles),
        "steps": steps,
        "splits": tiling.splits,
        "steps_per_split": ceil_div(steps, tiling.splits),
        "parts": [
            {"y": strided(y, _AXES), "columns": y.shape[4], "first_tile": first}
            for y, first in zip(ys, first_tiles, strict=True)
        ],
        "schedule": schedule,
        "a_scales": scale_params(gemm.scaling.a if gemm.scaling else None),
        "b_scales": list(
            map(scale_params, gemm.scaling.bs if gemm.scaling else [None] * len(gemm.bs))
        ),
        "biases": [strided(bias, _AXES) for bias in biases],
        "epilogue": tensors,
    }


def _is_paired(gemm: Gemm) -> bool:
    return all(x is None or is_vectorised(x, 2) for x in (*gemm.ys, *gemm.biases))


def _can_stage(gemm: Gemm) -> bool:
    """Whether results can leave through shared memory, which holds them in the operands' dtype."""
    epilogue, y = gemm.epilogue, gemm.ys[0]
    whole_boxes = (gemm.groups is None or gemm.groups.cuts_sum) and epilogue.is_empty
    return (
        _is_paired(gemm)
        and all(map(fits_tma, gemm.ys))
        and y.dtype == gemm.a.dtype
        and (whole_boxes or is_vectorised(y, 8))
        and (epilogue.is_empty or epilogue.rounding == y.dtype)
        and (epilogue.kept is None or is_vectorised(epilogue.kept.tensor, 8))
    )


def _staged_constants(epilogue: Epilogue, dtype: torch.dtype) -> dict[str, Constant]:
    """The constants of hopper/gemm/staged_inputs.h."""
    long = is_long(epilogue.expression)
    tile_sized = (
        index
        for index, x in enumerate(epilogue.inputs)
        if x.dtype == dtype and is_packed(x, 8) and x.shape[2] == 1 and x.stride(3) and not long
    )
    return pair_constants(epilogue, dtype, 8) | {
        "HAS_EPILOGUE": not epilogue.is_empty,
        "HELD_INPUT": next(tile_sized, -1),
        "LONG_EPILOGUE": long,
    }


def _scaling_constants(scaling: Scaling | None) -> dict[str, Constant]:
    extents = (*scaling.a_block, *scaling.b_block) if scaling else (WHOLE,) * 4
    names = ("A_SCALE_ROWS", "A_SCALE_K", "B_SCALE_ROWS", "B_SCALE_K")
    return {"SCALED": scaling is not None, **dict(zip(names, extents, strict=True))}


def _orientations(gemm: Gemm) -> dict[str, Constant]:
    return {
        "A_TRANSPOSED": _is_transposed(gemm.a),
        "B_TRANSPOSED": _is_transposed(gemm.bs[0]),
    }


def _scales_in_step(gemm: Gemm, tiling: Tiling) -> int:
    """An upper bound on the scales of one K step, in `RunScales` of portable/gemm/scales.h."""
    if (scaling := gemm.scaling) is None:
        return 2
    runs = max(2 * tiles.TILE_K // min(scaling.a_block[1], scaling.b_block[1]), 1)
    return runs * (tiling.rows + tiling.columns // (1 if scaling.b_block[0] < 32 else 32) + 1)


def _plan_hopper(gemm: Gemm, tiling: Tiling, device: Device) -> Launch:
    a, to = gemm.a, gemm.quantising
    if staged := _can_stage(gemm):  # Staging does the epilogue's first rounding.
        gemm = replace(gemm, epilogue=replace(gemm.epilogue, rounding=torch.float32))
    constants, problem = _problem(
        gemm, tiling, tiles.TILE_K, device.compiled_dims, 8 if staged else 2
    )
    box = math.gcd(64, tiling.output_columns(gemm.gated))
    steps, scales = _shape(gemm, tiles.TILE_K).steps, _scales_in_step(gemm, tiling)
    training = gemm.gate_pair
    kept, gradients = (training.kept, training.gradients) if training else ((), ())
    stages, buffers = tiles.share_memory(tiling, box, steps, scales, device)
    rotation = gemm.rotation or RopeEpilogue.none(a, len(gemm.ys))
    constants |= rotation.constants | _staged_constants(gemm.epilogue, a.dtype)
    constants |= gradient_constants(gemm.activation if gradients else IDENTITY)
    constants |= _orientations(gemm) | {
        "PING_PONG": tiling.alternating,
        "STAGES": stages,
        "STAGED_OUTPUT": staged,
        "OUTPUT_BOX": box,
        "OUTPUT_BUFFERS": buffers,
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
        if staged
        else [_stored(a)] * len(gemm.ys)
    )

    def operand(x: Tensor, rows: int) -> TensorMap:
        return TensorMap(_stored(x), tiles.TILE_K if _is_transposed(x) else rows)

    clusters = min(problem["works"], device.multiprocessors // tiling.cluster)
    params = {
        "a": operand(a, tiling.rows),
        "b": [operand(b, tiling.columns // 2) for b in gemm.bs],
        "y": [TensorMap(y, 16, box) for y in (ys if gradients else (*ys, *kept))],
        "problem": problem,
        "rotation": rotation.params,
        "quantiser": {
            "scales": scale_params(to.scales if to else None),
            "scaling": to.scaling if to else {"least_peak": 0.0, "given": None},
        },
        "products": {
            name: [strided(x, _AXES) for x in pair or (None, None)]
            for name, pair in (("kept", kept), ("gradients", gradients))
        },
        "clusters": clusters,
    }
    return Launch(
        "hopper/gemm",
        constants,
        params,
        blocks=clusters * tiling.cluster,
        threads=384,
        cluster=tiling.cluster,
        shared_bytes=device.architecture.most_shared_bytes,
    )


def _plan_portable(gemm: Gemm, tiling: Tiling, device: Device) -> Launch:
    constants, problem = _problem(gemm, tiling, _portable_tile_k(gemm), device.compiled_dims)
    widest = VECTOR_BYTES // gemm.a.element_size()

    def vector(operands: Sequence[Tensor]) -> int:
        across = _is_transposed(operands[0])
        return widest if all(is_vectorised(x.mT if across else x, widest) for x in operands) else 1

    constants |= _orientations(gemm) | {
        "A_VECTOR": vector([gemm.a]),
        "B": gemm.bs[0].dtype,
        "MXFP4": gemm.mxfp4 is not None,
        "B_VECTOR": vector(gemm.bs),
        "THREADS": 2 * tiling.rows,
        "TENSOR_CORES": device.architecture.tensor_cores and widest == 8,
    }
    params = {
        "a": strided(gemm.a, _AXES),
        "b": [strided(b, _AXES) for b in gemm.bs],
        "scales": gemm.mxfp4 or {"first_block": None, "first_scale": None},
        "problem": problem,
    }
    return Launch("portable/gemm", constants, params, problem["works"], 2 * tiling.rows)


def _plan_sum(gemm: Gemm, splits: Sequence[Tensor]) -> Launch:
    tiling = Tiling(rows=32, columns=16 if gemm.gated else 8, band=1)
    constants, problem = _problem(gemm, tiling, _portable_tile_k(gemm))
    params = {
        "splits": [strided(x, _AXES) for x in splits],
        "problem": problem | {"splits": splits[0].shape[2]},
    }
    constants["THREADS"] = 2 * tiling.rows
    return Launch(
        "portable/sum_splits", constants, params, problem["works"], 2 * tiling.rows, auxiliary=True
    )


enter(
    [Gemm],
    Kernel(partial(_plan, hopper=True), _wgmma_cost, with_wgmma),
    Kernel(partial(_plan, hopper=False), _portable_cost),
)
