"""Plans for matrix products of any size: hopper/gemm.cu, or portable/gemm.cu."""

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
from fusedk.lowering.kernels.gemm.head_rotation import Rotation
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


def _portable_depth(product: Gemm) -> int:
    """The elements in a step of 32 numbers."""
    return 16 if product.scaling else 32


def _is_transposed(x: Tensor) -> bool:
    """Whether the operand lies in memory across the summed axis."""
    return x.stride(-2) == 1 and x.stride(-1) != 1 and x.shape[-2] > 1


def _stored(x: Tensor) -> Tensor:
    return x.mT if _is_transposed(x) else x


def _shape(product: Gemm, tile_depth: int) -> tiles.Shape:
    shape = tiles.Shape(
        product.batches,
        product.a.shape[3],
        tuple(y.shape[4] for y in product.ys),
        product.steps(tile_depth),
        product.gated,
        _is_transposed(product.bs[0]) and len(product.bs) > len(product.ys),
        not product.activation.is_identity or is_long(product.epilogue.expression),
        bool(product.epilogue.inputs),
        # A sum of splits reads a gate and its partner from two tensors.
        may_split=not (
            product.groups or product.interleaved or product.quantising or product.gate_products
        ),
        scaled=product.scaling is not None,
        output_columns=product.quantising.block[1] if product.quantising else 0,
        head_width=product.rotation.head_width if product.rotation else 0,
    )
    if (groups := product.groups) is None:
        return shape
    if groups.cuts_sum:
        return replace(shape, steps=ceil_div(groups.expected_rows, tile_depth * (1 + shape.scaled)))
    batches = min(shape.batches, shape.rows) if groups.form == "offsets" else shape.batches
    return replace(shape, batches=batches, rows=groups.expected_rows, row_unit=groups.alignment)


def _kind(product: Gemm, shape: tiles.Shape) -> dict[str, Any]:
    scaling, training = product.scaling, product.gate_products
    return {
        "operands": product.a.dtype,
        "results": product.ys[0].dtype,
        "scaled": scaling and f"{scaling.a_block} by {scaling.b_block}",
        "mxfp4": product.mxfp4 is not None,
        "a transposed": _is_transposed(product.a),
        "b transposed": _is_transposed(product.bs[0]),
        "ragged": not all(map(fits_tma, product.ys)),
        "parts": len(product.ys) > 1 and len(product.ys),
        "gated": shape.gated,
        "activated": shape.activated,
        "adds": shape.adds,
        "rotated heads": shape.head_width,
        "normalised heads": product.rotation and product.rotation.normalises,
        "groups by": product.groups and product.groups.form,
        "quantises": product.quantising is not None,
        "gate pass": training and ("backward" if training.gradients else "forward"),
    }


def _wgmma_cost(product: Gemm, device: Device) -> float:
    alike = len(set(map(_is_transposed, product.bs))) == 1
    operands = map(_stored, (product.a, *product.bs))
    supported(alike and all(map(fits_tma, operands)), "the operands are not 16-bit and aligned")
    return device.architecture.costs.wgmma_gemm


def _portable_cost(product: Gemm, device: Device) -> float:
    supported(not (product.quantising or product.gate_products or product.rotation), _WGMMA_ONLY)
    return device.architecture.costs.portable_gemm


def _plan(product: Gemm, device: Device, hopper: bool) -> list[Launch]:
    product = folded(product)
    largest = max(n for x in (product.a, *product.bs) for n in x.shape)
    supported(largest < 2**30, "the matrices are too large")
    shape = _shape(product, tiles.DEPTH if hopper else _portable_depth(product))
    choose = tiles.hopper_choice if hopper else tiles.portable_choice
    choice = choose(shape, _kind(product, shape), device)
    tiling = choice.config
    if product.rotation:
        supported(tiles.holds_heads(shape, tiling), "the best tiles do not hold whole heads")

    def multiply(product: Gemm) -> Launch:
        launch = (_plan_hopper if hopper else _plan_portable)(product, tiling, device)
        launch.choice = choice
        return launch

    if product.groups:
        tile_rows = tiling.rows * tiling.cluster
        extent = (
            product.a.shape[4] * (1 + shape.scaled)
            if product.groups.cuts_sum
            else product.a.shape[3]
        )
        first, groups = plan_schedule(
            product.groups, len(product.a), extent, tile_rows, tiling.band
        )
        return [first, multiply(replace(product, groups=groups))]
    if tiling.splits == 1:
        return [multiply(product)]
    splits = [_room_for_splits(product, b, tiling.splits) for b in product.bs]
    first = multiply(Gemm(product.a, product.bs, splits, scaling=product.scaling))
    return [first, _plan_sum(product, splits)]


