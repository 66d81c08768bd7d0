"""Weights of 8 or 4 bits that the skinny GEMM expands itself: hopper/gemm/narrow_weights.h."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from fusedk.lowering.codegen.source import Constant, Header, Namespace
from fusedk.lowering.kernels.gemm.formats import Weight
from fusedk.lowering.kernels.gemm.gemv import layer_params, numbers_in_a_vector, weight_constants
from fusedk.lowering.kernels.layouts import fits_tma
from fusedk.lowering.runtime.platform import Unsupported


def described(weights: Sequence[Weight]) -> tuple[dict[str, Constant], dict[str, Any]]:
    """The constants and the `NarrowWeights`. With no weights, TMA loads the GEMM's own."""
    if not weights:
        return {"NARROW_WEIGHTS": Header("hopper/gemm/wide_weights.h")}, {"unused": 0}
    of_format = weight_constants(weights)
    of_format |= {"VECTOR": numbers_in_a_vector(weights[0]), "TENSOR_CORES": False}
    header = Header("hopper/gemm/narrow_weights.h")
    return {"NARROW_WEIGHTS": header, "narrow": Namespace(of_format)}, {
        "layers": list(map(layer_params, weights))
    }


def can_expand(x: Tensor, weights: Sequence[Weight]) -> bool:
    if any(weight.scales is None for weight in weights) or not fits_tma(x):
        return False
    try:
        described(weights)
    except Unsupported:
        return False
    return x.shape[-1] % numbers_in_a_vector(weights[0]) == 0
