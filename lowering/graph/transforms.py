"""The nodes under a derivative or `vmap`, whose tensors carry more than their examples show."""

from collections.abc import Iterator

import torch
from torch import fx

from fusedk.lowering.graph.nodes import graphs_in

_TRANSFORMED = "fusedk_transformed"
_OPENERS = ("_increment_nesting", "_enter_dual_level")
_CLOSERS = ("_decrement_nesting", "_exit_dual_level")


def mark_transformed(module: fx.GraphModule) -> list[fx.Node]:
    """Keep every rule from these nodes, and return them."""
    nodes = list(_transformed(module))
    for node in nodes:
        node.meta[_TRANSFORMED] = True
    return nodes


def is_transformed(node: fx.Node) -> bool:
    return _TRANSFORMED in node.meta


def _transformed(module: fx.GraphModule) -> Iterator[fx.Node]:
    depth = 0
    for node in module.graph.nodes:
        name = getattr(node.target, "__name__", "")
        depth += name.endswith(_OPENERS) - name.endswith(_CLOSERS)
        if depth and node.op.startswith("call"):
            yield node
        for body in _bodies_called_by(node, module):
            yield from _all_calls(body) if depth else _transformed(body)


def _bodies_called_by(node: fx.Node, module: fx.GraphModule) -> list[fx.GraphModule]:
    names = [str(x.target) for x in node.all_input_nodes if x.op == "get_attr"]
    return [x for name in names if isinstance(x := getattr(module, name, None), fx.GraphModule)]


def _all_calls(module: fx.GraphModule) -> Iterator[fx.Node]:
    return (x for body in graphs_in(module) for x in body.graph.nodes if x.op.startswith("call"))


def first_differentiable_gradient(module: fx.GraphModule) -> fx.Node | None:
    """A traced call of autograd whose result may be differentiated in turn."""
    gradients = (node for node in _all_calls(module) if node.target is torch.autograd.grad)
    return next((node for node in gradients if _creates_graph(*node.args, **node.kwargs)), None)


def _creates_graph(*args: object, create_graph: object = False, **_: object) -> bool:
    """Given the arguments of `torch.autograd.grad`, of which this is the fifth."""
    return bool(create_graph or any(args[4:5]))
