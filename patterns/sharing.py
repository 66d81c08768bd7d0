"""Equal work that rules have added for several sites is done once."""

from collections.abc import Collection
from typing import Any

from torch import fx

from fusedk.lowering import ops
from fusedk.lowering.graph.effects import all_writes, erase_unused, is_barrier, writes
from fusedk.lowering.graph.nodes import aten, base_of, is_tensor, is_view, named_arguments, storages
from fusedk.lowering.torch_internals import is_erased
from fusedk.patterns.recorder import bypass

_QUANTISERS = (ops.quantise.opaque, ops.quantise_rows.opaque)
_TABLE_MAKERS = (aten.neg.default, aten.stack.default)
_SCALE_MAKERS = (
    aten.abs.default,
    aten.amax.default,
    aten.clamp.default,
    aten.div.Tensor,
    aten.to.dtype,
)


def share_equal_work(graph: fx.Graph) -> None:
    """That is the quantising of one tensor for several layers, and the making of rotary tables."""
    quantisers = [x for op in _QUANTISERS for x in graph.find_nodes(op="call_function", target=op)]
    rotations = graph.find_nodes(op="call_function", target=ops.rotary.opaque)
    shareable = {
        *quantisers,
        *_makers([named_arguments(node).get("scale") for node in quantisers], _SCALE_MAKERS),
        *_makers([table for node in rotations for table in node.args[1:3]], _TABLE_MAKERS),
    }
    if len(shareable) < 2:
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
        elif node in shareable and not storages([node]) & visible:
            first = firsts.setdefault(_call_key(node), node)
            if first is not node:
                _merge(node, first)


def _makers(operands: list[Any], targets: Collection[Any]) -> set[fx.Node]:
    """The calls of these targets that lead straight to the operands."""
    pending, found = list(filter(is_tensor, operands)), set()
    for node in map(base_of, pending):
        if node.target in targets and node not in found:
            found.add(node)
            pending += filter(is_tensor, node.all_input_nodes)
    return found


def _call_key(node: fx.Node) -> Any:
    """Equal for two calls of one op on the same views of the same tensors."""
    return node.target, _key(node.args), _key(sorted(node.kwargs.items()))


def _key(item: Any) -> Any:
    if isinstance(item, fx.Node) and is_view(item):
        return _call_key(item)
    return tuple(map(_key, item)) if isinstance(item, list | tuple) else item


def _merge(node: fx.Node, first: fx.Node) -> None:
    if is_tensor(node):
        return bypass(node, first)
    results = {user.args[1]: user for user in first.users}
    for user in list(node.users):
        if (result := results.get(user.args[1])) is not None and result < user:
            bypass(user, result)
    erase_unused([node])
