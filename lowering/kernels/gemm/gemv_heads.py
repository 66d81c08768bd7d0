"""The query, key and value projections as one launch, with all that each head then goes through."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from fusedk.lowering import ops
from fusedk.lowering.codegen.source import Constant, Header
from fusedk.lowering.kernels.copies import check_writes_are_apart, slot_params, slot_targets
from fusedk.lowering.kernels.gemm.formats import layer_of
from fusedk.lowering.kernels.gemm.gemv import Epilogue, layer_params, plan_gemv, token_count
from fusedk.lowering.kernels.layouts import ceil_div, strided
from fusedk.lowering.kernels.norm.forward import affine_params, affine_type
from fusedk.lowering.kernels.records import Launch, Step, supported
from fusedk.lowering.kernels.rotary.plans import broadcast_tables, rotation_constants
from fusedk.lowering.ops.turns import Turn
from fusedk.lowering.regions.dataflow import Dataflow
from fusedk.lowering.runtime.platform import Device

MOST_SEGMENTS = 4
_LARGEST_CLUSTER = 8
# What a head may go through, in this order, and the argument by which it enters.
Stages = Sequence[tuple[Any, str]]
NORM_STAGE, ROTARY_STAGE = (ops.rms_norm, "x"), (ops.rotary, "x")
_STAGES: Stages = (NORM_STAGE, ROTARY_STAGE, (ops.cache_write, "values"))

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


def _as_heads(view: Tensor, product: Tensor) -> Tensor | None:
    """A view of a product as [outer token, inner token, head, channel], if it has every token."""
    columns = product.shape[-1]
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
    whole = x.shape[0] * x.shape[1] == token_count(product)
    return x if in_order and apart and whole and last_column < columns else None


def _suits_an_epilogue(step: Step, dtype: torch.dtype) -> bool:
    stored = step["cache"] if step.op is ops.cache_write else step.result
    plain = step.op is not ops.rotary or Turn.of(step.arguments).is_plain
    return plain and stored.dtype == dtype


@dataclass
class Segment:
    """Some heads of one linear layer. Tensors are [outer token, inner token, head, channel]."""

    linear: Step
    source: Tensor  # In the layer's result.
    y: Tensor
    stages: dict[Any, Step] = field(default_factory=dict)
    tables: Sequence[Tensor | None] = (None, None)
    positions: Tensor | None = None

    def follow(self, reader: Step | None, view: Tensor, flow: Dataflow, stages: Stages) -> None:
        """Take in `reader`, and the steps after it, for as long as they work head by head."""
        for op, argument in stages:
            if reader is None or reader.op is not op or reader[argument] is not view:
                continue
            roles = _roles(view, self.y)
            if roles is None or not _suits_an_epilogue(reader, view.dtype):
                return
            self.stages[op] = reader
            if op is ops.cache_write:
                self.y, self.positions = (_arranged(x, roles) for x in slot_targets(reader))
                supported(not self.positions.stride(-1), "the slots lie along the channels")
                return
            if op is ops.rotary:
                self.tables = [_arranged(table, roles) for table in broadcast_tables(reader)]
            self.y = _arranged(reader.result, roles)
            uses = flow.uses(reader.result)
            reader, view = uses[0] if uses is not None and len(uses) == 1 else (None, view)


def segments_of(linear: Step, flow: Dataflow, stages: Stages = _STAGES) -> list[Segment]:
    """A segment for each part of the layer's result that is read, if it has such parts."""
    segments = []
    uses = flow.uses(linear.result) or []
    for reader, view in uses:
        if (heads := _as_heads(view, linear.result)) is None:
            return []
        segments.append(Segment(linear, heads, heads))
        segments[-1].follow(reader, view, flow, stages)
    read_once = sum(view.numel() for _, view in uses) <= linear.result.numel()
    return segments if read_once and any(segment.stages for segment in segments) else []


