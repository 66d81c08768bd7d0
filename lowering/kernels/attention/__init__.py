"""Which attention kernel: one that splits the keys for few queries, or flash attention."""

from fusedk.lowering import ops
from fusedk.lowering.kernels.attention import decode, flash, gradients, scores
from fusedk.lowering.kernels.attention.summary import Summaries
from fusedk.lowering.kernels.records import Launch, Step, supported
from fusedk.lowering.ops.softmax_attention import needs_scores
from fusedk.lowering.runtime.platform import Device

_FEW_QUERIES = 16
_WIDEST = 256


def _has_few_queries(step: Step) -> bool:
    batch, _, queries, _ = step["query"].shape
    return step.op is ops.attention and (queries == 1 or batch * queries <= _FEW_QUERIES)


def check_sizes(step: Step) -> None:
    heads, queries, key_width = step["query"].shape[1:]
    keys, value_width = step["value"].shape[2:]
    supported(max(key_width, value_width) <= _WIDEST, f"heads are over {_WIDEST} wide")
    supported(keys > 0 and max(keys, heads * queries) < 2**30, "there are no keys, or too many")
    supported(step.results[0].numel(), "its tensors are empty")


def plan_attention(step: Step, device: Device, summaries: Summaries) -> list[Launch]:
    check_sizes(step)
    if _has_few_queries(step):
        return decode.plan_attention(step, device, decode.dense_source(step))
    if step.op is ops.attention_gradients:
        return gradients.plan_gradients(step, device, summaries)
    return flash.plan_attention(step, device, summaries)


def check_is_faster(step: Step, device: Device) -> None:
    supported(
        scores.has_aligned_heads(step), "the vendor's attention is faster for unaligned heads"
    )
    kernel = gradients if step.op is ops.attention_for_backward else flash
    supported(
        _has_few_queries(step)
        or kernel.suits_warpgroups(step, device)
        or (needs_scores(step.arguments) and step["query"].element_size() == 2),
        "the vendor's attention is faster, but for few queries or 16-bit ones on Hopper",
    )


def check_has_16_bits(step: Step, device: Device) -> None:
    """For the gradients. Where sizes depend on the data, no forward pass has vouched for them."""
    supported(step["query"].element_size() == 2, "stock ops are faster for float32 gradients")
