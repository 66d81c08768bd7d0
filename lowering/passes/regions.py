"""Finding the regions of ops that can run from one call, and moving other nodes out of them."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakKeyDictionary

from torch import fx

from fusedk.lowering import ops
from fusedk.lowering.graph.effects import dependencies, is_barrier, writes
from fusedk.lowering.graph.nodes import (
    base_of,
    is_stored,
    is_tensor,
    is_view,
    named_arguments,
    readers_of,
    storages,
    value_of,
)
from fusedk.lowering.graph.sizes import changing_symbols
from fusedk.lowering.kernels.table import is_anchor
from fusedk.lowering.ops.definition import OPS
from fusedk.lowering.ops.policy import Policy, weighs_stock
from fusedk.lowering.passes.footprint import Footprint
from fusedk.lowering.passes.op_nodes import device_of, is_joinable, is_result, stream_of

_NEARBY = 6  # A layer's other gradients may stand between a GEMM and its epilogue.
_CACHE_LENGTHS: WeakKeyDictionary[fx.Graph, frozenset[Any]] = WeakKeyDictionary()


@dataclass(eq=False)
class Region:
    """Ops that run together in the place of the last, and the nodes that must wait for them."""

    key: Any
    cause: tuple[str, fx.Node] | None = None  # Why it could not join the last, and by which op.
    ops: list[fx.Node] = field(default_factory=list)
    waiting: list[fx.Node] = field(default_factory=list)
    members: set[fx.Node] = field(default_factory=set)  # The ops, and views of their results.
    blocked: set[fx.Node] = field(default_factory=set)  # The waiting nodes that are not such views.
    bases: dict[int, set[fx.Node]] = field(default_factory=dict)  # The operands, by storage.
    written: set[int] = field(default_factory=set)

    def add(self, node: fx.Node) -> None:
        self.ops.append(node)
        self.members.add(node)
        self.written |= writes(node)
        for storage, base in _operand_bases(node):
            self.bases.setdefault(storage, set()).add(base)

    def aliases(self, node: fx.Node) -> bool:
        """Whether memory that is written would enter by two inputs. Planning could not see that."""
        written = self.written | writes(node)
        return any(
            storage in written and self.bases.get(storage, set()) - {base}
            for storage, base in _operand_bases(node)
        )


def find_regions(
    graph: fx.Graph,
    spare: Callable[[Region, fx.Node], float] | None = None,
    firsts: Collection[fx.Node] = (),
) -> list[Region]:
    """`spare` gives the bytes that a region may waste, at least, by taking in a node.

    Each of `firsts` starts a region.
    """
    order = dependencies(list(graph.nodes))
    regions: list[Region] = []
    current: Region | None = None
    footprint = Footprint()
    for node in graph.nodes:
        earlier = set(order.predecessors(node))
        if is_joinable(node):
            key, footprint = key_of(node), footprint.with_op(node)
            cause = None
            if current:
                wastes = footprint.is_wasteful(spare(current, node) if spare else 0)
                cause = _cause_of_cut(current, node, key, earlier, node in firsts, wastes)
            if not current or cause:
                regions.append(current := Region(key, cause))
                footprint = Footprint().with_op(node)
            current.add(node)
        elif is_barrier(node):
            current = None
        elif current and (earlier & current.members or earlier & current.blocked):
            current.waiting.append(node)
            is_member = (is_view(node) or is_result(node)) and not earlier & current.blocked
            (current.members if is_member else current.blocked).add(node)
    return regions


def _cause_of_cut(
    region: Region, node: fx.Node, key: Any, earlier: set[fx.Node], is_first: bool, wastes: bool
) -> tuple[str, fx.Node] | None:
    """Why the node cannot join the region, and the op that is to blame."""
    if is_first:
        return "a pass starts with short lists, so that the GPU need not wait", node
    if key[:2] != region.key[:2]:
        return "it runs on another device or stream", node
    if key != region.key:
        return "it has other symbolic sizes, and is planned again when they change", node
    if waited_for := earlier & region.blocked:
        return "the next list needs its result", min(waited_for)
    if region.aliases(node):
        return "it shares memory with another operand, and one of them is written", node
    if _attends_any_length(region.ops[-1]):
        return "its number of queries varies, and equal layers then share a plan", region.ops[-1]
    if wastes and not _is_epilogue(node, region):
        return "one list would keep too much memory alive", node
    return None


def _is_epilogue(node: fx.Node, region: Region) -> bool:
    """Whether the node is an epilogue of an op in the region, and so must stay with it."""
    sources = map(base_of, node.all_input_nodes)
    return OPS[node.target] is ops.map_expression and any(
        x in region.ops[-_NEARBY:] for x in sources
    )


def _attends_any_length(node: fx.Node) -> bool:
    """A list ends here, so that a model's layers have equal lists and a new prompt plans one."""
    attends = OPS[node.target] in (ops.attention, ops.attention_with_expression)
    return attends and bool(changing_symbols(value_of(node).size(2)))


def pays(region: Region, policy: Policy) -> bool:
    """Whether the region is worth a launch list. On HIP and Metal, which are untimed, all are."""
    architecture, used = device_of(region.ops[0]).architecture, {OPS[n.target] for n in region.ops}
    caches_rotation = architecture.is_gpu and used >= {ops.rotary, ops.cache_write}
    always = not weighs_stock(policy) or not architecture.timed
    return always or caches_rotation or any(map(is_anchor, used))


def tokens_vary(region: Region) -> bool:
    """Whether the tokens of the region's GEMMs or attention vary. A growing cache is not that."""
    return any(changing_symbols(value_of(n)) for n in region.ops if is_anchor(OPS[n.target]))


def key_of(node: fx.Node) -> Any:
    """What a region's ops have in common.

    A list is planned anew for each value of its symbolic sizes. So ops with other symbols get a
    list of their own: a growing cache then replans one attention, not the whole model.
    """
    operands = node.all_input_nodes
    if OPS.get(node.target) is ops.quantise:  # A weight has no symbols, but goes with its layer.
        layers = (user for result in node.users for user in result.users if user.target in OPS)
        operands += [operand for layer in layers for operand in layer.all_input_nodes]
    is_of_weights = OPS.get(node.target) is ops.map_expression and all(map(is_stored, operands))
    if is_of_weights or OPS.get(node.target) is ops.claim_slots:
        layers = (reader for reader in readers_of(node) if reader.target in OPS)
        operands += [operand for layer in layers for operand in layer.all_input_nodes]
    tensors = [value_of(n) for n in operands if is_tensor(n)]
    return (
        tensors[0].device,
        stream_of(node),
        changing_symbols(tensors) - _cache_lengths(node.graph),
    )


def _cache_lengths(graph: fx.Graph) -> frozenset[Any]:
    """The symbols for the slots of static caches, which stay the same from call to call."""
    if graph not in _CACHE_LENGTHS:
        writes = (node for node in graph.nodes if OPS.get(node.target) is ops.cache_write)
        given = [value_of(named_arguments(node)) for node in writes]
        caches, values = ([x[name] for x in given] for name in ("cache", "values"))
        _CACHE_LENGTHS[graph] = changing_symbols(caches) - changing_symbols(values)
    return _CACHE_LENGTHS[graph]


def _operand_bases(node: fx.Node) -> list[tuple[int, fx.Node]]:
    bases = [base_of(n) for n in node.all_input_nodes if is_tensor(n)]
    return [(storage, base) for base in bases for storage in storages([base])]
