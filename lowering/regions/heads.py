"""Following each head of a projection through its norm, its rotation and its cache write."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fusedk.lowering import ops
from fusedk.lowering.kernels.cache_layouts import slot_targets
from fusedk.lowering.kernels.gemm.head_segments import HeadSegment
from fusedk.lowering.kernels.layouts import token_count
from fusedk.lowering.kernels.records import Step, supported
from fusedk.lowering.kernels.rotary.plans import broadcast_tables
from fusedk.lowering.ops.rotary_options import RotaryOptions
from fusedk.lowering.regions.dataflow import Dataflow

# What a head may go through, in this order, and the argument by which it enters.
Stages = Sequence[tuple[Any, str]]
NORM_STAGE, ROTARY_STAGE = (ops.rms_norm, "x"), (ops.rotary, "x")
ALL_STAGES: Stages = (NORM_STAGE, ROTARY_STAGE, (ops.cache_write, "values"))

# The axes of a tensor that count outer tokens, inner tokens and heads. None where there is one.
Roles = tuple[int | None, int | None, int | None]


def _arranged(x: Tensor, roles: Roles) -> Tensor:
    """`x` as [outer token, inner token, head, channel]."""
    sizes = [1 if axis is None else x.shape[axis] for axis in roles]
    strides = [0 if axis is None else x.stride(axis) for axis in roles]
    return x.as_strided([*sizes, x.shape[-1]], [*strides, x.stride(-1)])


def _roles(view: Tensor, heads: Tensor) -> Roles | None:
    """How `view` has permuted `heads`, if that is all it has done."""
    steps = list(zip(view.shape[:-1], view.stride(), strict=False))
    wanted = list(zip(heads.shape[:-1], heads.stride(), strict=False))
    alike = (view.numel(), view.storage_offset(), view.shape[-1:], view.stride()[-1:]) == (
        (heads.numel(), heads.storage_offset(), heads.shape[-1:], heads.stride()[-1:])
    )
    if not alike or any(step[0] > 1 and step not in steps for step in wanted):
        return None
    outer, inner, head = (steps.index(step) if step[0] > 1 else None for step in wanted)
    return outer, inner, head


def _as_heads(view: Tensor, gemm: Tensor) -> Tensor | None:
    """A GEMM's view as [outer token, inner token, head, channel], if it has all tokens."""
    columns = gemm.shape[-1]
    axes = sorted((a for a in range(view.ndim - 1) if view.shape[a] > 1), key=view.stride)[::-1]
    tokens = [axis for axis in axes if view.stride(axis) >= columns]
    heads = axes[len(tokens) :]
    if not view.ndim or view.stride(-1) != 1 or len(tokens) > 2 or len(heads) > 1:
        return None
    outer, inner = [None, None, *tokens][-2:]
    x = _arranged(view, (outer, inner, heads[0] if heads else None))
    in_order = (inner is None or x.stride(1) == columns) and (
        outer is None or x.stride(0) == x.shape[1] * columns
    )
    last_column = x.storage_offset() + (x.shape[2] - 1) * x.stride(2) + x.shape[3] - 1
    apart = x.shape[2] == 1 or x.stride(2) >= x.shape[3]
    whole = x.shape[0] * x.shape[1] == token_count(gemm)
    return x if in_order and apart and whole and last_column < columns else None


def _suits_an_epilogue(step: Step, dtype: torch.dtype) -> bool:
    stored = step["cache"] if step.op is ops.cache_write else step.result
    plain = step.op is not ops.rotary or RotaryOptions.of(step.arguments).is_plain
    return plain and not step.merged and stored.dtype == dtype


def _follow(
    segment: HeadSegment, reader: Step | None, view: Tensor, flow: Dataflow, stages: Stages
) -> None:
    """Take in `reader`, and the steps after it, for as long as they work head by head."""
    for op, argument in stages:
        if reader is None or reader.op is not op or reader[argument] is not view:
            continue
        roles = _roles(view, segment.y)
        if roles is None or not _suits_an_epilogue(reader, view.dtype):
            return
        segment.stages[op] = reader
        if op is ops.cache_write:
            segment.y, segment.positions = (_arranged(x, roles) for x in slot_targets(reader))
            supported(not segment.positions.stride(-1), "the slots lie along the channels")
            return
        if op is ops.rotary:
            segment.tables = [_arranged(table, roles) for table in broadcast_tables(reader)]
        segment.y = _arranged(reader.result, roles)
        uses = flow.uses(reader.result)
        reader, view = uses[0] if uses is not None and len(uses) == 1 else (None, view)


def segments_of(linear: Step, flow: Dataflow, stages: Stages = ALL_STAGES) -> list[HeadSegment]:
    """A segment for each part of the layer's result that is read, if it has such parts."""
    segments = []
    uses = flow.uses(linear.result) or []
    for reader, view in uses:
        if (heads := _as_heads(view, linear.result)) is None:
            return []
        segments.append(HeadSegment(linear, heads, heads))
        _follow(segments[-1], reader, view, flow, stages)
    read_once = sum(view.numel() for _, view in uses) <= linear.result.numel()
    return segments if read_once and any(segment.stages for segment in segments) else []
