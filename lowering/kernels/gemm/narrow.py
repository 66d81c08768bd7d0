"""Weights of 8 or 4 bits that the wgmma GEMM expands itself: hopper/gemm/narrow_weights.h."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fusedk.lowering.codegen.source import Constant, Header, Namespace
from fusedk.lowering.kernels.gemm.formats import Weight
from fusedk.lowering.kernels.gemm.weight_rows import (
    layer_params,
    numbers_in_a_vector,
    weight_constants,
)
from fusedk.lowering.kernels.layouts import fits_tma, reinterpreted
from fusedk.lowering.kernels.records import TensorMap
from fusedk.lowering.ops.narrow_weights import TILE_ROWS
from fusedk.lowering.runtime.platform import Unsupported

# With more rows, a pass that writes the weights out costs less than expanding them for each tile.
_MOST_ROWS = 4096


def described(weights: Sequence[Weight]) -> tuple[dict[str, Constant], dict[str, Any]]:
    """The constants and the `NarrowWeights`. With no weights, TMA loads the GEMM's own."""
    if not weights:
        return {"NARROW_WEIGHTS": Header("hopper/gemm/wide_weights.h")}, {"unused": 0}
    of_format = weight_constants(weights)
    of_format |= {"VECTOR": numbers_in_a_vector(weights[0]), "TENSOR_CORES": False}
    header = Header("hopper/gemm/narrow_weights.h")
    scales = [weight.narrow.scales for weight in weights]
    return {"NARROW_WEIGHTS": header, "narrow": Namespace(of_format)}, {
        "layers": list(map(layer_params, weights)),
        "group_strides": [x.stride(0) if x.ndim == 3 else 0 for x in scales],
    }


def tensor_maps(weights: Sequence[Weight], tile_columns: int) -> list[TensorMap]:
    """A box is a run of one warp's rows, or of one row of tiles, in lines of 128 bytes."""
    matrices = [reinterpreted(x.matrix, torch.int16) for x in weights]
    if weights and weights[0].packing == "tiles":
        return [TensorMap(x.unflatten(1, (-1, 64)), TILE_ROWS) for x in matrices]
    return [TensorMap(x, tile_columns // 4) for x in matrices]


def pays_to_expand(x: Tensor, weights: Sequence[Weight], rows: int) -> bool:
    """Whether the GEMM should read these as they are stored, if each meets so many rows of `x`."""
    if any(weight.scales is None for weight in weights) or not fits_tma(x):
        return False
    is_dense = len(weights[0].narrow.shape) == 2
    if rows > _MOST_ROWS and (is_dense or weights[0].narrow.is_symmetric):
        return False
    try:
        described(weights)
    except Unsupported:
        return False
    whole_vectors = x.shape[-1] % numbers_in_a_vector(weights[0]) == 0
    return whole_vectors and (x.dtype == torch.bfloat16 or not weights[0].is_mxfp4)
