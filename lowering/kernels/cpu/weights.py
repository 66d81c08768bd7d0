"""Describing weights to the CPU kernels: the `Weight` of cpu/weights.h."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fusedk.lowering.kernels.cpu.operands import row_of
from fusedk.lowering.kernels.gemm.formats import Weight, extents_of, shared
from fusedk.lowering.kernels.records import supported
from fusedk.lowering.ops.codebooks import CODEBOOKS

_FORMATS = ("plain", "mxfp4", "bytes", "nibbles")
_LEAST_BLOCK = 32  # Along K.


def _format_of(weight: Weight | None) -> str:
    if weight is None or weight.scales is None:
        return "plain"
    return "mxfp4" if weight.is_mxfp4 else "nibbles" if weight.narrow.bits == 4 else "bytes"


def check_one_format(weights: Sequence[Weight]) -> None:
    """Refuse weights of several formats, since each format has the shared rows arranged its way."""
    formats = (
        None if w.scales is None else (_format_of(w), w.narrow.packing, w.narrow.zero_point)
        for w in weights
    )
    shared(formats, "how they are stored")


def matrix_of(weight: Weight) -> Tensor:
    """The weight's elements, with K along one axis."""
    if not weight.is_mxfp4:
        return weight.data
    rows = weight.data[(0,) * (weight.data.ndim - 2)]
    supported(rows.is_contiguous(), "the rows of the MXFP4 weight are strided")
    return weight.data.flatten(-2)


def _grid_of(x: Tensor | None) -> dict[str, Any]:
    first = row_of(x)
    supported(x is None or first["step"] == 1, "a row's scales or zeros are strided")
    return {"first": first, "row_stride": 0 if x is None else x.stride(-2)}


def _quantisation_of(weight: Weight | None) -> dict[str, Any]:
    if weight is None or weight.scales is None:
        return {"grids": [_grid_of(None)] * 2, "numbers": [0] * 6}
    narrow = weight.narrow
    supported(weight.data.dtype != torch.float8_e4m3fn, "the CPU kernels do not read fp8")
    supported(narrow.packing not in (*CODEBOOKS, "tiles"), "the CPU kernels do not read its format")
    rows, depth = extents_of(narrow)
    supported(depth >= _LEAST_BLOCK, f"a scale serves under {_LEAST_BLOCK} weights")
    supported(narrow.shape[-1] % 8 == 0, "the weight's rows are no multiple of 8 long")
    shifts = (side.bit_length() - 1 for side in (rows, depth))
    order = (narrow.packing is None, narrow.packing == "high_nibbles_first")
    return {
        "grids": [_grid_of(narrow.scales), _grid_of(narrow.zeros)],
        "numbers": [*shifts, narrow.zero_point, narrow.adds_zeros, *order],
    }


def weight_params(weight: Weight | None) -> dict[str, Any]:
    """The params of a weight whose last axes are N and K."""
    quantisation, matrix = _quantisation_of(weight), None if weight is None else matrix_of(weight)
    first, stride = row_of(matrix), 0 if matrix is None else matrix.stride(-2)
    transposed = stride == 1 and _format_of(weight) == "plain"
    supported(matrix is None or first["step"] == 1 or transposed, "the weight is strided")
    return {
        "format": _FORMATS.index(_format_of(weight)),
        "first": first,
        "output_stride": stride,
        "bias": row_of(None if weight is None else weight.bias),
        "quantisation": quantisation,
    }
