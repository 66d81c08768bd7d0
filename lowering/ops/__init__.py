"""What each op means, in plain PyTorch. Ops know no device."""

from fusedk.lowering.ops.cache import cache_append, cache_roll, cache_write, claim_slots
from fusedk.lowering.ops.contraction import einsum
from fusedk.lowering.ops.norm import layer_norm, rms_norm
from fusedk.lowering.ops.products import gated_linear, linear
from fusedk.lowering.ops.rotation import rotary
from fusedk.lowering.ops.softmax_attention import attention

__all__ = [
    "attention",
    "cache_append",
    "cache_roll",
    "cache_write",
    "claim_slots",
    "einsum",
    "gated_linear",
    "layer_norm",
    "linear",
    "rms_norm",
    "rotary",
]
