"""Plans for matrix products of any size: hopper/gemm.cu, or portable/gemm.cu."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from fusedk.lowering.codegen.source import Constant, Enumerator
from fusedk.lowering.kernels.layouts import (
    HOPPER_SHARED_BYTES,
    VECTOR_BYTES,
    ceil_div,
    fits_copy_engine,
    is_vectorised,
    strided,
)
from fusedk.lowering.kernels.products import gemm_tiles
from fusedk.lowering.kernels.products.gemm_tiles import Tiling
from fusedk.lowering.kernels.records import Launch, TensorMap, supported
from fusedk.lowering.runtime.platform import Device

MOST_PARTS = 3
_AXES = ("outer_stride", "inner_stride", "fold_stride", "row_stride", "step")
_PORTABLE_DEPTH = 32


@dataclass(frozen=True)
class Rotation:
    """Rotary embedding of whole heads, by halves. Tables are [outer token, inner token, entry]."""

    head_width: int
    tables: Sequence[Tensor]
    parts: Sequence[bool]  # Which results are turned.


@dataclass(frozen=True)
class Product:
    """`ys[i] = activation(a @ bs[i].mT + biases[i]) + addend`; two `bs` for one `y` are gated.

    Tensors are [outer batch, inner batch, fold, row, column]. The sum also runs over the folds.
    """

    a: Tensor
    bs: Sequence[Tensor]
    ys: Sequence[Tensor]
    biases: Sequence[Tensor | None] = field(default=())
    activation: str | None = None
    addend: Tensor | None = None
    rotation: Rotation | None = None

    @property
    def gated(self) -> bool:
        return len(self.bs) > len(self.ys)

    @property
    def batches(self) -> int:
        return math.prod(self.a.shape[:2])

    def steps(self, tile_depth: int) -> int:
        return self.a.shape[2] * ceil_div(self.a.shape[4], tile_depth)


def as_matrices(x: Tensor) -> Tensor:
    return x[(None,) * (5 - x.ndim)]


def _is_transposed(x: Tensor) -> bool:
    """Whether the operand lies in memory across the summed axis."""
    return x.stride(-2) == 1 and x.stride(-1) != 1 and x.shape[-2] > 1


def _stored(x: Tensor) -> Tensor:
    return x.mT if _is_transposed(x) else x


def suits_warpgroups(product: Product, device: Device) -> bool:
    operands = (product.a, *product.bs)
    alike = len(set(map(_is_transposed, product.bs))) == 1
    return device.warpgroups and alike and all(fits_copy_engine(_stored(x)) for x in operands)


def plan_gemm(product: Product, device: Device) -> list[Launch]:
    largest = max(n for x in (product.a, *product.bs) for n in x.shape)
    supported(largest < 2**30, "the matrices are too large")
    hopper = suits_warpgroups(product, device)
    shape = gemm_tiles.Shape(
        product.batches,
        product.a.shape[3],
        tuple(y.shape[4] for y in product.ys),
        product.steps(gemm_tiles.DEPTH if hopper else _PORTABLE_DEPTH),
        product.gated,
        _is_transposed(product.bs[0]),
        product.activation is not None,
        product.addend is not None,
    )
    tiling = (gemm_tiles.choose if hopper else gemm_tiles.choose_portable)(shape, device)
    multiply = _plan_hopper if hopper else _plan_portable
    if product.rotation:
        whole_heads = tiling.splits == 1 and tiling.columns % product.rotation.head_width == 0
        supported(hopper and whole_heads, "the best tiles do not hold whole heads")
    if tiling.splits == 1:
        return [multiply(product, tiling, device)]
    splits = [_room_for_splits(product, b, tiling.splits) for b in product.bs]
    first = multiply(Product(product.a, product.bs, splits), tiling, device)
    return [first, _plan_sum(product, splits)]


def _room_for_splits(product: Product, b: Tensor, splits: int) -> Tensor:
    rows, columns = product.a.shape[3], b.shape[3]
    padded = (*b.shape[:2], splits, rows, columns + columns % 2)
    return b.new_empty(padded, dtype=torch.float32)[..., :columns]


def _problem(
    product: Product, tiling: Tiling, tile_depth: int
) -> tuple[dict[str, Constant], dict[str, Any]]:
    """The constants and the `Problem` of portable/product/problem.h."""
    a, ys, addend = product.a, product.ys, product.addend
    biases = product.biases or [None] * len(product.bs)
    output_columns = tiling.output_columns(product.gated)
    *first_tiles, column_tiles = accumulate(
        (ceil_div(y.shape[4], output_columns) for y in ys), initial=0
    )
    row_tiles = ceil_div(a.shape[3], tiling.rows * tiling.cluster)
    works = product.batches * tiling.splits * row_tiles * column_tiles
    supported(works < 2**30, "the matrices are too large")
    constants: dict[str, Constant] = {
        "T": a.dtype,
        "Out": ys[0].dtype,
        "Addend": (a if addend is None else addend).dtype,
        "ACTIVATION": Enumerator("Activation", product.activation or "none"),
        "GATED": product.gated,
        "BIASED": any(bias is not None for bias in biases),
        "ADDS": addend is not None,
        "PARTS": len(ys),
        "BATCHED": product.batches > 1,
        "SPLIT": tiling.splits > 1,
        "PAIRED": all(x is None or is_vectorised(x, 2) for x in (*ys, *biases, addend)),
        "TILE_ROWS": tiling.rows,
        "TILE_COLUMNS": tiling.columns,
        "TILE_DEPTH": tile_depth,
        "CLUSTER": tiling.cluster,
    }
    rotation = product.rotation or Rotation(0, [a.new_empty(1, 1, 0)] * 2, [False] * len(ys))
    constants |= {
        "Table": rotation.tables[0].dtype,
        "HEAD_WIDTH": rotation.head_width,
        "FULL_TABLES": rotation.tables[0].shape[2] == rotation.head_width,
    }
    steps = product.steps(tile_depth)
    return constants, {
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
            {"y": strided(y, _AXES), "columns": y.shape[4], "first_tile": first, "rotated": rotated}
            for y, first, rotated in zip(ys, first_tiles, rotation.parts, strict=True)
        ],
        "biases": [strided(bias, ["step"]) for bias in biases],
        "addend": strided(addend, _AXES),
        "tables": [strided(x if product.rotation else None, _AXES[:2]) for x in rotation.tables],
        "inner_tokens": rotation.tables[0].shape[1],
    }


def _orientations(product: Product) -> dict[str, Constant]:
    return {
        "A_TRANSPOSED": _is_transposed(product.a),
        "B_TRANSPOSED": _is_transposed(product.bs[0]),
    }


def _plan_hopper(product: Product, tiling: Tiling, device: Device) -> Launch:
    constants, problem = _problem(product, tiling, gemm_tiles.DEPTH)
    a, addend = product.a, product.addend
    staged = bool(constants["PAIRED"]) and all(map(fits_copy_engine, product.ys))
    staged &= addend is None or (addend.dtype == a.dtype and is_vectorised(addend, 8))
    box = math.gcd(64, tiling.output_columns(product.gated))
    stages, buffers = gemm_tiles.share_memory(tiling, box, problem["steps"])
    constants |= _orientations(product) | {
        "ALTERNATING": tiling.alternating,
        "STAGES": stages,
        "STAGED_OUTPUT": staged,
        "OUTPUT_BOX": box,
        "OUTPUT_BUFFERS": buffers,
    }

    def operand(x: Tensor, rows: int) -> TensorMap:
        return TensorMap(_stored(x), gemm_tiles.DEPTH if _is_transposed(x) else rows)

    clusters = min(problem["works"], device.multiprocessors // tiling.cluster)
    params = {
        "a": operand(a, tiling.rows),
        "b": [operand(b, tiling.columns // 2) for b in product.bs],
        "y": [TensorMap(y if staged else _stored(a), 16, box) for y in product.ys],
        "problem": problem,
        "clusters": clusters,
    }
    return Launch(
        "hopper/gemm",
        constants,
        params,
        blocks=clusters * tiling.cluster,
        threads=384,
        cluster=tiling.cluster,
        shared_bytes=HOPPER_SHARED_BYTES,
    )


def _plan_portable(product: Product, tiling: Tiling, device: Device) -> Launch:
    constants, problem = _problem(product, tiling, _PORTABLE_DEPTH)
    widest = VECTOR_BYTES // product.a.element_size()

    def vector(operands: Sequence[Tensor]) -> int:
        across = _is_transposed(operands[0])
        return widest if all(is_vectorised(x.mT if across else x, widest) for x in operands) else 1

    constants |= _orientations(product) | {
        "A_VECTOR": vector([product.a]),
        "B_VECTOR": vector(product.bs),
        "THREADS": 2 * tiling.rows,
        "TENSOR_CORES": device.tensor_cores and widest == 8,
    }
    params = {
        "a": strided(product.a, _AXES),
        "b": [strided(b, _AXES) for b in product.bs],
        "problem": problem,
    }
    return Launch("portable/gemm", constants, params, problem["works"], 2 * tiling.rows)


def _plan_sum(product: Product, splits: Sequence[Tensor]) -> Launch:
    tiling = Tiling(rows=32, columns=16 if product.gated else 8, band=1)
    constants, problem = _problem(product, tiling, _PORTABLE_DEPTH)
    params = {
        "splits": [strided(x, _AXES) for x in splits],
        "problem": problem | {"splits": splits[0].shape[2]},
    }
    constants["THREADS"] = 2 * tiling.rows
    return Launch("portable/sum_splits", constants, params, problem["works"], 2 * tiling.rows)
