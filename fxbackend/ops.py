"""The ops that may be called directly. docs/ops.md defines them."""

import fusedk.lowering.regions.dispatch
import fusedk.lowering.training
import fusedk.lowering.tuning.verdicts  # noqa: F401
from fusedk.lowering import library
from fusedk.lowering.kernels.table import load_entries
from fusedk.lowering.library.fp8.gemm import gapped_gemm, scaled_einsum, scaled_gemm
from fusedk.lowering.library.fp8.grouped import (
    scaled_grouped_gemm,
    scaled_k_grouped_gemm,
    scaled_masked_grouped_gemm,
    scaled_prefix_grouped_gemm,
)
from fusedk.lowering.library.fp8.scale_layouts import (
    aligned_size,
    column_major_scales,
    pack_grouped_scales,
    pack_scales,
    transform_scales,
)
from fusedk.lowering.library.indexer.logits import (
    indexer_logits,
    indexer_schedule,
    paged_indexer_logits,
)
from fusedk.lowering.library.prenorm import prenorm_product
from fusedk.lowering.library.rotary.paged import paged_attention, rotary_cache_write
from fusedk.lowering.library.rotary.yarn import fused_qkv, yarn_parameters, yarn_rotate
from fusedk.lowering.library.sink_attention import sink_attention
from fusedk.lowering.ops import (
    accumulate_linear,
    add,
    attention,
    cache_write,
    combine_experts,
    einsum,
    einsum_into,
    embedding,
    expert_linear,
    experts,
    fill,
    gated_linear,
    gemm,
    group_alignment,
    grouped_gemm,
    k_grouped_gemm,
    layer_norm,
    linear,
    linear_attention,
    masked_grouped_gemm,
    multiply,
    prefix_grouped_gemm,
    quantise,
    rms_norm,
    rotary,
    rotary_in_place,
    rotary_pair,
    routing_metadata,
    scatter_tokens,
    top_k_routing,
    vendor_gemm,
)
from fusedk.lowering.runtime.controls import (
    get_compiled_dims,
    get_num_sms,
    get_tc_util,
    initialise,
    set_compiled_dims,
    set_num_sms,
    set_tc_util,
)

load_entries(library)

__all__ = [
    "accumulate_linear",
    "add",
    "aligned_size",
    "attention",
    "cache_write",
    "column_major_scales",
    "combine_experts",
    "einsum",
    "einsum_into",
    "embedding",
    "expert_linear",
    "experts",
    "fill",
    "fused_qkv",
    "gapped_gemm",
    "gated_linear",
    "gemm",
    "get_compiled_dims",
    "get_num_sms",
    "get_tc_util",
    "group_alignment",
    "grouped_gemm",
    "indexer_logits",
    "indexer_schedule",
    "initialise",
    "k_grouped_gemm",
    "layer_norm",
    "linear",
    "linear_attention",
    "masked_grouped_gemm",
    "multiply",
    "pack_grouped_scales",
    "pack_scales",
    "paged_attention",
    "paged_indexer_logits",
    "prefix_grouped_gemm",
    "prenorm_product",
    "quantise",
    "rms_norm",
    "rotary",
    "rotary_cache_write",
    "rotary_in_place",
    "rotary_pair",
    "routing_metadata",
    "scaled_einsum",
    "scaled_gemm",
    "scaled_grouped_gemm",
    "scaled_k_grouped_gemm",
    "scaled_masked_grouped_gemm",
    "scaled_prefix_grouped_gemm",
    "scatter_tokens",
    "set_compiled_dims",
    "set_num_sms",
    "set_tc_util",
    "sink_attention",
    "top_k_routing",
    "transform_scales",
    "vendor_gemm",
    "yarn_parameters",
    "yarn_rotate",
]
