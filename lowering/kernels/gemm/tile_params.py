"""Describing a GEMM and its tiles to portable/gemm/problem.h."""

from dataclasses import replace
from itertools import accumulate
from typing import Any

from torch import Tensor

from fusedk.lowering.codegen.source import Constant, Enumerator
from fusedk.lowering.kernels.epilogue_params import (
    activation_constants,
    matrix_epilogue,
)
from fusedk.lowering.kernels.gemm import tiles
from fusedk.lowering.kernels.gemm.dequantise import scale_params
from fusedk.lowering.kernels.gemm.formats import WHOLE, bias_dtype
from fusedk.lowering.kernels.gemm.problem import Gemm, Scaling, is_long
from fusedk.lowering.kernels.gemm.tiles import Tiling
from fusedk.lowering.kernels.layouts import is_vectorised, strided
from fusedk.lowering.kernels.records import supported
from fusedk.lowering.ops.narrow_weights import TILE_DEPTH
from fusedk.lowering.shapes import ceil_div

AXES = ("outer_stride", "inner_stride", "fold_stride", "row_stride", "step")
TERMS = 3  # Of a split float.


def is_transposed(x: Tensor) -> bool:
    """Whether the operand is contiguous along M or N, and not along K."""
    return x.stride(-2) == 1 and x.stride(-1) != 1 and x.shape[-2] > 1


def as_stored(x: Tensor) -> Tensor:
    return x.mT if is_transposed(x) else x


def _step_unit(gemm: Gemm, tile_k: int) -> int:
    if gemm.narrow and gemm.narrow[0].narrow.packing == "tiles":
        return TILE_DEPTH // tile_k
    return TERMS if gemm.is_split else 1


def shape_of(gemm: Gemm, tile_k: int) -> tiles.Shape:
    stages = gemm.quantising, gemm.gate_pair, gemm.rotation, gemm.slots.is_used, gemm.adapters
    needs_whole_sum = any(stages) or gemm.narrow or gemm.bound or gemm.scales_last
    shape = tiles.Shape(
        gemm.batches,
        gemm.a.shape[3],
        tuple(y.shape[4] for y in gemm.ys),
        gemm.steps(tile_k),
        gemm.gated,
        is_transposed(gemm.bs[0]) and len(gemm.bs) > len(gemm.ys),
        not gemm.activation.is_identity or is_long(gemm.epilogue.expression),
        bool(gemm.epilogue.inputs),
        # The sum of split-K partials reads a gate and its partner from two tensors.
        may_sum_apart=not (gemm.interleaved or needs_whole_sum),
        may_split=not (gemm.groups or (gemm.bound and gemm.bound.axis == "depth")),
        expands=bool(gemm.narrow),
        step_unit=_step_unit(gemm, tile_k),
        has_terms=gemm.is_split,
        scales_last=gemm.scales_last,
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


def describe(
    gemm: Gemm,
    tiling: Tiling,
    tile_k: int,
    compiled_dims: str = "",
    vector: int = 2,
    abreast: int = 1,
) -> tuple[dict[str, Constant], dict[str, Any]]:
    """The constants and the `Problem` of portable/gemm/problem.h. `tiling` is a block's."""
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
            "BOUNDS_ROWS": gemm.bound is not None and gemm.bound.axis == "rows",
            "BOUNDS_DEPTH": gemm.bound is not None and gemm.bound.axis == "depth",
            "SPLIT": tiling.splits > 1,
            "PAIRED": _is_paired(gemm),
            "TILE_M": tiling.rows,
            "TILE_N": tiling.columns // abreast,
            "ABREAST": abreast,
            "FLOATS": Enumerator("FloatForm", gemm.floats.form if gemm.floats else "none"),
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
            {"y": strided(y, AXES), "columns": y.shape[4], "first_tile": first}
            for y, first in zip(ys, first_tiles, strict=True)
        ],
        "schedule": schedule,
        "bound": gemm.bound and gemm.bound.count,
        "a_scales": scale_params(gemm.scaling.a if gemm.scaling else None),
        "b_scales": list(
            map(scale_params, gemm.scaling.bs if gemm.scaling else [None] * len(gemm.bs))
        ),
        "biases": [strided(bias, AXES) for bias in biases],
        "epilogue": tensors,
    }


def _is_paired(gemm: Gemm) -> bool:
    return all(x is None or is_vectorised(x, 2) for x in (*gemm.ys, *gemm.biases))


def _scaling_constants(scaling: Scaling | None) -> dict[str, Constant]:
    extents = (*scaling.a_block, *scaling.b_block) if scaling else (WHOLE,) * 4
    names = ("A_SCALE_ROWS", "A_SCALE_K", "B_SCALE_ROWS", "B_SCALE_K")
    return {"SCALED": scaling is not None, **dict(zip(names, extents, strict=True))}


def orientations(gemm: Gemm) -> dict[str, Constant]:
    return {
        "A_TRANSPOSED": is_transposed(gemm.a),
        "B_TRANSPOSED": is_transposed(gemm.bs[0]),
    }


def split_floats(gemm: Gemm) -> dict[str, Any]:
    """The `SplitFloats` of ampere/gemm/split_floats.h."""
    floats = gemm.floats if gemm.is_split else None
    a, *bs = (floats.a, *floats.bs) if floats else [None] * (1 + len(gemm.bs))
    depth = floats.a.shape[4] if floats else 0
    return {"a": strided(a, AXES), "b": [strided(b, AXES) for b in bs], "depth": depth}


def scales_in_step(gemm: Gemm, tiling: Tiling) -> int:
    """An upper bound on the scales of one K step, in `RunScales` of portable/gemm/scales.h."""
    if (scaling := gemm.scaling) is None:
        return 2
    runs = max(2 * tiles.TILE_K // min(scaling.a_block[1], scaling.b_block[1]), 1)
    return runs * (tiling.rows + tiling.columns // (1 if scaling.b_block[0] < 32 else 32) + 1)
