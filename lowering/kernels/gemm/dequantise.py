"""Plans for portable/decode_blocks.cu and unpack_scales.cu, which prepare narrow operands."""

from typing import Any

import torch
from torch import Tensor

from fusedk.lowering.codegen.source import Constant
from fusedk.lowering.kernels.gemm.formats import WHOLE, extents_of
from fusedk.lowering.kernels.layouts import VECTOR_BYTES, is_vectorised, reinterpreted, strided
from fusedk.lowering.kernels.records import Launch, supported
from fusedk.lowering.ops.blocks import EXPONENTS, FP8, Scaled
from fusedk.lowering.shapes import ceil_div

_THREADS = 256


def _batched(x: Tensor) -> Tensor:
    return x if x.ndim == 3 else x[None]


def scale_params(scales: Tensor | None) -> dict[str, Any]:
    """The `BlockScales` of portable/gemm/block_scales.h."""
    names = ("outer_stride", "row_stride", "depth_stride")
    return strided(None if scales is None else _batched(scales), names)


def _lengths_params(lengths: Tensor | None, depth: int) -> dict[str, Any]:
    groups = 0 if lengths is None else len(lengths)
    return strided(lengths, ["step"]) | {"groups": groups, "depth": depth}


def _dequantise(
    x: Scaled, y: Tensor, scaled: bool, launches: list[Launch], lengths: Tensor | None = None
) -> None:
    batches, rows, _ = _batched(y).shape
    vector, depth = 8 if scaled else 16, x.shape[-1]
    vectors, source = ceil_div(depth, vector), _batched(x.data).view(torch.uint8)
    if not y.numel():
        return
    supported(rows * vectors < 2**31, "the matrices are too large")
    words = x.packed_axis != -2 and is_vectorised(source, VECTOR_BYTES)
    supported(words or lengths is None, "the groups' matrices are strided or not aligned")
    source = reinterpreted(source, torch.int32) if words else source
    scale_rows, scale_depth = extents_of(x) if scaled else (WHOLE, WHOLE)
    constants: dict[str, Constant] = {
        "Format": x.data.dtype,
        "PACKS_ROWS": x.packed_axis == -2,
        "WORDS": words,
        "ACROSS": source.stride(1) < source.stride(2),
        "GROUPED": lengths is not None,
        "SCALED": scaled,
        "Scale": x.scales.dtype if scaled else torch.float32,
        "SCALE_ROWS": scale_rows,
        "SCALE_K": scale_depth,
        "Out": y.dtype,
        "VECTOR": vector,
        "THREADS": _THREADS,
    }
    params = {
        "source": source,
        **dict(zip(("outer_stride", "row_stride", "step"), source.stride(), strict=True)),
        "scales": scale_params(x.scales if scaled else None),
        "lengths": _lengths_params(lengths, depth),
        "y": y,
        "batches": batches,
        "rows": rows,
        "depth": depth,
        "vectors": vectors,
    }
    blocks = ceil_div(batches * rows * vectors, _THREADS)
    launches.append(
        Launch("portable/decode_blocks", constants, params, blocks, _THREADS, auxiliary=True)
    )


def as_floats(x: Scaled, dtype: torch.dtype, launches: list[Launch]) -> Tensor:
    """Add a launch that dequantises `x` to `dtype`, scales included, and return its result."""
    *leading, depth = x.shape
    y = x.data.new_empty(*leading, depth + -depth % 8, dtype=dtype)
    _dequantise(x, y, True, launches)
    return y[..., :depth]


def as_pairs(
    x: Scaled, dtype: torch.dtype, launches: list[Launch], lengths: Tensor | None = None
) -> Tensor:
    """The numbers of `x` in e4m3, two in each 16-bit element, in aligned rows.

    With `lengths`, the memory of `x` holds one matrix for each group.
    """
    *leading, depth = x.shape
    if lengths is None and depth and x.data.dtype == FP8 and is_vectorised(x.data, VECTOR_BYTES):
        return reinterpreted(x.data, dtype)
    y = x.data.new_empty(*leading, 8 * ceil_div(depth, 16), dtype=dtype)
    _dequantise(x, y, False, launches, lengths)
    return y


def float_scales(x: Scaled, launches: list[Launch], lengths: Tensor | None = None) -> Tensor:
    """The scales of `x`, unpacked if need be. With `lengths`, each group starts a new word."""
    if x.scales.dtype != EXPONENTS:
        return x.scales
    batches, rows, word_count = _batched(x.scales).shape
    blocks = ceil_div(x.shape[-1], x.block[1])
    scales = x.scales.new_empty(batches, blocks, rows, dtype=torch.float32).mT
    params = {
        "words": scale_params(x.scales),
        "scales": scale_params(scales),
        "batches": batches,
        "rows": rows,
        "blocks": blocks,
        "word_count": word_count,
        "lengths": _lengths_params(lengths, x.shape[-1]),
    }
    constants: dict[str, Constant] = {"GROUPED": lengths is not None, "THREADS": _THREADS}
    if grid := ceil_div(scales.numel(), _THREADS):
        launches.append(
            Launch("portable/unpack_scales", constants, params, grid, _THREADS, auxiliary=True)
        )
    return scales
