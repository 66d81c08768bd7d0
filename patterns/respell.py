"""Respell each call in a Dynamo graph as pre-dispatch ATen ops, in place.

Operators, methods, functions and keywords then have one spelling. A call that cannot be respelt
exactly stays as it is, as do hooks, mode switches and higher-order ops.
"""

import operator
from typing import Any

import torch
from torch import fx
from torch._subclasses import FakeTensor
from torch.utils._pytree import tree_leaves

from fusedk.lowering.graph.nodes import SYMBOLIC, VALUE, is_tensor, value_of
from fusedk.lowering.graph.sizes import Inexpressible, Sizes
from fusedk.patterns.recorder import emit, record

_STOCK_MODULES = ("torch", "torch._C._nn", "torch.functional", "torch.nn.functional", "_operator")
_SEVERAL_OPS = (operator.getitem, operator.setitem, operator.truediv, torch.Tensor.expand_as)
# Dynamo applies these to the example value itself, which then misdescribes earlier nodes.
_METADATA_WRITERS = {
    *("as_strided_", "resize_", "resize_as_", "set_", "squeeze_", "unsqueeze_"),
    *("swapaxes_", "swapdims_", "t_", "transpose_", "detach_", "requires_grad_"),
}


def respell(graph: fx.Graph) -> None:
    sizes = Sizes(graph)
    unreliable = {id(value_of(node.args[0])) for node in graph.nodes if _writes_metadata(node)}
    for node in list(graph.nodes):
        touched = {id(value_of(n)) for n in (node, *node.all_input_nodes)}
        if _is_plain(node) and not touched & unreliable:
            try:
                _respell(node, sizes)
            except Inexpressible:
                continue


def _writes_metadata(node: fx.Node) -> bool:
    name = getattr(node.target, "__name__", node.target)
    return node.op.startswith("call") and name.split(".")[0] in _METADATA_WRITERS


def _is_plain(node: fx.Node) -> bool:
    """Whether the node is a stock call from plain tensors to plain tensors."""
    target = node.target
    stock = (
        node.op == "call_method"
        or isinstance(target, torch._ops.OpOverloadPacket)
        or (target is getattr and node.args[1] in ("T", "mT"))
        or (node.op == "call_function" and getattr(target, "__module__", "") in _STOCK_MODULES)
    )
    results = {type(result) for result in tree_leaves(value_of(node))}
    inputs = node.all_input_nodes
    return (
        stock
        and (target is operator.setitem or results == {FakeTensor})
        and not node.meta.get("unbacked_bindings")
        and any(map(is_tensor, inputs))
        and all(is_tensor(n) or isinstance(value_of(n), (*SYMBOLIC, int, float)) for n in inputs)
    )


def _respell(node: fx.Node, sizes: Sizes) -> None:
    value = value_of(node)
    operands = node.all_input_nodes
    arguments: Any = fx.map_arg((node.args, node.kwargs), value_of)
    target = getattr(torch.Tensor, node.target) if isinstance(node.target, str) else node.target
    result, calls = record(
        lambda: target(*arguments[0], **arguments[1]),
        value_of(next(filter(is_tensor, operands))).fake_mode,
        known=None if target in _SEVERAL_OPS else value,
    )
    # An in-place op, or a cast with nothing to do, gives back the very tensor it was given.
    given = next((n for n in operands if is_tensor(n) and value_of(n) is result), None)
    if given is not None:
        calls = [call for call in calls if call.target._schema.is_mutable]
    elif not calls or (result is not None and not _identical(result, calls[-1].result)):
        raise Inexpressible("no op stands for the call")
    added = emit(calls, operands, node, sizes)
    if given is None and result is not None:
        # Dynamo's own value has the dtype that autocast gave, and later views share its storage.
        added[-1].meta[VALUE] = value
    if result is not None:
        node.replace_all_uses_with(given or added[-1])
    node.graph.erase_node(node)


def _identical(a: Any, b: Any) -> bool:
    return list(map(id, tree_leaves(a))) == list(map(id, tree_leaves(b)))
