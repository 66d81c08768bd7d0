"""The query, key and value projections as one GEMV, with the heads' norm, RoPE and cache write."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fusedk.lowering import ops
from fusedk.lowering.codegen.source import Constant, Header
from fusedk.lowering.kernels.cache_layouts import check_writes_are_apart, slot_params
from fusedk.lowering.kernels.gemm import adapters
from fusedk.lowering.kernels.gemm.formats import layer_of
from fusedk.lowering.kernels.gemm.gemv import Output, plan_gemv
from fusedk.lowering.kernels.gemm.gemv_columns import plan_columns
from fusedk.lowering.kernels.gemm.gemv_input import Input
from fusedk.lowering.kernels.gemm.head_segments import HeadSegment
from fusedk.lowering.kernels.gemm.weight_rows import layer_params
from fusedk.lowering.kernels.layouts import VECTOR_BYTES, strided, token_count, viewed_as_matrix
from fusedk.lowering.kernels.norm.affine import affine_params, affine_type
from fusedk.lowering.kernels.records import Launch, Step, supported
from fusedk.lowering.kernels.rotary.plans import rotation_constants
from fusedk.lowering.runtime.platform import Device
from fusedk.lowering.shapes import ceil_div

MOST_SEGMENTS = 4
_LARGEST_CLUSTER = 8


def _whole(linear: Step, like: Sequence[int]) -> HeadSegment:
    """The layer's result as it is, cut into heads only so that it can share the launch."""
    supported(linear.result.shape[-1] % like[-1] == 0, "the layers' heads differ in width")
    shape = (*like[:2], linear.result.shape[-1] // like[-1], like[-1])
    y = viewed_as_matrix(linear.result, "the result").view(shape)
    # The source serves only to tell which rows of the weight each head has.
    return HeadSegment(linear, y.new_empty(shape), y)


def plan_heads(
    linears: Sequence[Step], segments: Sequence[HeadSegment], given: Input, device: Device
) -> Launch:
    """Plan one GEMV for `linears` with one input. Those without `segments` are only stored."""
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
    of_adapters, terms = adapters.described(list(map(_adapters_of, segments)))
    unrotated = {"ROTATED": 0, "ADJACENT_IN": True, "ADJACENT_OUT": True, "FULL_TABLES": True}
    constants: dict[str, Constant] = {
        "FK_EPILOGUE": Header("portable/few_rows/heads.h"),
        "SEGMENTS": len(segments),
        **of_adapters,
        "HEAD_WIDTH": width,
        "HEAD_NORM": bool(norms),
        "HeadAffine": shared(list(map(affine_type, norms)), affine_type(None)),
        "Position": shared([s["positions"].dtype for s in stages(ops.cache_write)], torch.int64),
        **shared(list(map(rotation_constants, stages(ops.rotary))), unrotated | {"Table": x.dtype}),
    }

    def epilogue(block_pairs: int) -> Output:
        cluster = width // 2 // block_pairs if norms else 1
        if norms:
            fits = cluster <= (_LARGEST_CLUSTER if device.architecture.clusters else 1)
            fits &= block_pairs in (8, 16, 32) and cluster * block_pairs == width // 2
            supported(fits, "a normalised head does not fit one cluster")
        blocks, params = 0, []
        for segment, own in zip(segments, terms, strict=True):
            params.append(_segment_params(segment, own, blocks))
            blocks += ceil_div(segment.source.shape[2] * width // 2, block_pairs)
        return Output(
            constants | {"CLUSTER": cluster},
            {"inner_tokens": like[1], "segments": params},
            blocks,
            early=[*(step["bias"] for step in linears), *(step["weight"] for step in norms)],
            cluster=cluster,
        )

    weights = [layer_of(step).weights[0] for step in linears]
    if not weights[0].is_transposed:
        return plan_gemv(given, weights, epilogue, device, width // 2 if norms else 0)
    # A thread loads a vector of neighbouring columns, which must lie in one head.
    starts = (n for s in segments for n in (width, s.source.stride(2), s.source.storage_offset()))
    in_vectors = all(n * weights[0].data.itemsize % VECTOR_BYTES == 0 for n in starts)
    supported(in_vectors and constants["ADJACENT_IN"] and not norms, "a head's pairs lie apart")
    return plan_columns(given, weights, epilogue, device, neighbours=True)


def _adapters_of(segment: HeadSegment) -> adapters.Adapters:
    outputs = slice(int(segment.source.storage_offset()), None)
    return adapters.for_outputs(layer_of(segment.linear).weights[0].adapters, outputs)


def _segment_params(
    segment: HeadSegment, terms: dict[str, Any], first_block: int
) -> dict[str, Any]:
    first_row = int(segment.source.storage_offset())
    weight = layer_of(segment.linear).weights[0]
    norm = segment.stages.get(ops.rms_norm)

    def per_head(x: Tensor | None) -> dict[str, Any]:
        names = ("outer_stride", "inner_stride", "head_stride", "step")
        return strided(x, names) | {"data": weight.data if x is None else x}

    return {
        "layer": layer_params(weight, first_row),
        "adapters": terms,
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
