"""The steps between attention's first product and its softmax, folded into the op's arguments."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import Tensor

from fusedk.lowering.graph.nodes import aten, value_of
from fusedk.lowering.shapes import same, same_shape
from fusedk.patterns.language import PREVIOUS, call, number, one_of, tensor
from fusedk.patterns.matcher import require
from fusedk.patterns.spellings import (
    as_dtype,
    as_shape,
    at_least,
    cast,
    masked,
    reshaped,
    specialised,
)

_HUGE = -1e30  # No score shows beside a number below this.
_fill, _keep = number("fill"), tensor("keep")
_inverted = one_of(
    call(aten.bitwise_not.default, _keep),
    call(aten.logical_not.default, _keep.where(lambda node: value_of(node).dtype == torch.bool)),
)
_hide = _inverted.shared() | tensor("hide")

# Changes the dtype or regroups the leading axes, and so leaves each row what it was.
NEUTRAL_STEP = cast(PREVIOUS) | reshaped(PREVIOUS).where(
    lambda node: same_shape(value_of(node).shape[-2:], value_of(node.args[0]).shape[-2:])
)
SCORE_STEP = one_of(
    PREVIOUS * number("factor"),
    PREVIOUS / number("divisor"),
    PREVIOUS * tensor("factors"),
    PREVIOUS / tensor("divisors"),
    call(aten.tanh.default, PREVIOUS).meaning("capped", True),
    PREVIOUS + tensor("bias"),
    PREVIOUS - tensor("penalty"),
    masked(PREVIOUS, _hide, _keep, _fill),
    call(aten.maximum.default, PREVIOUS, number("floor")),
    at_least(PREVIOUS, number("floor")),
    NEUTRAL_STEP,
)


def swallows_scores(number: float, scores: Tensor) -> bool:
    """Whether adding the number to a score is as good as putting it in the score's place.

    Gradients would tell the two apart, in a row where all scores are that number.
    """
    return number == -math.inf or (number < _HUGE and not scores.requires_grad)


def as_stored(number: float, scores: Tensor) -> float:
    """A number too low for the dtype of the scores becomes -inf, which hides a row whole."""
    limits = torch.finfo(scores.dtype)
    return -math.inf if number < limits.min * (1 + limits.eps / 4) else number


T = TypeVar("T")


def queries_moved(axes: Sequence[T], query_axis: int) -> list[T]:
    """The sizes or the labels of the scores' axes, with the queries' second to last."""
    moved = list(axes)
    if query_axis != -2:
        moved.insert(-1, moved.pop(query_axis))
    return moved


@dataclass(frozen=True)
class Heads:
    """The batch and head sizes that stand for the scores' axes other than queries and keys."""

    sizes: Sequence[Any]
    query_axis: int = -2

    @staticmethod
    def of(stages: Sequence[Tensor], query_axis: int = -2, head_axes: int = 1) -> "Heads":
        scores = stages[0] if head_axes > 1 else next((x for x in stages if x.ndim == 4), stages[0])
        leading = queries_moved(scores.shape, query_axis)[:-2]
        if len(leading) < 2:
            return Heads([math.prod(leading), 1], query_axis)
        return Heads([math.prod(leading[:-head_axes]), math.prod(leading[-head_axes:])], query_axis)

    def leading(self, scores: Tensor) -> list[Any]:
        return queries_moved(scores.shape, self.query_axis)[:-2]

    def operand(self, x: Tensor, scores: Tensor, grouped: bool = False) -> Tensor:
        """A tensor that broadcasts over the leading axes of `scores`, with four axes.

        If `grouped`, the heads along the last of those axes share it.
        """
        leading, sizes = self.leading(scores), list(self.sizes)
        if grouped and leading and not same(leading[-1], 0) and same(sizes[-1] % leading[-1], 0):
            leading[-1], sizes[-1] = 1, sizes[-1] // leading[-1]
            x = x if x.ndim < 3 or same(x.shape[-3], 1) else x.narrow(-3, 0, 1)
        if not same_shape(x.shape[:-2], leading):
            x = x.expand(*leading, *x.shape[-2:])
        return as_shape(x, [*sizes, *x.shape[-2:]])

    def addend(self, x: Tensor, scores: Tensor) -> Tensor:
        """A mask or a bias, so that it broadcasts to the four axes of the scores."""
        if self.query_axis != -2:
            x = as_shape(x, [1] * (scores.ndim - x.ndim) + list(x.shape))
            x = x.permute(queries_moved(range(x.ndim), self.query_axis))
        leading = self.leading(scores)
        if x.ndim <= 2 or same_shape(leading, self.sizes):
            return x
        for_all_heads = same(x.shape[-3], 1) and same(leading[-1], self.sizes[-1])
        return self.operand(x, scores, for_all_heads)


def is_shared_by_heads(x: Tensor) -> bool:
    """Whether keys or values are the same all along the axis before their tokens."""
    return x.ndim < 3 or same(x.shape[-3], 1) or (same(x.stride(-3), 0) and not x.requires_grad)