def _room_for_splits(product: Gemm, b: Tensor, splits: int) -> Tensor:
    rows, columns = product.a.shape[3], b.shape[3]
    padded = (*b.shape[:2], splits, rows, columns + columns % 2)
    return b.new_empty(padded, dtype=torch.float32)[..., :columns]


def _problem(
    product: Gemm, tiling: Tiling, tile_depth: int, compiled_dims: str = "", vector: int = 2
) -> tuple[dict[str, Constant], dict[str, Any]]:
    """The constants and the `Problem` of portable/product/problem.h."""
    a, ys = product.a, product.ys
    of_epilogue, tensors = matrix_epilogue(product.epilogue, ys[0].dtype, vector)
    stored = ys[0].dtype if product.epilogue.is_empty else None
    biases = product.biases or [None] * len(product.bs)
    output_columns = tiling.output_columns(product.gated)
    *first_tiles, column_tiles = accumulate(
        (ceil_div(y.shape[4], output_columns) for y in ys), initial=0
    )
    row_tiles = ceil_div(a.shape[3], tiling.rows * tiling.cluster)
    works = product.batches * tiling.splits * row_tiles * column_tiles
    schedule = product.groups.schedule if product.groups else None
    row_groups = product.groups is not None and not product.groups.cuts_sum
    if row_groups and schedule is not None:
        works = (len(schedule) - 1) * column_tiles
    supported(works < 2**30, "the matrices are too large")
    constants: dict[str, Constant] = (
        activation_constants(product.activation, stored)
        | of_epilogue
        | {
            "T": a.dtype,
            "Out": ys[0].dtype,
            "Bias": bias_dtype(biases),
            "GATED": product.gated,
            "BIASED": any(bias is not None for bias in biases),
            "INTERLEAVED": product.interleaved,
            "PARTS": len(ys),
            "BATCHED": product.batches > 1 and not row_groups,
            "ROW_GROUPS": row_groups,
            "DEPTH_GROUPS": product.groups is not None and not row_groups,
            "SPLIT": tiling.splits > 1,
            "PAIRED": _is_paired(product),
            "TILE_ROWS": tiling.rows,
            "TILE_COLUMNS": tiling.columns,
            "TILE_DEPTH": tile_depth,
            "CLUSTER": tiling.cluster,
            "HEAD_WIDTH": product.rotation.head_width if product.rotation else 0,
        }
    )
    steps = product.steps(tile_depth)
    sizes = {
        "m": {"ROWS": a.shape[3], "ROW_TILES": row_tiles},
        "n": {"COLUMNS": ys[0].shape[4] if len(ys) == 1 else 0, "COLUMN_TILES": column_tiles},
        "k": {"DEPTH": a.shape[4], "STEPS": steps},
    }
    for dim, named in sizes.items():
        constants |= {f"COMPILED_{name}": n * (dim in compiled_dims) for name, n in named.items()}
    return constants | _scaling_constants(product.scaling), {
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
        "a_scales": scale_params(product.scaling.a if product.scaling else None),
        "b_scales": list(
            map(scale_params, product.scaling.bs if product.scaling else [None] * len(product.bs))
        ),
        "biases": [strided(bias, _AXES) for bias in biases],
        "epilogue": tensors,
    }


def _is_paired(product: Gemm) -> bool:
    return all(x is None or is_vectorised(x, 2) for x in (*product.ys, *product.biases))


def _can_stage(product: Gemm) -> bool:
    """Whether results can leave through shared memory, which holds them in the operands' dtype."""
    epilogue, y = product.epilogue, product.ys[0]
    whole_boxes = (product.groups is None or product.groups.cuts_sum) and epilogue.is_empty
    return (
        _is_paired(product)
        and all(map(fits_tma, product.ys))
        and y.dtype == product.a.dtype
        and (whole_boxes or is_vectorised(y, 8))
        and (epilogue.is_empty or epilogue.rounding == y.dtype)
        and (epilogue.kept is None or is_vectorised(epilogue.kept.tensor, 8))
    )


