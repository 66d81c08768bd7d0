"""Following how a tensor's numbers are repeated as it is reshaped and broadcast."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from fusedk.patterns.matcher import require

_NO_BLOCKS = "the scales do not stand for blocks of the weight"


@dataclass(frozen=True)
class Repetition:
    """A tensor in row-major order, as nested loops. Each walks the source, or repeats the inner.

    A reshape changes nothing here.
    """

    loops: tuple[tuple[int, bool], ...]  # The length, and whether it repeats.

    @staticmethod
    def none(numel: Any) -> "Repetition":
        return Repetition(((int(numel), False),))

    def split(self, outer: Any) -> tuple["Repetition", "Repetition"]:
        """The outer loops, whose lengths multiply to `outer`, and the inner ones."""
        left = int(outer)
        for index, (length, repeats) in enumerate(self.loops):
            if left <= length:
                require(length % left == 0, _NO_BLOCKS)
                before = (*self.loops[:index], (left, repeats))
                after = ((length // left, repeats), *self.loops[index + 1 :])
                return Repetition(before), Repetition(after)
            require(left % length == 0, _NO_BLOCKS)
            left //= length
        raise AssertionError("the tensor is smaller than its leading axes")

    def repeated(self, leading: Sequence[Any], times: Any) -> "Repetition":
        """This tensor with all that is inside these leading axes repeated."""
        outer, inner = self.split(math.prod(leading))
        return Repetition((*outer.loops, (int(times), True), *inner.loops))

    def broadcast(self, shape: Sequence[Any], wanted: Sequence[Any]) -> "Repetition":
        result = self
        for axis, size in enumerate([1] * (len(wanted) - len(shape)) + list(shape)):
            if size != wanted[axis]:
                result = result.repeated(wanted[:axis], wanted[axis])
        return result

    def runs(self) -> tuple[int, int]:
        """How many numbers there are, and how often each comes in a row."""
        kinds = [repeats for length, repeats in self.loops if length > 1]
        require(kinds == sorted(kinds), _NO_BLOCKS)
        count = math.prod(length for length, repeats in self.loops if not repeats)
        return count, math.prod(length for length, repeats in self.loops if repeats)
