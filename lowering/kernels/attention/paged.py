"""The plan for attention over a paged cache: decode attention with another way to its keys."""

from typing import Any

from fusedk.lowering import ops
from fusedk.lowering.codegen.source import Header
from fusedk.lowering.kernels.attention import decode, scores
from fusedk.lowering.kernels.layouts import VECTOR_BYTES, is_vectorised
from fusedk.lowering.kernels.pages import (
    head_stride,
    moved_by_vectors,
    page_constants,
    page_strides,
)
from fusedk.lowering.kernels.records import Launch, Step
from fusedk.lowering.kernels.table import Kernel, enter
from fusedk.lowering.ops.paged import caches_in
from fusedk.lowering.ops.pages import Pages
from fusedk.lowering.runtime.platform import Device

_NO_WINDOW = 2**63 - 1


def _heads(pages: Pages) -> dict[str, Any]:
    strides = {"head_stride": head_stride(pages), "strides": page_strides(pages)}
    return {"data": pages.cache, **strides, "scale": pages.scale}


def plan_paged_attention(step: Step, device: Device) -> list[Launch]:
    query, table, lengths = step["query"], step["block_table"], step["lengths"]
    keys, values = caches_in(step.arguments)
    pages, page_size, heads, _ = keys.shape
    # The work is split as if each sequence filled its row of the table.
    shape = (len(query), heads, table.shape[1] * page_size)
    dense = (query.new_empty(()).expand(*shape, x.shape[3]) for x in (keys, values))
    options = {name: step[name] for name in ("sinks", "scale", "soft_cap")}
    attention = Step(ops.attention, ops.attention.bind(query, *dense, **options), step.result)
    scores.check_sizes(attention)
    vector = VECTOR_BYTES // query.element_size()
    moved = (query, moved_by_vectors(keys), moved_by_vectors(values))
    source = decode.Source(
        page_constants(keys)
        | {
            "FK_KEYS": Header("portable/attention/paged_keys.h"),
            "PageIndex": table.dtype,
            "Length": lengths.dtype,
        },
        {
            "key": _heads(keys),
            "value": _heads(values),
            "block_table": table,
            "batch_stride": table.stride(0),
            "step": table.stride(1),
            "pages": pages,
            "lengths": {"data": lengths, "step": lengths.stride(0)},
            "window": step["window"] or _NO_WINDOW,
        },
        aligned=values.shape[3] % vector == 0
        and all(x is None or is_vectorised(x, vector) for x in moved),
        early=[lengths],
    )
    return decode.plan_attention(attention, device, source)


enter([ops.paged_attention], Kernel(plan_paged_attention, anchors=True))
