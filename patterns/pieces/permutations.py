"""The spellings of moving rows by a permutation."""

from collections.abc import Callable, Iterator
from typing import Any

from torch import fx

from fusedk.lowering.graph.effects import is_factory
from fusedk.lowering.graph.nodes import aten, is_tensor, value_of
from fusedk.lowering.shapes import same_shape
from fusedk.patterns.language import ANYTHING, Match, Pattern, call, one_of
from fusedk.patterns.spellings import indexed, reshaped


def _match_blank(node: Any, so_far: Match) -> Iterator[Match]:
    if is_tensor(node) and is_factory(node):
        yield so_far.including(node)


_BLANK = Pattern(_match_blank).shared()


def gathered(rows: Pattern, by: Pattern) -> Pattern:
    """`rows[by]`."""
    return indexed(rows, by) | call(aten.index_select.default, rows, 0, by)


def scattered(rows: Pattern, by: Pattern) -> Pattern:
    """A new tensor whose row `by[i]` is `rows[i]`.

    `by` must be a permutation of the rows. What the tensor held before then does not matter.
    """
    # Assignment drops leading axes of size 1.
    lone_row = call(aten.view.default, rows, ANYTHING).where(_drops_first_axis)
    column = reshaped(by).where(lambda node: same_shape(value_of(node).shape[1:], [1]))
    by_element = call(aten.expand.default, column, ANYTHING) | column | by
    return one_of(
        call(aten.index_copy.default, _BLANK, 0, by, rows).where(_is_filled_by(3)),
        call(aten.index_put.default, _BLANK, [by], rows).where(_is_filled_by(2)),
        call(aten.index_put.default, _BLANK, [by], lone_row).where(_has_one_row),
        call(aten.scatter.src, _BLANK, 0, by_element, rows).where(_is_filled_by(2, 3)),
    )


def _is_filled_by(*places: int) -> Callable[[fx.Node], bool]:
    """A test that the operands at these places have the shape of the result."""
    return lambda node: all(
        same_shape(value_of(node.args[place]).shape, value_of(node).shape) for place in places
    )


def _drops_first_axis(view: fx.Node) -> bool:
    return same_shape([1, *value_of(view).shape], value_of(view.args[0]).shape)


def _has_one_row(node: fx.Node) -> bool:
    return same_shape([1, *value_of(node.args[2]).shape], value_of(node).shape)
