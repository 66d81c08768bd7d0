"""The ops that may be called directly. docs/ops.md defines them."""

import fusedk.lowering.kernels  # noqa: F401
from fusedk.lowering.ops import (
    attention,
    cache_write,
    einsum,
    einsum_into,
    gated_linear,
    gemm,
    layer_norm,
    linear,
    rms_norm,
    rotary,
    vendor_gemm,
)

__all__ = [
    "attention",
    "cache_write",
    "einsum",
    "einsum_into",
    "gated_linear",
    "gemm",
    "layer_norm",
    "linear",
    "rms_norm",
    "rotary",
    "vendor_gemm",
]
