"""Weights of 8 or 4 bits that a GEMM expands itself: the two gemm/narrow_weights.h."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fusedk.lowering.codegen.source import Constant, Header, Namespace
from fusedk.lowering.kernels.gemm.formats import Weight
from fusedk.lowering.kernels.gemm.problem import FEW_ROWS
from fusedk.lowering.kernels.gemm.weight_rows import (
    kind_of,
    layer_params,
    numbers_in_a_vector,
    weight_constants,
)
from fusedk.lowering.kernels.layouts import fits_tma, reinterpreted
from fusedk.lowering.kernels.records import TensorMap
from fusedk.lowering.kernels.table import Variant
from fusedk.lowering.ops.narrow_weights import TILE_ROWS
from fusedk.lowering.runtime.platform import Device, Unsupported

# These formats take longer to expand than nibbles, so a pass of their own pays from fewer rows.
_SLOWNESS = {"byte": 4, "codebook": 8}


def described(
    weights: Sequence[Weight], variant: Variant = "hopper"
) -> tuple[dict[str, Constant], dict[str, Any]]:
    """Describe the weights as constants and `NarrowWeights`. With none, the GEMM's are 16-bit."""
    if not weights:
        return {"NARROW_WEIGHTS": Header(f"{variant}/gemm/wide_weights.h")}, {"unused": 0}
    of_format = weight_constants(weights)
    of_format |= {"VECTOR": numbers_in_a_vector(weights[0]), "TENSOR_CORES": False}
    header = Header(f"{variant}/gemm/narrow_weights.h")
    scales = [weight.narrow.scales for weight in weights]
    return {"NARROW_WEIGHTS": header, "narrow": Namespace(of_format)}, {
        "layers": list(map(layer_params, weights)),
        "group_strides": [x.stride(0) if x.ndim == 3 else 0 for x in scales],
    }


def tensor_maps(weights: Sequence[Weight], tile_columns: int) -> list[TensorMap]:
    """Describe the weights to TMA. A box is 128 bytes of one warp's rows, or of a row of tiles."""
    matrices = [reinterpreted(x.matrix, torch.int16) for x in weights]
    if weights and weights[0].narrow.packing == "tiles":
        return [TensorMap(x.unflatten(1, (-1, 64)), TILE_ROWS) for x in matrices]
    return [TensorMap(x, tile_columns // 4) for x in matrices]


def pays_to_expand(x: Tensor, weights: Sequence[Weight], rows: int, device: Device) -> bool:
    """Whether the GEMM should expand these weights itself, if each multiplies so many `rows`."""
    is_narrow = all(weight.scales is not None for weight in weights)
    if not (is_narrow and fits_tma(x) and device.architecture.tensor_cores):
        return False
    is_dense = len(weights[0].narrow.shape) == 2
    most = device.architecture.gemm.most_rows_to_expand // _SLOWNESS.get(kind_of(weights[0]), 1)
    is_many = rows > max(most, FEW_ROWS)
    if is_many and (is_dense or weights[0].narrow.is_symmetric):
        return False
    try:
        described(weights)
    except Unsupported:
        return False
    whole_vectors = x.shape[-1] % numbers_in_a_vector(weights[0]) == 0
    return whole_vectors and (x.dtype == torch.bfloat16 or not weights[0].is_mxfp4)
