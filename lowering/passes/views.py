"""Moving views ahead of a pointwise node, so that the node can join the work that reads them."""

from collections.abc import Mapping

import torch
from torch import fx

from fusedk.lowering.graph.effects import erase_unused
from fusedk.lowering.graph.nodes import VALUE, base_of, value_of
from fusedk.lowering.graph.sites import origin_of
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
        with view.graph.inserting_before(view):
            made.append(new := view.graph.node_copy(original, lambda x: changes.get(x, x)))
        args, kwargs = fx.map_arg((new.args, new.kwargs), value_of)
        with value_of(view).fake_mode, torch.no_grad(), torch._C._DisableAutocast():
            new.meta = origin_of(original) | {VALUE: new.target(*args, **kwargs)}  # type: ignore[operator]
        return new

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
