"""The ops that may be called directly. docs/ops.md defines them."""

import fusedk.lowering.kernels  # noqa: F401
from fusedk.lowering.ops import (
    attention,
    cache_write,
    einsum,
    gated_linear,
    layer_norm,
    linear,
    rms_norm,
    rotary,
)

__all__ = [
    "attention",
    "cache_write",
    "einsum",
    "gated_linear",
    "layer_norm",
    "linear",
    "rms_norm",
    "rotary",
]
