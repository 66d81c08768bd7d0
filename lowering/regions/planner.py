"""From steps to launches: a pure function of shapes, strides, dtypes, alignment and device."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from torch import Tensor

from fusedk.lowering import ops
from fusedk.lowering.graph.nodes import storage_of
from fusedk.lowering.kernels import attention, cpu, losses, yarn
from fusedk.lowering.kernels.attention import indexer
from fusedk.lowering.kernels.attention.cached import plan_sink_attention
from fusedk.lowering.kernels.attention.paged import plan_paged_attention
from fusedk.lowering.kernels.attention.summary import Summaries, drop_stale
from fusedk.lowering.kernels.cache import writes
from fusedk.lowering.kernels.gemm import (
    einsum,
    gate_training,
    grouped,
    linear,
    plain,
    prenorm,
    scaled,
    scales,
)
from fusedk.lowering.kernels.moe import layers, routing
from fusedk.lowering.kernels.norm import forward
from fusedk.lowering.kernels.pointwise import elementwise, expressions, gate, quantise
from fusedk.lowering.kernels.records import Launch, Step, supported
from fusedk.lowering.kernels.rotary import plans
from fusedk.lowering.ops.definition import Op
from fusedk.lowering.ops.policy import Policy
from fusedk.lowering.regions.dataflow import Dataflow
from fusedk.lowering.regions.fusion import Fusion, fusions_of
from fusedk.lowering.runtime.platform import Device

_ATTENTION = (ops.attention, ops.attention_for_backward, ops.attention_gradients)
Planners = dict[Op[..., Any], Callable[[Step, Device], list[Launch]]]
_INTO_CALLERS_TENSOR: Planners = {
    ops.gapped_gemm: scaled.plan_gapped,
    ops.grouped_gemm: grouped.plan_grouped,
    ops.k_grouped_gemm: grouped.plan_grouped,
    ops.masked_grouped_gemm: grouped.plan_grouped,
    ops.prefix_grouped_gemm: grouped.plan_grouped,
    ops.scaled_einsum: scaled.plan_einsum,
    ops.scaled_gemm: scaled.plan_dense,
    ops.scaled_grouped_gemm: scaled.plan_grouped,
    ops.scaled_k_grouped_gemm: scaled.plan_k_grouped,
    ops.scaled_masked_grouped_gemm: scaled.plan_grouped,
    ops.scaled_prefix_grouped_gemm: scaled.plan_grouped,
}
_PLANNERS: Planners = {
    ops.accumulate_linear: linear.plan_accumulation,
    ops.add: elementwise.plan_elementwise,
    ops.apply_gate: gate.plan_gate,
    ops.cache_append: writes.plan_append,
    ops.cache_roll: writes.plan_roll,
    ops.cache_write: writes.plan_write,
    ops.chosen_linear: layers.plan_chosen_linear,
    ops.claim_slots: lambda step, _: [writes.plan_claims([step])],
    ops.column_major_scales: scales.plan_scales,
    ops.combine_experts: routing.plan_combine,
    ops.cross_entropy: losses.plan_cross_entropy,
    ops.cross_entropy_for_backward: losses.plan_cross_entropy,
    ops.cross_entropy_in_place: losses.plan_cross_entropy,
    ops.einsum: einsum.plan_einsum,
    ops.einsum_into: einsum.plan_einsum,
    ops.embedding: routing.plan_embedding,
    ops.expert_linear: layers.plan_expert_linear,
    ops.experts: layers.plan_experts,
    ops.fill: elementwise.plan_elementwise,
    ops.fused_qkv: yarn.plan_fused_qkv,
    ops.gate_gradients: gate.plan_gate,
    ops.gated_linear: linear.plan_linear,
    ops.gated_linear_for_backward: gate_training.plan_forward,
    ops.gradients_through_gate: gate_training.plan_backward,
    ops.group_products: grouped.plan_grouped,
    ops.indexer_logits: indexer.plan_logits,
    ops.indexer_schedule: indexer.plan_schedule,
    ops.layer_norm: forward.plan_norm,
    ops.linear: linear.plan_linear,
    ops.map_expression: expressions.plan_map,
    ops.multiply: elementwise.plan_elementwise,
    ops.norm_gradients: forward.plan_norm_gradients,
    ops.pack_grouped_scales: scales.plan_scales,
    ops.pack_scales: scales.plan_scales,
    ops.paged_attention: plan_paged_attention,
    ops.paged_indexer_logits: indexer.plan_logits,
    ops.prenorm_product: prenorm.plan_prenorm,
    ops.quantise: quantise.plan_quantise,
    ops.quantise_rows: quantise.plan_quantise,
    ops.reduce_expression: expressions.plan_reduce,
    ops.rms_norm: forward.plan_norm,
    ops.rotary: plans.plan_rotary,
    ops.rotary_cache_write: plans.plan_cache_write,
    ops.rotary_in_place: plans.plan_rotary,
    ops.rotary_pair: plans.plan_rotary,
    ops.routing_metadata: routing.plan_metadata,
    ops.scatter_tokens: routing.plan_scatter,
    ops.sink_attention: plan_sink_attention,
    ops.top_k_routing: routing.plan_top_k,
    ops.yarn_rotate: yarn.plan_rotate,
    ops.scaled_expert_linear: layers.plan_scaled_expert_linear,
    ops.scaled_linear: linear.plan_linear,
    **_INTO_CALLERS_TENSOR,
}
# The ops that compete with a vendor's kernel. Each check raises Unsupported where ours loses.
CONTESTED: dict[Op[..., Any], Callable[[Step, Device], None]] = {
    ops.attention: attention.check_is_faster,
    ops.attention_for_backward: attention.check_is_faster,
    ops.attention_gradients: attention.check_has_16_bits,
    ops.chosen_linear: layers.check_is_faster,
    ops.cross_entropy: losses.check_is_faster,
    ops.cross_entropy_for_backward: losses.check_is_faster,
    ops.einsum: einsum.check_is_faster,
    ops.expert_linear: layers.check_is_faster,
    ops.experts: layers.check_is_faster,
    ops.gated_linear: linear.check_is_faster,
    ops.indexer_logits: indexer.check_is_faster,
    ops.linear: linear.check_is_faster,
    ops.scaled_expert_linear: layers.check_has_fp8_cores,
    ops.scaled_linear: linear.check_is_faster,
}
# The ops that pay for a launch list of their own. Inductor fuses the others better.
ANCHORS = {
    *CONTESTED,
    *_INTO_CALLERS_TENSOR,
    ops.accumulate_linear,
    ops.fused_qkv,
    ops.indexer_schedule,
    ops.pack_grouped_scales,
    ops.paged_attention,
    ops.paged_indexer_logits,
    ops.prenorm_product,
    ops.rotary_cache_write,
    ops.rotary_in_place,
    ops.rotary_pair,
    ops.sink_attention,
    ops.yarn_rotate,
}
# The kernels that copy, sort, summarise or merge for another.
_HELPERS = {
    *("copy_rows", "transpose_tiles", "split_floats", "sum_splits", "yarn_tables"),
    *("quantise_rows", "quantise_tiles"),
    *(
        "band_mask",
        "summarise_mask",
        "transpose_summary",
        "query_terms",
        "merge_attention",
        "schedule_segments",
        "sum_pieces",
    ),
    *("rank_assignments", "scatter_rows", "schedule_groups", "gather_rows"),
    *("decode_blocks", "unpack_scales", "map_expression"),
}


def plan(
    steps: Sequence[Step], outputs: Collection[Tensor], device: Device, policy: Policy
) -> list[Launch]:
    """The launches that do these steps. Results that are not `outputs` may never be stored."""
    device = device.portable() if policy == "portable" else device
    summaries: Summaries = {}
    planners = _planners_for(device, summaries)
    contested = {"cpu": cpu.CONTESTED, "cuda": CONTESTED}.get(device.platform, plain.CONTESTED)
    for step in steps:
        supported(step.op in planners, f"fusedk has no kernel for {step.op.name}")
        supported(not step.reads_what_it_writes(), "an operand shares memory with what is written")
        if policy == "auto" and step.op in contested:
            contested[step.op](step, device)

    flow = Dataflow(steps, outputs)
    fused: dict[Step, Fusion] = {}
    for step in steps:
        for fusion in () if step in fused else fusions_of(step, flow, device):
            fits = all(_fits(launch, device) for launch in fusion.launches)
            if fits and fused.keys().isdisjoint(fusion.steps) and flow.gather(fusion.steps):
                fused |= dict.fromkeys(fusion.steps, fusion)
                break

    launches: list[Launch] = []
    for step in flow.steps:
        fusion = fused.get(step) or Fusion([step], _plan_alone(step, device, planners))
        if step is fusion.steps[0]:
            launches += [replace(launch, steps=fusion.steps) for launch in fusion.launches]
        drop_stale(summaries, step.writes)
    supported(all(_fits(launch, device) for launch in launches), "the tensors are too large")
    if device.dependent_launch:
        _chain(launches)
    return launches


def _fits(launch: Launch, device: Device) -> bool:
    buffers = len(set(map(storage_of, launch.tensors)))
    return buffers <= device.most_buffers and launch.blocks * launch.threads <= device.most_threads


def _planners_for(device: Device, summaries: Summaries) -> Planners:
    """A list's attentions share the summaries of their masks."""
    if device.platform == "cpu":
        return cpu.PLANNERS
    plan_attention = partial(attention.plan_attention, summaries=summaries)
    return _PLANNERS | dict.fromkeys(_ATTENTION, plan_attention)


def _plan_alone(step: Step, device: Device, planners: Planners) -> list[Launch]:
    has_effect = step.op.writes or any(x.numel() for x in step.results)
    return planners[step.op](step, device) if has_effect else []


def main_kernel(launches: Sequence[Launch]) -> str:
    """The kernel that does a step's own work."""
    return min(launches, key=lambda launch: launch.entry in _HELPERS).kernel


def _chain(launches: list[Launch]) -> None:
    """Let each launch start early, unless it would then read what is still being written."""
    in_flight: set[int] = set()
    for index, launch in enumerate(launches):
        early = (storage_of(x) for x in launch.early if x is not None)
        launch.chained = index > 0 and in_flight.isdisjoint(early)
        if launch.waits_first or not launch.chained:
            in_flight.clear()
        operands = {storage for step in launch.steps for storage in step.reads}
        in_flight.update(set(map(storage_of, launch.tensors)) - operands)  # Its temporaries.
        in_flight.update(storage for step in launch.steps for storage in step.writes)