def _whole(linear: Step, like: Sequence[int]) -> Segment:
    """The layer's result as it is, cut into heads only so that it can share the launch."""
    supported(linear.result.shape[-1] % like[-1] == 0, "the layers' heads differ in width")
    heads = linear.result.view(*like[:2], -1, like[-1])
    return Segment(linear, heads, heads)


def plan_heads(
    linears: Sequence[Step], segments: Sequence[Segment], norm: Step | None, device: Device
) -> Launch:
    """`linears` share their input. Those without `segments` are stored as they are."""
    x = linears[0]["x"]
    like = segments[0].source.shape if segments else (1, token_count(x), 1, 2)
    segments = [
        *segments,
        *(_whole(step, like) for step in linears if all(s.linear is not step for s in segments)),
    ]
    width = like[-1]
    alike = all(s.source.shape[1::2] == (like[1], width) for s in segments)
    supported(alike and width % 2 == 0, "the layers' heads differ in width, or it is odd")
    supported(len(segments) <= MOST_SEGMENTS, "the layers have too many parts")
    check_writes_are_apart([s.stages.get(ops.cache_write) for s in segments])

    def stages(op: Any) -> list[Step]:
        return [s.stages[op] for s in segments if op in s.stages]

    def shared(values: list[Any], default: Any) -> Any:
        supported(all(value == values[0] for value in values), "the heads are treated differently")
        return values[0] if values else default

    norms = stages(ops.rms_norm)
    unrotated = {"ROTATED": 0, "ADJACENT_IN": True, "ADJACENT_OUT": True, "FULL_TABLES": True}
    constants: dict[str, Constant] = {
        "FK_EPILOGUE": Header("portable/few_rows/heads.h"),
        "SEGMENTS": len(segments),
        "HEAD_WIDTH": width,
        "HEAD_NORM": bool(norms),
        "HeadAffine": shared(list(map(affine_type, norms)), affine_type(None)),
        "Position": shared([s["positions"].dtype for s in stages(ops.cache_write)], torch.int64),
        **shared(list(map(rotation_constants, stages(ops.rotary))), unrotated | {"Table": x.dtype}),
    }

    def epilogue(block_pairs: int) -> Epilogue:
        cluster = width // 2 // block_pairs if norms else 1
        if norms:
            fits = cluster <= (_LARGEST_CLUSTER if device.clusters else 1)
            fits &= block_pairs in (8, 16, 32) and cluster * block_pairs == width // 2
            supported(fits, "a normalised head does not fit one cluster")
        blocks, params = 0, []
        for segment in segments:
            params.append(_segment_params(segment, blocks))
            blocks += ceil_div(segment.source.shape[2] * width // 2, block_pairs)
        return Epilogue(
            constants | {"CLUSTER": cluster},
            {"inner_tokens": like[1], "segments": params},
            blocks,
            early=[*(step["bias"] for step in linears), *(step["weight"] for step in norms)],
            cluster=cluster,
        )

    weights = [layer_of(step).weights[0] for step in linears]
    return plan_gemv(x, norm, weights, epilogue, device, width // 2 if norms else 0)


def _segment_params(segment: Segment, first_block: int) -> dict[str, Any]:
    first_row = int(segment.source.storage_offset())
    weight = layer_of(segment.linear).weights[0]
    norm = segment.stages.get(ops.rms_norm)

    def per_head(x: Tensor | None) -> dict[str, Any]:
        names = ("outer_stride", "inner_stride", "head_stride", "step")
        return strided(x, names) | {"data": weight.data if x is None else x}

    return {
        "layer": layer_params(weight, first_row),
        "first_block": first_block,
        "heads": segment.source.shape[2],
        "rows_per_head": segment.source.stride(2),
        "normalised": norm is not None,
        "rotated": ops.rotary in segment.stages,
        "cached": ops.cache_write in segment.stages,
        "affine": affine_params(norm),
        "cos": per_head(segment.tables[0]),
        "sin": per_head(segment.tables[1]),
        "positions": per_head(segment.positions),
        **slot_params(segment.stages.get(ops.cache_write)),
        "y": per_head(segment.y),
    }
