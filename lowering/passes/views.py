"""Moving views ahead of a pointwise node, so that the node can join the work that reads them."""

from collections.abc import Mapping
from typing import Any

from torch import fx

from fusedk.lowering.graph.building import add_call
from fusedk.lowering.graph.effects import erase_unused
from fusedk.lowering.graph.nodes import base_of, value_of
from fusedk.lowering.shapes import same_shape


def with_views_first(view: fx.Node) -> fx.Node | None:
    """`f(x)[views]` as a new node `f(x[views])`, or None if an operand cannot be viewed so."""
    node, views = base_of(view), [view]
    while (source := views[0].all_input_nodes[0]) is not node:
        views.insert(0, source)
    operands = [x for x in node.all_input_nodes if value_of(x).ndim]
    alike = all(same_shape(value_of(x).shape, value_of(node).shape) for x in operands)
    if not (alike and operands and value_of(view).ndim):  # Without axes, dtypes promote otherwise.
        return None
    made: list[fx.Node] = []

    def copy(original: fx.Node, changes: Mapping[fx.Node, fx.Node]) -> fx.Node:
        given: Any = fx.map_arg((original.args, original.kwargs), lambda x: changes.get(x, x))
        made.append(add_call(view, original, original.target, *given[0], **given[1]))
        return made[-1]

    viewed = {}
    try:
        for operand in operands:
            last = operand
            for step in views:
                last = copy(step, {step.all_input_nodes[0]: last})
            viewed[operand] = last
    except (RuntimeError, ValueError):  # The operand's strides do not allow a `view`.
        erase_unused(reversed(made))
        return None
    return copy(node, viewed)
