"""Cross-entropy over class indices, with the linear layer before it if nothing else reads that."""

from typing import Any

import torch
from torch import Tensor

from fusedk.lowering import ops
from fusedk.lowering.graph.nodes import aten
from fusedk.lowering.shapes import same
from fusedk.patterns.language import (
    ANYTHING,
    PREVIOUS,
    Pattern,
    Steps,
    argument,
    call,
    chain,
    one_of,
    tensor,
)
from fusedk.patterns.matcher import require, rule
from fusedk.patterns.spellings import reordered_nowhere, require_floats, upcast

_NONE, _MEAN, _SUM = range(3)  # Torch's reductions.
# What models do to their logits on the way. Each could be done to the layer's input instead.
_STEP = one_of(
    upcast(PREVIOUS),
    reordered_nowhere(PREVIOUS),
    call(aten.slice.Tensor, PREVIOUS, keep="slice"),
    call(aten.transpose.int, PREVIOUS, keep="exchange"),
    call(aten.permute.default, PREVIOUS, keep="permutation"),
)


def _loss_of(start: Pattern) -> Pattern:
    steps = chain("steps", start, _STEP)
    longest_first = Pattern(lambda item, so_far: reversed(list(steps.match(item, so_far))))
    logits = longest_first.named("logits")
    labels = (tensor("labels"), *map(argument, ("class_weights", "reduction", "ignore_index")))
    logarithms = call(aten.log_softmax.int, logits, argument("axis"), ANYTHING).named("logarithms")
    return one_of(
        call(aten.cross_entropy_loss.default, logits, *labels, argument("smoothing")),
        call(aten.nll_loss_nd.default, logarithms, *labels),
        call(aten.nll_loss.default, logarithms, *labels),
    )


def _rows_after(steps: Steps, rows: Tensor, class_axis: int) -> Tensor:
    """`rows` through the steps, with their own last axis standing for the classes."""
    axis = rows.ndim - 1
    for step in steps:
        before, after = step["previous"], step["result"]
        if exchange := step.get("exchange"):
            a, b = (exchange[name] % rows.ndim for name in ("dim0", "dim1"))
            rows, axis = exchange(self=rows), {a: b, b: a}.get(axis, axis)
        elif permutation := step.get("permutation"):
            order = [i % rows.ndim for i in permutation["dims"]]
            rows, axis = permutation(self=rows), order.index(axis)
        elif cut := step.get("slice"):
            require(cut["dim"] % rows.ndim != axis or same(after.shape[axis], before.shape[axis]))
            rows = rows if cut["dim"] % rows.ndim == axis else cut(self=rows)
        elif after.ndim != before.ndim or not all(map(same, after.shape, before.shape)):
            require(
                axis == rows.ndim - 1 and after.ndim and same(after.shape[-1], before.shape[-1])
            )
            rows, axis = rows.reshape(*after.shape[:-1], rows.shape[-1]), after.ndim - 1
    require(axis == class_axis)
    return rows.movedim(axis, -1) if axis != rows.ndim - 1 else rows


def _checked_rows(start: Tensor, logits: Tensor, labels: Tensor, **found: Any) -> Tensor:
    require(logits.ndim and start.ndim)
    class_axis = min(1, logits.ndim - 1)
    require(found.get("axis", class_axis) % logits.ndim == class_axis)
    require(labels.dtype == torch.int64, "its targets are not int64 class indices")
    require(found["class_weights"] is None, "its classes are weighted")
    smoothing = found.get("smoothing", 0)
    require(isinstance(smoothing, int | float) and smoothing == 0, "its labels are smoothed")
    require_floats(logits, found["result"])
    kept = found.get("logarithms", logits).dtype in (logits.dtype, torch.float32)
    require(kept, "the softmax rounds its logits first")
    return _rows_after(found["steps"], start, class_axis)


def _reduced(total: Tensor, labels: Tensor, ignore_index: int, reduction: int, **_: Any) -> Tensor:
    return total / (labels != ignore_index).sum() if reduction == _MEAN else total


_layer = call(ops.linear, tensor("start"), tensor("weight"), argument("bias"))


@rule(_loss_of(_layer), site="cross_entropy")
def recognise_with_layer(**found: Any) -> Tensor:
    require(found["reduction"] != _NONE)
    x, labels = _checked_rows(**found), found["labels"]
    require(found["weight"].dtype == x.dtype)
    x = x.reshape(labels.numel(), x.shape[-1])
    given = (found["weight"], found["bias"], labels.reshape(-1), found["ignore_index"])
    return _reduced(ops.linear_cross_entropy(x, *given), **found).to(found["result"].dtype)


@rule(_loss_of(tensor("start")), site="cross_entropy")
def recognise(**found: Any) -> Tensor:
    losses = ops.cross_entropy(_checked_rows(**found), found["labels"], found["ignore_index"])
    if found["reduction"] != _NONE:
        losses = _reduced(losses.sum(), **found)
    return losses.to(found["result"].dtype)


RECOGNISE = (recognise_with_layer, recognise)
