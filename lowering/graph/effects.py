"""What nodes do besides giving a result. A Dynamo graph records that only in their order."""

import operator
from collections.abc import Iterable, Sequence
from itertools import accumulate

import networkx as nx
import torch
from torch import Tensor, fx

from fusedk.lowering.graph.nodes import (
    SYMBOLIC,
    aten,
    between,
    is_tensor,
    is_view,
    named_arguments,
    storages,
    tensors_in,
    value_of,
)
from fusedk.lowering.torch_internals import (
    OpOverload,
    enter_autocast,
    exit_autocast,
    is_erased,
    log_api_usage,
    schema_of,
    start_of,
    tree_leaves,
)

Scopes = dict[fx.Node, int]
SIZE_READERS = {"size", "numel", "stride", torch.numel, aten.sym_size.int, aten.sym_numel.default}

# Stands for the random generator and all else that an unknown call may change.
_WORLD = -1
_READS_ONLY = "fusedk_reads_only"
_FACTORIES = {
    torch.arange,
    torch.empty,
    torch.full,
    torch.ones,
    torch.scalar_tensor,
    torch.tensor,
    torch.zeros,
    torch.empty_like,
    torch.full_like,
    torch.ones_like,
    torch.zeros_like,
    "new_empty",
    "new_full",
    "new_ones",
    "new_zeros",
    aten.new_empty.default,
    aten.new_zeros.default,
}
# Calls that give no tensor, and yet change nothing that another node could notice.
_INERT = {
    "item",
    log_api_usage,
    torch.cuda.current_device,
    torch.cuda.get_device_capability,
    torch.cuda.get_device_name,
    torch.cuda.is_bf16_supported,
}
# These update running statistics, though their schemas do not say so.
_UNDECLARED_WRITERS = {aten.batch_norm, aten.native_batch_norm, aten.instance_norm}
# Ranks must run these in one order, though each may fuse its graph in another way.
_COLLECTIVES = {"_c10d_functional", "_c10d_functional_autograd", "c10d_functional", "c10d"}


def is_arithmetic(node: fx.Node) -> bool:
    """Whether the node only works out a size or another number."""
    if node.target in SIZE_READERS or node.target is torch.Size:
        return True
    stock = getattr(node.target, "__module__", None) in ("_operator", "math", "torch")
    number = isinstance(value_of(node), (*SYMBOLIC, int, float))
    return stock and not any(map(is_tensor, node.all_input_nodes)) and (number or _picks(node))


def _picks(node: fx.Node) -> bool:
    """Whether the node takes an item out of a tuple."""
    return node.target is operator.getitem and not isinstance(value_of(node.args[0]), Tensor)


def is_factory(node: fx.Node) -> bool:
    """Whether the node makes a new tensor, and reads no other's contents."""
    return node.target in _FACTORIES and "out" not in node.kwargs


def is_write(node: fx.Node) -> bool:
    """Whether the node is an op whose schema says that it writes."""
    return isinstance(node.target, OpOverload) and schema_of(node.target).is_mutable


def is_pure(node: fx.Node) -> bool:
    """Whether the node can be dropped when nothing uses its result."""
    return node.op.startswith("call") and not writes(node) and not is_barrier(node)


def is_barrier(node: fx.Node) -> bool:
    """Whether nothing may move across the node: it may switch grad mode, autocast or the like."""
    if node.op in ("placeholder", "get_attr") or is_arithmetic(node) or node.target in _INERT:
        return False
    if is_write(node):
        return False
    if node.target is operator.setitem and is_tensor(node.args[0]):
        return False
    return node.op in ("call_module", "output") or not tensors_in(value_of(node))


def scopes_of(graph: fx.Graph) -> Scopes:
    """For each node, the number of barriers before it."""
    return dict(zip(graph.nodes, accumulate(map(is_barrier, graph.nodes), initial=0), strict=False))


def under_autocast(node: fx.Node) -> bool:
    """Whether autocast is on for the device of the node's first operand."""
    device = value_of(node.all_input_nodes[0]).device.type
    if not torch.amp.is_autocast_available(device):
        return False
    states = [torch.is_autocast_enabled(device)]
    for earlier in between(start_of(node.graph), node):
        if earlier.target is enter_autocast:
            states.append(bool(earlier.args[2]) if earlier.args[0] == device else states[-1])
        elif earlier.target is exit_autocast and len(states) > 1:
            states.pop()
    return states[-1]


def is_random(node: fx.Node) -> bool:
    """Whether an op draws random numbers. Dropout that is switched off does not."""
    assert isinstance(node.target, OpOverload)
    if torch.Tag.nondeterministic_seeded not in node.target.tags:
        return False
    arguments = named_arguments(node)
    if node.target in (aten.dropout.default, aten.dropout_.default):
        return bool(arguments["train"]) and arguments["p"] != 0
    return bool(arguments.get("dropout_p") != 0)


def writes(node: fx.Node) -> set[int]:
    """The storages that the node may change. An unknown call may change all that it is given."""
    target = node.target
    if isinstance(target, OpOverload) and target.overloadpacket not in _UNDECLARED_WRITERS:
        changed = {_WORLD} if is_random(node) or target.namespace in _COLLECTIVES else set()
        if schema_of(target).is_mutable:
            arguments = named_arguments(node)
            for parameter in schema_of(target).arguments:
                if parameter.is_write and arguments[parameter.name] is not None:
                    changed |= storages(tree_leaves(arguments[parameter.name]))
        return changed
    harmless = is_factory(node) or target in _INERT
    if harmless or not node.op.startswith("call") or is_arithmetic(node) or _picks(node):
        return set()
    return {_WORLD} | (set() if node.meta.get(_READS_ONLY) else storages(node.all_input_nodes))


def note_reads_only(node: fx.Node) -> None:
    """The unknown call changes none of its operands. It still keeps its place among others."""
    node.meta[_READS_ONLY] = True


def reads(node: fx.Node) -> set[int]:
    """The storages whose contents the node may depend on."""
    return set() if is_view(node) or is_arithmetic(node) else storages(node.all_input_nodes)


def exposed_storages(graph: fx.Graph) -> set[int]:
    """The memory whose layout shows: the caller gets it, or `as_strided` names places in it."""
    addressing = (node for node in graph.nodes if "as_strided" in str(node.target))
    operands = (x for node in (graph.output_node(), *addressing) for x in node.all_input_nodes)
    return storages(operands)


def all_writes(nodes: Iterable[fx.Node]) -> set[int]:
    return {storage for node in nodes for storage in writes(node)}


def dependencies(nodes: Sequence[fx.Node]) -> "nx.DiGraph[fx.Node]":
    """An edge to each node from those that must run before it, barriers aside."""
    order: nx.DiGraph[fx.Node] = nx.DiGraph()
    writer: dict[int, fx.Node] = {}
    readers: dict[int, list[fx.Node]] = {}
    for node in nodes:
        read, written = reads(node), writes(node)
        earlier = [*node.all_input_nodes, *(writer[s] for s in read | written if s in writer)]
        for storage in written:
            earlier += readers.pop(storage, [])
            writer[storage] = node
        for storage in read - written:
            readers.setdefault(storage, []).append(node)
        order.add_node(node)
        order.add_edges_from((before, node) for before in earlier)
    return order


def erase_unused(nodes: Iterable[fx.Node]) -> None:
    """Erase those of the nodes that are pure and unused, and then their inputs likewise."""
    pending = list(nodes)
    while pending:
        node = pending.pop()
        if not is_erased(node) and not node.users and is_pure(node):
            pending += node.all_input_nodes
            node.graph.erase_node(node)
