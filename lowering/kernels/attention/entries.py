"""The table's entries for attention and its gradients."""

from functools import partial

from fusedk.lowering import ops
from fusedk.lowering.kernels.attention import decode, flash, gradients, scores
from fusedk.lowering.kernels.layouts import fits_tma
from fusedk.lowering.kernels.records import Launch, Step, supported
from fusedk.lowering.kernels.table import Kernel, Stock, enter, with_mma, with_wgmma
from fusedk.lowering.ops.softmax_attention import needs_scores
from fusedk.lowering.runtime.platform import Device

# The decoding kernel takes so many queries in all, or so many speculative ones for each sequence.
_FEW_QUERIES, _DRAFTED = 16, 8
_SHORT = 64  # So few tokens would leave most of a larger tile empty.
_NARROW = 32  # wgmma pads heads of this width to twice that.
_INFERENCE = (ops.attention, ops.attention_with_expression)


def _plan_decode(step: Step, device: Device) -> list[Launch]:
    scores.check_sizes(step)
    return decode.plan_attention(step, device, decode.dense_source(step))


def _decode_cost(step: Step, device: Device) -> float:
    batch, _, queries, _ = step["query"].shape
    # A block shares each key among eight queries or heads, where other kernels take a head each.
    speculative = queries <= _DRAFTED and step["key"].shape[2] > _SHORT
    few = queries == 1 or speculative or batch * queries <= _FEW_QUERIES
    supported(few, "there are too many queries")
    return device.architecture.costs.decode_attention


def _wgmma_cost(step: Step, device: Device) -> float:
    operands = (step[name] for name in ("query", "key", "value"))
    supported(all(map(fits_tma, operands)), "the heads are not 16-bit and aligned")
    costs = device.architecture.costs
    if step.op in _INFERENCE or gradients.fit_in_registers(step):
        return costs.wgmma_attention
    supported(step.op is ops.attention_for_backward, "the heads are too wide")
    return (costs.wgmma_attention + costs.portable_attention) / 2  # With its backward pass.


def _mma_cost(step: Step, device: Device) -> float:
    supported(scores.has_aligned_heads(step), "the heads are not aligned")
    query, costs = step["query"], device.architecture.costs
    widest = scores.widest_head(step)
    if query.itemsize == 4:
        supported(widest <= (128 if step.op in _INFERENCE else 64), "the heads are too wide")
        is_faster = device.allows_tf32 or (step.op in _INFERENCE and widest <= 64)
        return costs.float_attention if is_faster else costs.mma_attention
    if step.op not in _INFERENCE and not gradients.fit_in_registers(step):
        supported(step.op is ops.attention_for_backward, "the heads are too wide")
        return (costs.mma_attention + costs.portable_attention) / 2  # With its backward pass.
    is_narrow = widest <= _NARROW and step.op in _INFERENCE and not scores.is_biased(step)
    is_short = max(query.shape[2], step["key"].shape[2]) <= _SHORT * (1 + is_narrow)
    is_short &= step.op is not ops.attention_gradients or not device.architecture.wgmma
    return costs.short_attention if is_short else costs.mma_attention


def _portable_cost(step: Step, device: Device) -> float:
    return device.architecture.costs.portable_attention


def _stock_cost(step: Step, device: Device) -> float:
    """The cost of stock ops, which write the scores out for what the vendor's kernels lack."""
    # Without tensor cores the portable kernel is slower even than those.
    lacking = step.op is ops.attention_gradients or needs_scores(step.arguments)
    costs = device.architecture.costs
    if step["query"].itemsize == 4:
        return costs.vendor_attention
    is_masked = step["mask"] is not None or scores.is_biased(step)
    vendor = costs.masked_vendor_attention if is_masked else costs.vendor_attention
    return costs.unfused if lacking else vendor


def _cost_if_unaligned(step: Step, device: Device) -> float:
    """The vendor's cost for unaligned heads: it pads them, where ours load single elements."""
    supported(not scores.has_aligned_heads(step), "the heads are aligned")
    return device.architecture.costs.best


_attention = partial(Kernel, anchors=True, stores_anywhere=True)
enter(_INFERENCE, _attention(_plan_decode, _decode_cost))
enter(
    [*_INFERENCE, ops.attention_for_backward],
    _attention(partial(flash.plan_attention, variant="hopper"), _wgmma_cost, with_wgmma),
    _attention(partial(flash.plan_attention, variant="ampere"), _mma_cost, with_mma),
    _attention(partial(flash.plan_attention, variant="portable"), _portable_cost),
    Stock("the vendor's attention is faster for unaligned heads", _cost_if_unaligned),
    Stock("the vendor's attention is faster for these sizes and dtypes", _stock_cost),
)
enter(
    [ops.attention_gradients],
    _attention(partial(gradients.plan_gradients, variant="hopper"), _wgmma_cost, with_wgmma),
    _attention(partial(gradients.plan_gradients, variant="ampere"), _mma_cost, with_mma),
    _attention(partial(gradients.plan_gradients, variant="portable"), _portable_cost),
    Stock("stock ops are faster for float32 gradients", _stock_cost),
)