def _staged_constants(epilogue: Epilogue, dtype: torch.dtype) -> dict[str, Constant]:
    """Those of hopper/gemm/staged_inputs.h."""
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
    names = ("A_SCALE_ROWS", "A_SCALE_DEPTH", "B_SCALE_ROWS", "B_SCALE_DEPTH")
    return {"SCALED": scaling is not None, **dict(zip(names, extents, strict=True))}


def _orientations(product: Gemm) -> dict[str, Constant]:
    return {
        "A_TRANSPOSED": _is_transposed(product.a),
        "B_TRANSPOSED": _is_transposed(product.bs[0]),
    }


def _scales_in_step(product: Gemm, tiling: Tiling) -> int:
    """No fewer than the `RunScales` of portable/product/scales.h hold."""
    if (scaling := product.scaling) is None:
        return 2
    runs = max(2 * tiles.DEPTH // min(scaling.a_block[1], scaling.b_block[1]), 1)
    return runs * (tiling.rows + tiling.columns // (1 if scaling.b_block[0] < 32 else 32) + 1)


def _plan_hopper(product: Gemm, tiling: Tiling, device: Device) -> Launch:
    a, to = product.a, product.quantising
    if staged := _can_stage(product):  # Staging does the epilogue's first rounding.
        product = replace(product, epilogue=replace(product.epilogue, rounding=torch.float32))
    constants, problem = _problem(
        product, tiling, tiles.DEPTH, device.compiled_dims, 8 if staged else 2
    )
    box = math.gcd(64, tiling.output_columns(product.gated))
    steps, scales = _shape(product, tiles.DEPTH).steps, _scales_in_step(product, tiling)
    training = product.gate_products
    kept, gradients = (training.kept, training.gradients) if training else ((), ())
    stages, buffers = tiles.share_memory(tiling, box, steps, scales, device)
    rotation = product.rotation or Rotation.none(a, len(product.ys))
    constants |= rotation.constants | _staged_constants(product.epilogue, a.dtype)
    constants |= gradient_constants(product.activation if gradients else IDENTITY)
    constants |= _orientations(product) | {
        "ALTERNATING": tiling.alternating,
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
        else product.ys
        if staged
        else [_stored(a)] * len(product.ys)
    )

    def operand(x: Tensor, rows: int) -> TensorMap:
        return TensorMap(_stored(x), tiles.DEPTH if _is_transposed(x) else rows)

    clusters = min(problem["works"], device.multiprocessors // tiling.cluster)
    params = {
        "a": operand(a, tiling.rows),
        "b": [operand(b, tiling.columns // 2) for b in product.bs],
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


def _plan_portable(product: Gemm, tiling: Tiling, device: Device) -> Launch:
    constants, problem = _problem(product, tiling, _portable_depth(product), device.compiled_dims)
    widest = VECTOR_BYTES // product.a.element_size()

    def vector(operands: Sequence[Tensor]) -> int:
        across = _is_transposed(operands[0])
        return widest if all(is_vectorised(x.mT if across else x, widest) for x in operands) else 1

    constants |= _orientations(product) | {
        "A_VECTOR": vector([product.a]),
        "B": product.bs[0].dtype,
        "MXFP4": product.mxfp4 is not None,
        "B_VECTOR": vector(product.bs),
        "THREADS": 2 * tiling.rows,
        "TENSOR_CORES": device.architecture.tensor_cores and widest == 8,
    }
    params = {
        "a": strided(product.a, _AXES),
        "b": [strided(b, _AXES) for b in product.bs],
        "scales": product.mxfp4 or {"first_block": None, "first_scale": None},
        "problem": problem,
    }
    return Launch("portable/gemm", constants, params, problem["works"], 2 * tiling.rows)


def _plan_sum(product: Gemm, splits: Sequence[Tensor]) -> Launch:
    tiling = Tiling(rows=32, columns=16 if product.gated else 8, band=1)
    constants, problem = _problem(product, tiling, _portable_depth(product))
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
