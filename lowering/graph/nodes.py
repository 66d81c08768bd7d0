"""Reading single nodes of a Dynamo graph."""

import operator
from collections.abc import Iterable, Iterator
from functools import cache
from typing import Any

import torch
from torch import Tensor, fx

from fusedk.lowering.torch_internals import (
    FakeTensor,
    OpOverload,
    is_traceable_wrapper_subclass,
    schema_of,
    storage_of,
    tree_leaves,
)

aten = torch.ops.aten

VALUE = "example_value"
SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)

# Ops whose result is fixed by the shape, strides and offset of their first operand.
_VIEWS = {
    aten.alias.default,
    aten.chunk.default,
    aten.expand.default,
    aten.flatten.using_ints,
    aten.movedim.int,
    aten.mT.default,
    aten.narrow.default,
    aten.numpy_T.default,
    aten.permute.default,
    aten.reshape.default,
    aten.select.int,
    aten.slice.Tensor,
    aten.split.Tensor,
    aten.split_with_sizes.default,
    aten.squeeze.default,
    aten.squeeze.dim,
    aten.t.default,
    aten.tensor_split.sections,
    aten.transpose.int,
    aten.unbind.int,
    aten.unflatten.int,
    aten.unsqueeze.default,
    aten.view.default,
    operator.getitem,
}


def value_of(argument: Any) -> Any:
    """The argument with each node replaced by its example value."""
    if isinstance(argument, fx.Node):
        return argument.meta.get(VALUE)
    if isinstance(argument, dict):
        return {name: value_of(item) for name, item in argument.items()}
    if isinstance(argument, list | tuple):
        return [value_of(item) for item in argument]
    return argument


def tensors_in(value: Any) -> list[Tensor]:
    """Nearly every value is one tensor, for which a walk of a tree would be slow."""
    if isinstance(value, Tensor):
        return [value]
    return [leaf for leaf in tree_leaves(value) if isinstance(leaf, Tensor)]


def is_tensor(argument: Any) -> bool:
    """Whether the argument is a node that gives an ordinary strided tensor."""
    value = argument.meta.get(VALUE) if isinstance(argument, fx.Node) else None
    return type(value) is FakeTensor and value.layout == torch.strided


def has_lazy_sign(value: Any) -> bool:
    """Whether the value is a view whose memory holds its negative or its conjugate."""
    return isinstance(value, Tensor) and (value.is_neg() or value.is_conj())


def storages(nodes: Iterable[fx.Node]) -> set[int]:
    """The memory behind these nodes' results. All tensors with none to inspect count as one."""
    return {s for node in nodes for x in tensors_in(value_of(node)) for s in _storages_behind(x)}


def _storages_behind(x: Tensor) -> Iterator[int]:
    """A subclass that wraps tensors, as DTensor does, shares their memory."""
    yield storage_of(x) if type(x) is FakeTensor and x.layout == torch.strided else 0
    for name in x.__tensor_flatten__()[0] if hasattr(x, "__tensor_flatten__") else ():
        if isinstance(inner := getattr(x, name), Tensor):
            yield from _storages_behind(inner)


def is_view(node: fx.Node) -> bool:
    """Whether the node only looks at its first operand's memory in another way."""
    if node.op != "call_function" or node.target not in _VIEWS:
        return False
    source = node.args[0]
    assert isinstance(source, fx.Node)
    if node.target is operator.getitem:
        return not is_tensor(source) and is_view(source)
    return storages([node]) == storages([source])  # A reshape may have to copy.


def base_of(node: fx.Node) -> fx.Node:
    """The node that `node` is a view of, or itself."""
    while is_view(node):
        node = node.all_input_nodes[0]
    return node


def readers_of(node: fx.Node) -> list[fx.Node]:
    """The node's users, seen through views."""
    return [x for user in node.users for x in (readers_of(user) if is_view(user) else [user])]


def with_views(node: fx.Node) -> list[fx.Node]:
    """The node, and all its views."""
    return [node, *(x for user in node.users if is_view(user) for x in with_views(user))]


def is_stored(node: fx.Node) -> bool:
    """Whether the node is an input, or a view or a part of one, and so costs nothing."""
    base = base_of(node)
    whole = base_of(base.all_input_nodes[0]) if is_part(base) else base
    return whole.op in ("placeholder", "get_attr")


def is_part(node: fx.Node) -> bool:
    """Whether the node takes an inner tensor of a tensor subclass."""
    return node.target is getattr and is_traceable_wrapper_subclass(value_of(node.args[0]))


def function_of(node: fx.Node) -> Any:
    """What a call calls, with all of its arguments; None for a method that `Tensor` lacks."""
    return getattr(Tensor, node.target, None) if isinstance(node.target, str) else node.target


def named_arguments(node: fx.Node) -> dict[str, Any]:
    """The arguments of a call of an op, by the names in its schema, defaults included."""
    assert isinstance(node.target, OpOverload)
    defaults = _defaults(node.target)
    return {**defaults, **dict(zip(defaults, node.args, strict=False)), **node.kwargs}


@cache
def _defaults(op: "OpOverload[..., Any]") -> dict[str, Any]:
    return {parameter.name: parameter.default_value for parameter in schema_of(op).arguments}


def between(first: fx.Node, last: fx.Node) -> Iterator[fx.Node]:
    """The nodes after `first` and before `last`."""
    while first is not last and (first := first.next) is not last:
        yield first


def graphs_in(module: fx.GraphModule) -> list[fx.GraphModule]:
    """The module, and the bodies of its checkpoints, conditionals and loops."""
    return [child for child in module.modules() if isinstance(child, fx.GraphModule)]
