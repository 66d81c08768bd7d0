"""The chunked loss as launches: for each chunk its logits, their loss, and the two gradients.

A large one first moves the tokens that count to the front, and its GEMMs stop after those.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Literal

import torch
from torch import Tensor

from fusedk.lowering import ops
from fusedk.lowering.expression.ir import IDENTITY
from fusedk.lowering.kernels import table
from fusedk.lowering.kernels.epilogue import Epilogue
from fusedk.lowering.kernels.gemm.problem import Bound, Gemm, as_matrices
from fusedk.lowering.kernels.layouts import fits_tma, strided
from fusedk.lowering.kernels.loss.cross_entropy import plan_cross_entropy
from fusedk.lowering.kernels.moe.routing import plan_picked_rows
from fusedk.lowering.kernels.records import Launch, Step, supported
from fusedk.lowering.kernels.table import Kernel, enter, with_wgmma
from fusedk.lowering.ops.linear_loss import chunk_rows, gain_for, room_for_logits, sums_in_float32
from fusedk.lowering.runtime.platform import Device
from fusedk.lowering.shapes import ceil_div

_MOST_CHUNKS = 64
_OPTIONS = ("ignore_index", "smoothing", "scale", "cap")
# From this many tokens and classes on, moving the tokens costs under 2% where none is ignored. The
# weight's gradient must also have tiles enough without split-K.
_LEAST_TOKENS, _LEAST_CLASSES, _LEAST_WEIGHTS = 1024, 2**14, 2**21
_THREADS = 1024


@dataclass(frozen=True)
class _Compacted:
    """The results of portable/compact_labels.cu."""

    labels: Tensor
    sources: Tensor
    places: Tensor
    counts: Tensor


def _skips_ignored(step: Step) -> bool:
    """Whether to compact the tokens first, so that the GEMMs skip those that are ignored."""
    _, of_weight, of_bias = step["wanted"]
    weight = step["weight"]
    is_large = len(weight) >= _LEAST_CLASSES and weight.numel() >= _LEAST_WEIGHTS
    return is_large and len(step["x"]) >= _LEAST_TOKENS and (of_weight or not of_bias)


def _compact(step: Step, rows: int) -> tuple[Launch, _Compacted]:
    labels = step["labels"]
    tokens, chunks = len(labels), ceil_div(len(labels), rows)
    tables = (labels.new_empty(n, dtype=torch.int32) for n in (tokens, tokens, chunks))
    found = _Compacted(labels.new_empty(tokens), *tables)
    params = {
        "labels": strided(labels, ["step"]),
        "compact": found.labels,
        "sources": found.sources,
        "places": found.places,
        "counts": found.counts,
        "tokens": tokens,
        "ignore_index": step["ignore_index"],
        "chunks": chunks,
        "chunk_rows": rows,
    }
    return Launch("portable/compact_labels", {"THREADS": _THREADS}, params, 1, _THREADS), found


def _gemm(
    a: Tensor, b: Tensor, y: Tensor, bounded: Literal["rows", "depth"], count: Tensor | None
) -> Gemm:
    bound = None if count is None else Bound(bounded, count)
    return Gemm(as_matrices(a), [as_matrices(b)], [as_matrices(y)], bound=bound)


def _sum(terms: Tensor, total: Tensor) -> Step:
    given = IDENTITY.serialised(), [terms], total.dtype, "sum", [0], False
    return Step(ops.reduce_expression, ops.reduce_expression.bind(*given), total)


def _loss(step: Step, logits: Tensor, labels: Tensor, losses: Tensor) -> Step:
    options = [step[name] for name in _OPTIONS]
    if not any(step["wanted"]):
        return Step(ops.cross_entropy, ops.cross_entropy.bind(logits, labels, *options), losses)
    gain, op = gain_for(logits.dtype, step["scale"], step["cap"]), ops.cross_entropy_in_place
    return Step(op, op.bind(logits, labels, *options, gain), losses)


def _chunks(
    step: Step, of_x: Tensor, compacted: _Compacted | None, device: Device
) -> Iterator[Step | Gemm | Launch]:
    x, weight, bias, wanted = (step[name] for name in ("x", "weight", "bias", "wanted"))
    total, _, of_weight, of_bias = step.results
    rows, labels = chunk_rows(x, len(weight)), compacted.labels if compacted else step["labels"]
    starts, room = range(0, len(x), rows), room_for_logits(x, len(weight))[:, : len(weight)]
    losses, bias_terms = total.new_empty(len(x)), total.new_empty(len(starts), len(weight))
    wide = sums_in_float32(x, len(weight)) and of_weight.dtype != torch.float32
    running = total.new_empty(weight.shape) if wide else of_weight
    biases = [None if bias is None else as_matrices(bias[None])]
    for index, start in enumerate(starts):
        chunk = slice(start, start + rows)
        tokens, count = x[chunk], compacted.counts[index] if compacted else None
        logits = room[: len(tokens)]
        if compacted:
            tokens = x.new_empty(tokens.shape)
            yield plan_picked_rows(x, compacted.sources[chunk, None], tokens)
        yield replace(_gemm(tokens, weight, logits, "rows", count), biases=biases)
        yield from plan_cross_entropy(
            _loss(step, logits, labels[chunk], losses[chunk]), device, count
        )
        if wanted[0]:
            yield _gemm(logits, weight.T, of_x[chunk], "rows", count)
        if wanted[1]:
            y = of_weight if start == starts[-1] else running
            yield replace(
                _gemm(logits.T, tokens.T, y, "depth", count),
                epilogue=Epilogue.adding(running if index else None, y.dtype).viewed(as_matrices),
                row_sums=bias_terms[index] if wanted[2] else None,
            )
        elif wanted[2]:
            yield _sum(logits, bias_terms[index])
    yield _sum(losses, total)
    if wanted[2]:
        yield _sum(bias_terms, of_bias)


def _parts(step: Step, device: Device) -> Iterator[Step | Gemm | Launch]:
    of_x = step.results[1]
    if not _skips_ignored(step):
        yield from _chunks(step, of_x, None, device)
        return
    launch, compacted = _compact(step, chunk_rows(step["x"], len(step["weight"])))
    yield launch
    yield from _chunks(step, of_places := of_x.new_empty(of_x.shape), compacted, device)
    if step["wanted"][0]:
        yield plan_picked_rows(of_places, compacted.places[:, None], of_x)


def _plan(step: Step, device: Device) -> list[Launch]:
    planned = (
        [x] if isinstance(x, Launch) else table.plan(x, device) for x in _parts(step, device)
    )
    return [replace(x, auxiliary=x.entry != "cross_entropy") for part in planned for x in part]


def _cost(step: Step, device: Device) -> float:
    x, weight = step["x"], step["weight"]
    supported(fits_tma(x) and fits_tma(weight), "the operands are not 16-bit and aligned")
    supported(x.shape[1] % 8 == 0, "the gradients' rows would not be aligned")
    supported(len(x) <= _MOST_CHUNKS * chunk_rows(x, len(weight)), "there are too many chunks")
    return device.architecture.costs.wgmma_gemm


enter([ops.cross_entropy_in_chunks], Kernel(_plan, _cost, with_wgmma, anchors=True))
