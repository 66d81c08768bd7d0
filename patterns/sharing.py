"""Layers that quantise one tensor alike share the result."""

from typing import Any

from torch import fx

from fusedk.lowering import ops
from fusedk.lowering.graph.effects import all_writes, erase_unused, is_barrier, writes
from fusedk.lowering.graph.nodes import is_view, storages
from fusedk.lowering.torch_internals import is_erased
from fusedk.patterns.recorder import bypass

_QUANTISERS = (ops.quantise.opaque, ops.quantise_rows.opaque)


def share_quantised(graph: fx.Graph) -> None:
    if not any(graph.find_nodes(op="call_function", target=target) for target in _QUANTISERS):
        return
    visible = all_writes(graph.nodes) | storages(graph.output_node().all_input_nodes)
    firsts: dict[Any, fx.Node] = {}
    for node in list(graph.nodes):
        if is_erased(node):
            continue
        if is_barrier(node):
            firsts.clear()
        elif written := writes(node):
            firsts = {k: n for k, n in firsts.items() if not storages(n.all_input_nodes) & written}
        elif node.target in _QUANTISERS and not storages([node]) & visible:
            first = firsts.setdefault(_key(node), node)
            if first is not node:
                _merge(node, first)


def _key(item: Any) -> Any:
    """Equal for two calls of one op on the same views of the same tensors."""
    if isinstance(item, fx.Node) and (item.target in _QUANTISERS or is_view(item)):
        return item.target, _key(item.args), _key(sorted(item.kwargs.items()))
    return tuple(map(_key, item)) if isinstance(item, list | tuple) else item


def _merge(node: fx.Node, first: fx.Node) -> None:
    results = {user.args[1]: user for user in first.users}
    for user in list(node.users):
        if (result := results.get(user.args[1])) is not None and result < user:
            bypass(user, result)
    erase_unused([node])
