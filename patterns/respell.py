"""Respell each call in a Dynamo graph as pre-dispatch ATen ops, in place.

Operators, methods, functions and keywords then have one spelling. A call that cannot be respelt
exactly stays as it is, as do hooks, mode switches and higher-order ops.
"""

import operator
from contextlib import suppress
from typing import Any

import torch
import torch.nn.functional as F
from torch import fx

from fusedk.lowering.graph.effects import erase_unused, under_autocast
from fusedk.lowering.graph.nodes import SYMBOLIC, VALUE, function_of, is_tensor, storages, value_of
from fusedk.lowering.graph.sizes import Inexpressible, Sizes
from fusedk.lowering.graph.transforms import is_transformed
from fusedk.lowering.shapes import same_layout
from fusedk.lowering.torch_internals import (
    FakeTensor,
    OpOverload,
    OpOverloadPacket,
    is_erased,
    schema_of,
    tree_leaves,
)
from fusedk.patterns.recorder import Recorded, adopt, emit, record

_STOCK_MODULES = (
    *("torch", "torch.functional", "torch.nn.functional", "_operator"),
    *("torch._C._nn", "torch._C._linalg", "torch._C._special", "torch._tensor"),
)
_SEVERAL_OPS = (
    operator.getitem,
    operator.setitem,
    operator.truediv,
    F.multi_head_attention_forward,
    F.softsign,
    F.tanhshrink,
)
# Dynamo applies these to the example value itself, which then misdescribes earlier nodes.
_METADATA_WRITERS = {
    *("as_strided_", "resize_", "resize_as_", "set_", "squeeze_", "unsqueeze_"),
    *("swapaxes_", "swapdims_", "t_", "transpose_", "detach_", "requires_grad_"),
}


def respell(graph: fx.Graph) -> None:
    sizes = Sizes(graph)
    last_writes = {id(value_of(x.args[0])): x for x in graph.nodes if _writes_metadata(x)}
    for node in list(graph.nodes):
        if is_transformed(node):
            continue
        if not is_erased(node) and _is_stock(node):
            _spell_shapes(node, sizes)
        if is_erased(node) or not _is_plain(node):
            continue
        touched = last_writes.keys() & {id(value_of(n)) for n in (node, *node.all_input_nodes)}
        if all(last_writes[key] < node for key in touched):
            with suppress(Inexpressible):
                _respell(node, sizes)


def _writes_metadata(node: fx.Node) -> bool:
    name = getattr(node.target, "__name__", node.target)
    return node.op.startswith("call") and str(name).split(".")[0] in _METADATA_WRITERS


def _spell_shapes(node: fx.Node, sizes: Sizes) -> None:
    """Give a call on tensors a list of sizes for each `torch.Size` that another node makes."""
    shapes = [n for n in node.all_input_nodes if isinstance(value_of(n), torch.Size)]
    if shapes and is_tensor(node):
        with suppress(Inexpressible), node.graph.inserting_before(node):
            lists = {shape: list(map(sizes.node_for, value_of(shape))) for shape in shapes}
            node.args, node.kwargs = fx.map_arg((node.args, node.kwargs), lambda n: lists.get(n, n))
        erase_unused(shapes)


def _is_stock(node: fx.Node) -> bool:
    target = node.target
    return (
        node.op == "call_method"
        or isinstance(target, OpOverload | OpOverloadPacket)
        or _is_einops(target)
        or (target is getattr and node.args[1] in ("T", "mT"))
        or (node.op == "call_function" and getattr(target, "__module__", "") in _STOCK_MODULES)
    )


def _is_plain(node: fx.Node) -> bool:
    """Whether the node is a stock call from plain tensors to plain tensors."""
    results = {type(result) for result in tree_leaves(value_of(node)) if result is not None}
    inputs = node.all_input_nodes
    return (
        _is_stock(node)
        and (node.target is operator.setitem or results == {FakeTensor})
        and not node.meta.get("unbacked_bindings")
        and any(map(is_tensor, inputs))
        and all(is_tensor(n) or isinstance(value_of(n), (*SYMBOLIC, int, float)) for n in inputs)
    )


def _respell(node: fx.Node, sizes: Sizes) -> None:
    value, operands = value_of(node), node.all_input_nodes
    result, calls = _run(node)
    # An in-place op, or a cast with nothing to do, gives back the very tensor it was given.
    given = next((n for n in operands if is_tensor(n) and value_of(n) is result), None)
    if given is not None:
        emit([call for call in calls if schema_of(call.target).is_mutable], operands, node, sizes)
        node.replace_all_uses_with(given)
    elif result is None:
        emit(calls, operands, node, sizes)
    elif _is_last_result(result, calls):
        # Dynamo's own value has the dtype that autocast gave, and later views share its storage.
        added = emit(calls, operands, node, sizes)
        added[-1].meta[VALUE] = value
        node.replace_all_uses_with(added[-1])
    else:
        _replace_results(node, result, calls, sizes)
    node.graph.erase_node(node)


def _run(node: fx.Node) -> tuple[Any, list[Recorded]]:
    arguments: Any = fx.map_arg((node.args, node.kwargs), value_of)
    target = function_of(node)
    # Ops are recorded without autocast, which would change the dtypes between them.
    if target is None or (target is F.multi_head_attention_forward and under_autocast(node)):
        raise Inexpressible("the call's ops are not known")
    try:
        return record(
            lambda: target(*arguments[0], **arguments[1]),
            value_of(next(filter(is_tensor, node.all_input_nodes))).fake_mode,
            known=None if _has_several_ops(target) else value_of(node),
        )
    except Exception as error:  # Python code between two ops may fail in any way on `known`.
        raise Inexpressible(str(error)) from error


def _has_several_ops(target: Any) -> bool:
    return target in _SEVERAL_OPS or (_is_einops(target) and target.__name__ != "einsum")


def _is_einops(target: Any) -> bool:
    """Some versions of Dynamo leave einops' functions whole."""
    return getattr(target, "__module__", None) == "einops.einops"


def _is_last_result(result: Any, calls: list[Recorded]) -> bool:
    return bool(calls) and _identities(result) == _identities(calls[-1].result)


def _identities(result: Any) -> list[int]:
    return list(map(id, tree_leaves(result)))


def _replace_results(node: fx.Node, results: Any, calls: list[Recorded], sizes: Sizes) -> None:
    """Replace a call of several ops that gives a tuple of fresh tensors."""
    picked = all(user.target is operator.getitem for user in node.users)
    if node.target not in _SEVERAL_OPS or not isinstance(results, tuple) or not picked:
        raise Inexpressible("no op stands for the call")
    pairs = [pair for pair in zip(results, value_of(node), strict=True) if pair[1] is not None]
    if not all(same_layout(*pair) for pair in pairs) or len(storages([node])) < len(pairs):
        raise Inexpressible("the ops give other results than the call")
    added = emit(calls, node.all_input_nodes, node, sizes)
    makers = {id(value_of(new)): new for new in added}
    for result, value in pairs:
        adopt(added, makers[id(result)], value)
    for user in list(node.users):
        if (result := results[user.args[1]]) is not None:  # type: ignore[index]
            user.replace_all_uses_with(makers[id(result)])
        node.graph.erase_node(user)
