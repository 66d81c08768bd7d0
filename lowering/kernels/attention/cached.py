"""The plan for attention with sinks over an interleaved cache: plain attention on a part of it."""

from typing import Any

import torch

from fusedk.lowering import ops
from fusedk.lowering.kernels import table
from fusedk.lowering.kernels.layouts import VECTOR_BYTES, ceil_div
from fusedk.lowering.kernels.records import Launch, Step
from fusedk.lowering.kernels.table import Kernel, enter
from fusedk.lowering.ops.softmax_attention import cached_heads
from fusedk.lowering.runtime.platform import Device

_THREADS = 256


def plan_sink_attention(step: Step, device: Device) -> list[Launch]:
    query, key, value = cached_heads(step["query"], step["cache"], step["past"], step["window"])
    heads, queries, keys = *query.shape[1:3], key.shape[2]
    window = min(step["window"] or keys, keys)
    causal = queries == keys == window
    launches, mask = [], None
    if queries > 1 and not causal:
        padded = ceil_div(keys, VECTOR_BYTES) * VECTOR_BYTES
        mask = query.new_empty(queries, padded, dtype=torch.bool)[:, :keys]
        params: dict[str, Any] = {"mask": mask, "row_words": padded // 4}
        params |= {"queries": queries, "keys": keys, "window": window}
        blocks = ceil_div(queries * padded // 4, _THREADS)
        launches = [
            Launch(
                "portable/band_mask",
                {"THREADS": _THREADS},
                params,
                blocks,
                _THREADS,
                auxiliary=True,
            )
        ]
    options = {"sinks": step["sinks"], "scale": step["scale"], "causal": causal}
    result = step.result.view(1, queries, heads, -1).transpose(1, 2)
    attention = Step(ops.attention, ops.attention.bind(query, key, value, mask, **options), result)
    return [*launches, *table.plan(attention, device)]


enter([ops.sink_attention], Kernel(plan_sink_attention, anchors=True))
