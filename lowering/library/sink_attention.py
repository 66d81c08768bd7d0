"""Attention with sinks over an interleaved cache, which is plain attention on a part of it."""

from typing import Any

import torch
from torch import Tensor

from fusedk.lowering import ops
from fusedk.lowering.checks import expect, expect_tensor
from fusedk.lowering.kernels import table
from fusedk.lowering.kernels.layouts import VECTOR_BYTES
from fusedk.lowering.kernels.records import Launch, Step
from fusedk.lowering.kernels.table import Kernel, enter
from fusedk.lowering.ops.definition import Arguments, op
from fusedk.lowering.ops.softmax_attention import attention, attention_layout
from fusedk.lowering.oracle.slices import SLICERS, Results, Slices, attention_boxes, parts_of
from fusedk.lowering.runtime.platform import Device
from fusedk.lowering.shapes import ceil_div


def _cached_layout(
    query: Tensor, cache: Tensor, sinks: Tensor | None, past: int, window: int, **_: Any
) -> Tensor:
    expect_tensor("query", query, ["tokens", "heads", "width"])
    tokens, heads, width = query.shape
    expect_tensor("cache", cache, ["heads", "slots", 2, width], [query.dtype])
    expect(past >= 0 and window >= 0, f"past is {past} and window {window}, expected 0 or more")
    end = past + tokens
    expect(end <= cache.shape[1], f"the queries end at slot {end}, but cache has {cache.shape[1]}")
    attention_layout(*cached_heads(query, cache, past, 0), None, None, sinks, None)
    return query.new_empty(tokens, heads * width)


def cached_heads(
    query: Tensor, cache: Tensor, past: int, window: int
) -> tuple[Tensor, Tensor, Tensor]:
    """The queries, and the keys and values that any of them sees, as `attention` takes them."""
    first = max(0, past - window + 1) if window else 0
    seen = cache[None, :, first : past + query.shape[0]]
    return query.transpose(0, 1)[None], seen[:, :, :, 0], seen[:, :, :, 1]


@op(_cached_layout)
def sink_attention(
    query: Tensor,
    cache: Tensor,
    sinks: Tensor | None,
    past: int,
    window: int = 0,
    scale: float | None = None,
) -> Tensor:
    """Causal attention with sinks, over the cache that `fused_qkv` fills.

    The result is `[tokens, heads * width]`.

    - `query`: `[tokens, heads, width]`. These tokens follow `past` others, and all are in the
      cache.
    - `window`: each query sees the last `window` keys up to its own, or with 0 all of them.
    """
    heads = cached_heads(query, cache, past, window)
    tokens, keys = query.shape[0], heads[1].shape[2]
    mask = query.new_ones(tokens, keys, dtype=torch.bool).tril(keys - tokens)
    mask = mask.triu(keys - tokens - window + 1) if window else mask
    result = attention.reference(*heads, mask, sinks=sinks, scale=scale)
    return result[0].transpose(0, 1).flatten(1)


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
    plain = Step(ops.attention, ops.attention.bind(query, key, value, mask, **options), result)
    return [*launches, *table.plan(plain, device)]


enter([sink_attention], Kernel(plan_sink_attention, anchors=True))


def _slices(given: Arguments, results: Results) -> Slices:
    query, cache, past = given["query"], given["cache"], given["past"]
    result = results[0].unflatten(1, query.shape[1:])
    heads_first = query.transpose(0, 1)[None]
    for (_, heads, rows), (_, group) in attention_boxes(heads_first, len(cache), cache.shape[1]):
        sliced = {"query": query[rows, heads], "cache": cache[group], "past": past + rows.start}
        yield given | sliced | parts_of(given, (heads,), "sinks"), [result[rows, heads].flatten(1)]


SLICERS[sink_attention] = _slices
