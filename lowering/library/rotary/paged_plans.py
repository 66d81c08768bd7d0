"""Plans for a paged cache: RoPE into it, and decode attention through a block table."""

from dataclasses import replace
from typing import Any

from torch import Tensor

from fusedk.lowering import ops
from fusedk.lowering.codegen.source import Header
from fusedk.lowering.kernels.attention import decode, scores
from fusedk.lowering.kernels.cache_layouts import (
    Slots,
    head_stride,
    moved_by_vectors,
    page_constants,
    page_strides,
)
from fusedk.lowering.kernels.layouts import VECTOR_BYTES, is_vectorised
from fusedk.lowering.kernels.records import Launch, Step
from fusedk.lowering.kernels.rotary.launch import RopeSegment, Sections, plan_segments
from fusedk.lowering.kernels.table import Kernel, enter
from fusedk.lowering.library.rotary.paged import (
    caches_in,
    paged_attention,
    rotary_cache_write,
    split_heads,
)
from fusedk.lowering.ops.definition import Arguments
from fusedk.lowering.ops.pages import Pages
from fusedk.lowering.ops.rotary_options import RotaryOptions
from fusedk.lowering.oracle.slices import ALL, SLICERS, Results, Slices, attention_boxes, parts_of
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


def plan_cache_write(step: Step, device: Device) -> list[Launch]:
    qkv, table, positions = step["qkv"], step["table"], step["positions"]
    if not len(qkv):
        return []
    keys, values = caches_in(step.arguments)
    query, key, value = split_heads(qkv, keys, values)
    sections = None
    if step["sections"] is not None:
        sections = Sections(positions.T[:, None], step["sections"], step["interleaved"])
        positions = positions[0]
    cos, sin = table.chunk(2, 1)
    rope = RotaryOptions(cos, sin, step["pairing"], table.shape[1], positions=positions)
    heads = RopeSegment(query, None, rope, sections=sections)

    def norm(x: Tensor, weight: Tensor | None) -> Step | None:
        arguments = ops.rms_norm.bind(x, weight, step["eps"])
        return None if weight is None else Step(ops.rms_norm, arguments, None)

    key_slots = Slots.of_pages(keys, step["slots"], step["key_out"])
    value_slots = Slots.of_pages(values, step["slots"], step["value_out"])
    segments = [
        replace(heads, y=step.result, norm=norm(query, step["query_weight"])),
        replace(heads, x=key, slots=key_slots, norm=norm(key, step["key_weight"])),
        replace(heads, x=value, slots=value_slots, takes_rope=False),
    ]
    return [plan_segments(segments, device, rounds_norm=True)]


def _attention_slices(given: Arguments, results: Results) -> Slices:
    query, pages = given["query"], caches_in(given)[0]
    _, page_size, groups, _ = pages.shape
    before_heads = (ALL,) * (2 if pages.cache.ndim == 4 else 1)
    keys = given["block_table"].shape[1] * page_size
    for box, (sequences, group) in attention_boxes(query, groups, keys):
        sliced = parts_of(given, (*before_heads, group), "key_cache", "value_cache")
        sliced |= parts_of(given, box, "query") | parts_of(given, box[1:2], "sinks")
        sliced["block_table"] = given["block_table"][sequences]
        sliced["lengths"] = given["lengths"][sequences] - (query.shape[2] - box[2].stop)
        yield given | sliced, [results[0][box]]


SLICERS[paged_attention] = _attention_slices
enter([rotary_cache_write], Kernel(plan_cache_write, anchors=True))
enter([paged_attention], Kernel(plan_paged_attention, anchors=True))
