"""What each op means, in plain PyTorch. Ops know no device."""

from fusedk.lowering.ops.cache import cache_append, cache_roll, cache_write, claim_slots
from fusedk.lowering.ops.contraction import einsum
from fusedk.lowering.ops.dense import einsum_into, gemm, vendor_gemm
from fusedk.lowering.ops.norm import add, layer_norm, rms_norm
from fusedk.lowering.ops.products import gated_linear, linear
from fusedk.lowering.ops.rotation import rotary
from fusedk.lowering.ops.softmax_attention import attention, attention_for_backward

__all__ = [
    "add",
    "attention",
    "attention_for_backward",
    "cache_append",
    "cache_roll",
    "cache_write",
    "claim_slots",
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
