"""What each op means, in plain PyTorch, and its fastest spelling in stock ops."""

from fusedk.lowering.ops import onednn, vendor  # noqa: F401  They give ops their stock spellings.
from fusedk.lowering.ops.attention_gradients import attention_for_backward, attention_gradients
from fusedk.lowering.ops.cache import cache_append, cache_roll, cache_write, claim_slots
from fusedk.lowering.ops.concatenation import concatenate
from fusedk.lowering.ops.contraction import einsum
from fusedk.lowering.ops.convolution import convolution_step, short_convolution
from fusedk.lowering.ops.dense import einsum_into, gemm, vendor_gemm
from fusedk.lowering.ops.elementwise import add, fill, multiply
from fusedk.lowering.ops.expert_choice import choose_experts
from fusedk.lowering.ops.expressions import map_expression, reduce_expression
from fusedk.lowering.ops.gates import (
    apply_gate,
    gate_gradients,
    gated_linear_for_backward,
    gradients_through_gate,
)
from fusedk.lowering.ops.grouped import (
    group_alignment,
    group_products,
    grouped_gemm,
    k_grouped_gemm,
    masked_grouped_gemm,
    prefix_grouped_gemm,
)
from fusedk.lowering.ops.latent_attention import latent_attention
from fusedk.lowering.ops.linear_loss import cross_entropy_in_chunks, linear_cross_entropy
from fusedk.lowering.ops.lookup import embedding
from fusedk.lowering.ops.losses import (
    cross_entropy,
    cross_entropy_for_backward,
    cross_entropy_in_place,
)
from fusedk.lowering.ops.low_rank import add_low_rank, project_down
from fusedk.lowering.ops.mixture import chosen_linear, expert_linear, experts
from fusedk.lowering.ops.norm import layer_norm, norm_gradient, norm_weight_gradients, rms_norm
from fusedk.lowering.ops.padded_routes import pad_routes, sum_picked_rows
from fusedk.lowering.ops.products import accumulate_linear, gated_linear, gated_mlp, linear
from fusedk.lowering.ops.quantisation import quantise, quantise_rows
from fusedk.lowering.ops.recurrence import linear_attention
from fusedk.lowering.ops.recurrence_gradients import linear_attention_gradients
from fusedk.lowering.ops.recurrence_step import linear_attention_step
from fusedk.lowering.ops.rotation import rotary, rotary_in_place, rotary_pair
from fusedk.lowering.ops.routing import (
    combine_experts,
    routing_metadata,
    scatter_tokens,
    top_k_routing,
)
from fusedk.lowering.ops.scaled_layers import expand_weight, scaled_expert_linear, scaled_linear
from fusedk.lowering.ops.softmax_attention import (
    attention,
    attention_with_dropout,
    attention_with_expression,
)

__all__ = [
    "accumulate_linear",
    "add",
    "add_low_rank",
    "apply_gate",
    "attention",
    "attention_for_backward",
    "attention_gradients",
    "attention_with_dropout",
    "attention_with_expression",
    "cache_append",
    "cache_roll",
    "cache_write",
    "choose_experts",
    "chosen_linear",
    "claim_slots",
    "combine_experts",
    "concatenate",
    "convolution_step",
    "cross_entropy",
    "cross_entropy_for_backward",
    "cross_entropy_in_chunks",
    "cross_entropy_in_place",
    "einsum",
    "einsum_into",
    "embedding",
    "expand_weight",
    "expert_linear",
    "experts",
    "fill",
    "gate_gradients",
    "gated_linear",
    "gated_linear_for_backward",
    "gated_mlp",
    "gemm",
    "gradients_through_gate",
    "group_alignment",
    "group_products",
    "grouped_gemm",
    "k_grouped_gemm",
    "latent_attention",
    "layer_norm",
    "linear",
    "linear_attention",
    "linear_attention_gradients",
    "linear_attention_step",
    "linear_cross_entropy",
    "map_expression",
    "masked_grouped_gemm",
    "multiply",
    "norm_gradient",
    "norm_weight_gradients",
    "pad_routes",
    "prefix_grouped_gemm",
    "project_down",
    "quantise",
    "quantise_rows",
    "reduce_expression",
    "rms_norm",
    "rotary",
    "rotary_in_place",
    "rotary_pair",
    "routing_metadata",
    "scaled_expert_linear",
    "scaled_linear",
    "scatter_tokens",
    "short_convolution",
    "sum_picked_rows",
    "top_k_routing",
    "vendor_gemm",
]