@dataclass
class Scores:
    """`where(mask, cap(scale · query @ key.mT) + bias, fill)`, built up step by step."""

    query: Tensor
    heads: Heads
    scale: float = 1.0
    cap: float | None = None
    bias: Tensor | None = None
    mask: Tensor | None = None
    fill: float = -math.inf
    widened: bool = False  # Whether a 16-bit bias was added in float32.

    def follow(self, step: dict[str, Any]) -> None:
        result = step["result"]
        require(
            same(result.numel(), step["previous"].numel()), "a mask or bias enlarges the scores"
        )
        width = self.query.shape[-1]
        match step:
            case {"factor": factor}:
                self.multiply(specialised(factor, width), result)
            case {"divisor": divisor}:
                require(specialised(divisor, width) != 0, "the scores are divided by zero")
                self.multiply(1 / specialised(divisor, width), result)
            case {"factors": factors}:
                self.query = self.query * self._per_query(factors, result)
            case {"divisors": divisors}:
                self.query = self.query / self._per_query(divisors, result)
            case {"capped": True}:
                require(self._is_plain(), "tanh comes after a mask, a bias or another tanh")
                self.cap = 1.0
            case {"bias": bias}:
                self.add(bias, result)
            case {"penalty": penalty}:
                self.add(-penalty, result)
            case {"keep": keep, "fill": fill}:
                self.restrict(keep, specialised(fill), result)
            case {"hide": hide, "fill": fill}:
                self.restrict(~hide, specialised(fill), result)
            case {"floor": floor}:
                self.raise_to(as_stored(specialised(floor), result), result)
        self.fill = as_stored(self.fill, result)

    def multiply(self, factor: float, result: Tensor) -> None:
        require(self._is_plain() or factor > 0, "masked or capped scores change their sign")
        self.scale *= factor
        if not self._is_plain():
            self.fill *= factor
            self.cap = None if self.cap is None else self.cap * factor
            self.bias = None if self.bias is None else as_dtype(self.bias, result.dtype) * factor

    def add(self, bias: Tensor, result: Tensor) -> None:
        if not bias.is_floating_point():
            bias = bias.to(result.dtype)
        self.widened |= bias.dtype != result.dtype
        bias = self.heads.addend(bias, result)
        if self.mask is not None and self.fill != -math.inf:
            refusal = "a bias is added to scores that hold a finite fill"
            require(swallows_scores(self.fill, result), refusal)
            self._hide_at(self._levels(result) + bias, self.mask, self.fill)
        else:
            self.bias = bias if self.bias is None else as_dtype(self.bias, result.dtype) + bias

    def restrict(self, keep: Tensor, fill: float, result: Tensor) -> None:
        require(keep.dtype == torch.bool, "the mask is not boolean")
        require(fill < math.inf, f"the mask fills with {fill}")
        keep = self.heads.addend(keep, result)
        if self.mask is None or fill == self.fill:
            self.mask, self.fill = keep if self.mask is None else self.mask & keep, fill
            return
        lower, higher = sorted((fill, self.fill))
        exact = higher < _HUGE and swallows_scores(lower, result)
        require(exact, "two masks fill with different values")
        self._hide_at(self._levels(result).where(keep, fill), self.mask & keep, higher)

    def raise_to(self, floor: float, result: Tensor) -> None:
        """Only a mask or a bias can take a score below a huge floor."""
        require(swallows_scores(floor, result), "the scores are clamped")
        if self.mask is not None:
            self.fill = max(self.fill, floor)
        if self.bias is not None:
            self.bias = as_dtype(self.bias, result.dtype).clamp(min=floor)

    def _levels(self, result: Tensor) -> Tensor:
        """The scores so far, if every product were 0."""
        assert self.mask is not None
        bias = self.query.new_zeros((), dtype=result.dtype) if self.bias is None else self.bias
        return as_dtype(bias, result.dtype).masked_fill(~self.mask, self.fill)

    def _hide_at(self, levels: Tensor, kept: Tensor, fill: float) -> None:
        """The keys that are not `kept` have huge negative `levels`, not all of which are `fill`.

        A bias could hold them all, but only a mask hides a NaN. Their differences count only in a
        row that has no other key, so the mask hides them everywhere else.
        """
        has_key = (kept & (levels > _HUGE)).any(-1, keepdim=True)
        self.bias, self.mask, self.fill = levels, kept | (~has_key & (levels != fill)), fill

    def _is_plain(self) -> bool:
        return self.cap is None and self.bias is None and self.mask is None

    def _per_query(self, factors: Tensor, result: Tensor) -> Tensor:
        require(self._is_plain(), "masked or capped scores are multiplied by a tensor")
        require(not factors.ndim or same(factors.shape[-1], 1), "each key has a scale of its own")
        return as_dtype(self.heads.addend(factors, result), self.query.dtype)
