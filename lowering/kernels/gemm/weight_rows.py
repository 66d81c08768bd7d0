"""Describing a weight's format and its rows to the headers in portable/few_rows."""

import struct
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fusedk.lowering.codegen.source import Constant, Function, Header
from fusedk.lowering.kernels.gemm.formats import WHOLE, Weight, bias_dtype, extents_of, shared
from fusedk.lowering.kernels.layouts import VECTOR_BYTES
from fusedk.lowering.kernels.records import supported
from fusedk.lowering.ops.codebooks import CODEBOOKS
from fusedk.lowering.ops.narrow_weights import HIGH_FIRST, TILE_ROWS, NarrowWeight
from fusedk.lowering.shapes import same_strides
from fusedk.lowering.torch_internals import storage_of


def layer_params(weight: Weight, first_row: int = 0) -> dict[str, Any]:
    """The `Layer` of portable/few_rows/layer.h."""
    matrix, bias = weight.matrix, weight.bias
    _, scales, zeros, outer_scales, scale_codes, scale_offset = weight.tensors
    if scales is not None:
        _check_scales(weight.narrow)
    if first_row:
        supported(scales is None or weight.narrow.is_by_rows, "its parts are packed together")
        matrix, bias = matrix[first_row:], None if bias is None else bias[first_row:]
    if first_row and scales is not None and (rows := extents_of(weight.narrow)[0]) != WHOLE:
        supported(first_row % rows == 0, "a part starts inside a block of scales")
        scales, zeros = (None if x is None else x[first_row // rows :] for x in (scales, zeros))
    return {
        "weight": matrix,
        "row_stride": matrix.stride(-2),
        "bias": bias,
        "bias_stride": 0 if bias is None else bias.stride(-1),
        "scales": scales,
        "zeros": zeros,
        "scale_stride": 0 if scales is None else scales.stride(-2),
        "scale_step": 0 if scales is None else scales.stride(-1),
        "outer": {"scales": outer_scales, "codes": scale_codes, "offset": scale_offset},
    }


def _check_scales(weight: NarrowWeight) -> None:
    scales, zeros = weight.scales, weight.zeros
    supported(zeros is None or same_strides(zeros, scales), "the zeros lie unlike the scales")
    in_rows = scales.stride(-1) == 1 or scales.shape[-1] == 1
    supported(in_rows or weight.packing == "tiles", "a row's scales are strided")
    if weight.scale_codes is not None:
        tables = scales, weight.outer_scales, weight.scale_codes
        dense = all(x is None or x.is_contiguous() for x in tables) and scales.numel() < 2**31
        supported(dense, "the quantised scales are strided")


def kind_of(weight: Weight) -> str:
    """Which of the headers reads the weight."""
    if weight.scales is None:
        return "plain"
    narrow = weight.narrow
    if narrow.packing in (*CODEBOOKS, "tiles"):
        return "tiled" if narrow.packing == "tiles" else "codebook"
    return "mxfp4" if narrow.is_mxfp4 else "byte" if narrow.is_symmetric else "integer"


def numbers_in_a_vector(weight: Weight) -> int:
    bits = 8 * weight.data.itemsize if weight.scales is None else weight.narrow.bits
    return 8 * VECTOR_BYTES // bits


def _codebook(packing: str | None) -> Function:
    """Write a codebook's lookup in masks: platforms spell constant arrays differently."""
    # A chain of conditionals would branch.
    numbers = struct.unpack("16I", struct.pack("16f", *CODEBOOKS[packing]))
    masked = (f"((0u - (code == {code})) & {bits:#x}u)" for code, bits in enumerate(numbers))
    body = (f"return bits_as_float({' | '.join(masked)});",)
    return Function("float", "int code", body, "portable/narrow.h")


def _format(weight: Weight) -> dict[str, Constant]:
    narrow = None if weight.scales is None else weight.narrow
    rows, depth = extents_of(narrow) if narrow else (WHOLE, WHOLE)
    kind = kind_of(weight)
    least = numbers_in_a_vector(weight) // (2 if kind == "codebook" else 1)
    supported(depth >= least, f"a scale serves under {least} weights")
    constants: dict[str, Constant] = {
        "FK_WEIGHTS": Header(f"portable/few_rows/{kind}_weights.h"),
        "W": weight.matrix.dtype,
        "Format": weight.data.dtype,
        "Scale": narrow.scales.dtype if narrow else torch.float32,
        "Zero": narrow.zeros.dtype if narrow and narrow.zeros is not None else torch.float32,
        "SCALE_ROWS": rows,
        "SCALE_K": depth,
        "TILE_ROWS": TILE_ROWS if kind == "tiled" else 1,
    }
    if narrow is None or kind in ("mxfp4", "byte"):
        return constants
    if kind == "codebook":
        return constants | {
            "HIGH_FIRST": narrow.packing in HIGH_FIRST,
            "OUTER_SCALES": narrow.outer_scales is not None,
            "CODED_SCALES": narrow.scale_codes is not None,
            "codebook": _codebook(narrow.packing),
        }
    is_float = narrow.zeros is None or narrow.zeros.is_floating_point()
    supported(is_float or kind != "tiled", "the tiles' zeros are integers")
    return constants | {
        "HIGH_FIRST": narrow.packing in HIGH_FIRST,
        "ZERO_POINT": narrow.zero_point,
        "HAS_ZEROS": narrow.zeros is not None,
        "ADDS_ZEROS": narrow.adds_zeros,
        **({"ZIPPED": _are_zipped(narrow.scales, narrow.zeros)} if kind == "tiled" else {}),
    }


def _are_zipped(scales: Tensor, zeros: Tensor | None) -> bool:
    """Whether one word holds each bfloat16 scale and its zero, as in torchao."""
    if zeros is None or not (scales.dtype == zeros.dtype == torch.bfloat16):
        return False
    follows = zeros.storage_offset() == scales.storage_offset() + 1
    is_aligned = not any(n % 2 for n in (scales.storage_offset(), *scales.stride()))
    return storage_of(scales) == storage_of(zeros) and follows and is_aligned


def weight_constants(weights: Sequence[Weight]) -> dict[str, Constant]:
    biases: dict[str, Constant] = {"Bias": bias_dtype(weight.bias for weight in weights)}
    return shared(map(_format, weights), "how their weights are stored") | biases
