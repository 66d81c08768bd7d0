"""Cross-entropy over class indices, with the linear layer before it if nothing else reads that."""

import math
from typing import Any

import torch
from torch import Tensor

from fusedk.lowering import ops
from fusedk.lowering.checks import FLOATS
from fusedk.lowering.graph.nodes import aten
from fusedk.lowering.shapes import same
from fusedk.patterns.language import (
    ANYTHING,
    PREVIOUS,
    Call,
    Pattern,
    Steps,
    argument,
    call,
    chain,
    number,
    one_of,
    tensor,
)
from fusedk.patterns.matcher import require, rule
from fusedk.patterns.spellings import reordered_nowhere, require_floats, upcast

_NONE, _MEAN = 0, 1  # Two of torch's reductions. The third is the sum.
# What models do to their logits on the way. The op scales and caps them, and the rest can be done
# to the layer's operands instead.
_STEP = one_of(
    upcast(PREVIOUS),
    PREVIOUS * number("factor"),
    PREVIOUS / number("divisor"),
    call(aten.tanh.default, PREVIOUS, keep="tanh"),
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


def _rows_after(steps: Steps, rows: Tensor, class_axis: int) -> tuple[Tensor, list[Call]]:
    """`rows` through the steps, with their own last axis standing for the classes.

    The slices along the classes are not applied, but returned.
    """
    axis, class_cuts = rows.ndim - 1, []
    for step in steps:
        before, after = step["previous"], step["result"]
        if exchange := step.get("exchange"):
            a, b = (exchange[name] % rows.ndim for name in ("dim0", "dim1"))
            rows, axis = exchange(self=rows), {a: b, b: a}.get(axis, axis)
        elif permutation := step.get("permutation"):
            order = [i % rows.ndim for i in permutation["dims"]]
            rows, axis = permutation(self=rows), order.index(axis)
        elif cut := step.get("slice"):
            if cut["dim"] % rows.ndim != axis:
                rows = cut(self=rows)
            elif not same(after.shape[axis], before.shape[axis]):
                class_cuts.append(cut)
        elif after.ndim != before.ndim or not all(map(same, after.shape, before.shape)):
            require(
                axis == rows.ndim - 1 and after.ndim and same(after.shape[-1], before.shape[-1])
            )
            rows, axis = rows.reshape(*after.shape[:-1], rows.shape[-1]), after.ndim - 1
    require(axis == class_axis)
    return rows.movedim(axis, -1) if axis != rows.ndim - 1 else rows, class_cuts


def _cut(x: Tensor, cuts: list[Call], axis: int) -> Tensor:
    for cut in cuts:
        x = cut(self=x, dim=axis)
    return x


def _options(steps: Steps, ignore_index: int, smoothing: Any = 0.0, **_: Any) -> dict[str, Any]:
    require(isinstance(smoothing, int | float), "its label smoothing is not a constant")
    require(0 <= smoothing <= 1, "its label smoothing is not between 0 and 1")
    factors = [1.0]  # Before the tanh, and after it.
    for step in steps:
        require(step.get("divisor") != 0)
        factors[-1] *= step.get("factor", 1) / step.get("divisor", 1)
        factors += [1.0] if "tanh" in step else []
    require(len(factors) <= 2 and all(math.isfinite(x) and x != 0 for x in factors))
    scale, cap = (*factors, None)[:2]
    return {"ignore_index": ignore_index, "smoothing": float(smoothing), "scale": scale, "cap": cap}


def _checked_rows(
    start: Tensor, logits: Tensor, labels: Tensor, **found: Any
) -> tuple[Tensor, list[Call]]:
    require(logits.ndim and start.ndim)
    class_axis = min(1, logits.ndim - 1)
    require(found.get("axis", class_axis) % logits.ndim == class_axis)
    require(labels.dtype == torch.int64, "its targets are not int64 class indices")
    require(found["class_weights"] is None, "its classes are weighted")
    require_floats(logits, found["result"])
    require(start.dtype in FLOATS)
    kept = found.get("logarithms", logits).dtype in (logits.dtype, torch.float32)
    require(kept, "the softmax rounds its logits first")
    return _rows_after(found["steps"], start, class_axis)


def _reduced(total: Tensor, labels: Tensor, ignore_index: int, reduction: int, **_: Any) -> Tensor:
    return total / (labels != ignore_index).sum() if reduction == _MEAN else total


_layer = call(ops.linear, tensor("start"), tensor("weight"), argument("bias"))


@rule(_loss_of(_layer), site="cross_entropy")
def recognise_with_layer(**found: Any) -> Tensor:
    require(found["reduction"] != _NONE)
    (x, cuts), labels = _checked_rows(**found), found["labels"]
    require(found["weight"].dtype == x.dtype)
    x = x.reshape(labels.numel(), x.shape[-1])
    weight = _cut(found["weight"], cuts, 0)
    bias = None if found["bias"] is None else _cut(found["bias"], cuts, 0)
    total = ops.linear_cross_entropy(x, weight, bias, labels.reshape(-1), **_options(**found))
    return _reduced(total, **found).to(found["result"].dtype)


@rule(_loss_of(tensor("start")), site="cross_entropy")
def recognise(**found: Any) -> Tensor:
    logits = _cut(*_checked_rows(**found), -1)
    losses = ops.cross_entropy(logits, found["labels"], **_options(**found))
    if found["reduction"] != _NONE:
        losses = _reduced(losses.sum(), **found)
    return losses.to(found["result"].dtype)


RECOGNISE = (recognise_with_layer, recognise)
