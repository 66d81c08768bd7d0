"""Changing a graph that needs no gradient, and keeping its example values right."""

from typing import Any

import torch
from torch import fx

from fusedk.lowering.graph.effects import erase_unused
from fusedk.lowering.graph.nodes import VALUE, tensors_in, value_of, with_views
from fusedk.lowering.graph.sites import origin_of
from fusedk.lowering.torch_internals import without_autocast


def add_call(before: fx.Node, like: fx.Node, target: Any, /, *args: Any, **kwargs: Any) -> fx.Node:
    """A call that needs no gradient, and comes from the same line of the model as `like`."""
    value = _example(target, args, kwargs)
    with before.graph.inserting_before(before):
        node = before.graph.call_function(target, args, kwargs)
    node.meta = origin_of(like) | {VALUE: value}
    return node


def replace_with_equal(node: fx.Node, equal: fx.Node) -> None:
    """`equal` has the same values in the same layout. The node's views become views of it."""
    views = with_views(node)[1:]
    node.replace_all_uses_with(equal)
    for view in sorted(views):
        view.meta[VALUE] = _example(view.target, view.args, view.kwargs)
    erase_unused([node])


def _example(target: Any, args: Any, kwargs: Any) -> Any:
    values: Any = fx.map_arg((args, kwargs), value_of)
    mode = tensors_in(values)[0].fake_mode  # type: ignore[attr-defined]
    with mode, torch.no_grad(), without_autocast():
        return target(*values[0], **values[1])
