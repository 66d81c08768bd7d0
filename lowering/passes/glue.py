"""Making ops of glue: small work that follows no core, and would cut a launch list in two."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from itertools import pairwise

import networkx as nx
from torch import fx

from fusedk.lowering.graph.building import add_call, replace_with_equal
from fusedk.lowering.graph.effects import Scopes, all_writes, dependencies, scopes_of
from fusedk.lowering.graph.nodes import (
    aten,
    between,
    is_view,
    named_arguments,
    readers_of,
    value_of,
)
from fusedk.lowering.graph.sites import Site
from fusedk.lowering.kernels.records import supported
from fusedk.lowering.ops.policy import Policy
from fusedk.lowering.passes.expression_calls import (
    ExpressionCall,
    become,
    expression_call,
    is_expressible,
    is_reduction,
    new_site,
)
from fusedk.lowering.passes.op_nodes import (
    device_of,
    in_example,
    is_intact,
    is_joinable,
    is_result,
    maker_of,
)
from fusedk.lowering.passes.regions import Region, key_of, pays
from fusedk.lowering.passes.select import select_like
from fusedk.lowering.runtime.platform import Unsupported
from fusedk.lowering.shapes import example_size
from fusedk.lowering.torch_internals import OpOverload

# Up to here a pass takes about as long as its launch. On more, Inductor's fusion is what counts.
_MOST_ELEMENTS = 2**18
_MOST_LAUNCHES = 4  # In one gap, which Inductor might do in one.


@dataclass
class _Glue:
    """Nodes that become one op, in the place of the last."""

    nodes: list[fx.Node]
    call: ExpressionCall


@dataclass
class _Joined:
    """Regions that glue will join into one. The first pays for a launch list of its own."""

    whole: Region
    downstream: set[fx.Node] = field(default_factory=set)  # The ops, and all that follows them.
    glued: set[fx.Node] = field(default_factory=set)
    pending: list[_Glue] = field(default_factory=list)  # Until another region pays.


def spell_copying_reshapes(graph: fx.Graph) -> None:
    """Split a small reshape that copies an op's result into a view and a copy, which is glue."""
    for node in graph.find_nodes(op="call_function", target=aten.reshape.default):
        source, shape = named_arguments(node).values()
        maker = maker_of(source)
        if not (is_joinable(maker) and device_of(maker).architecture.is_gpu) or is_view(node):
            continue
        is_small = 0 < (example_size(value_of(node).numel()) or 0) <= _MOST_ELEMENTS
        if is_small and all(isinstance(x.target, OpOverload) for x in readers_of(node)):
            copy = add_call(node, node, aten.contiguous.default, source)
            replace_with_equal(node, add_call(node, node, aten.view.default, copy, shape))


def glue_regions(graph: fx.Graph, regions: Sequence[Region], policy: Policy) -> list[Site]:
    """Make ops of the glue between regions, which then are outdated. Return a site for each."""
    regions = [region for region in regions if device_of(region.ops[0]).platform != "cpu"]
    if all(first.key != second.key for first, second in pairwise(regions)):
        return []
    order, written = dependencies(list(graph.nodes)), all_writes(graph.nodes)
    scopes = scopes_of(graph)
    chosen: list[tuple[_Glue, fx.Node]] = []
    joined = None
    for region in regions:
        if joined:
            _follow(joined, region, order)
            try:
                joined.pending += _glue_between(joined, region, order, scopes, written)
            except Unsupported:
                joined = None
        if pays(region, policy):
            if not joined:
                _follow(joined := _Joined(Region(region.key)), region, order)
            chosen += [(glue, region.ops[0]) for glue in joined.pending]
            joined.pending = []
        for node in region.ops if joined else ():
            joined.whole.add(node)  # type: ignore[union-attr]
    return [_build(glue, like, policy) for glue, like in chosen]


def _follow(joined: _Joined, region: Region, order: "nx.DiGraph[fx.Node]") -> None:
    joined.downstream.update(region.ops)
    for node in between((joined.whole.ops[-1:] or region.ops)[0], region.ops[-1]):
        if not joined.downstream.isdisjoint(order.predecessors(node)):
            joined.downstream.add(node)


def _glue_between(
    joined: _Joined,
    region: Region,
    order: "nx.DiGraph[fx.Node]",
    scopes: Scopes,
    written: set[int],
) -> list[_Glue]:
    """The glue between the joined regions and the next. Raises `Unsupported` if it is too much."""
    whole = joined.whole
    apart = region.key != whole.key or scopes[region.ops[0]] != scopes[whole.ops[-1]]
    supported(not apart and not any(map(whole.aliases, region.ops)), "more than work parts them")

    def fits(node: fx.Node) -> bool:
        tensors = [node, *node.all_input_nodes]
        # Its reads move to the end of its glue, and what is within that is never stored.
        if not is_expressible(node) or not is_intact(node, written):
            return False
        small = all(
            in_example(value_of(x).numel()) in range(1, _MOST_ELEMENTS + 1) for x in tensors
        )
        return small and key_of(node) == whole.key

    gap = _gap(joined, region, order)
    supported(all(map(fits, gap)), "the templates cannot do all the work")
    found = [_Glue(nodes, expression_call(nodes)) for nodes in _groups(gap)]
    supported(len(found) <= _MOST_LAUNCHES, "it would take too many launches")
    joined.glued |= gap
    return found


def _gap(joined: _Joined, region: Region, order: "nx.DiGraph[fx.Node]") -> set[fx.Node]:
    """The work that must wait for the joined regions, and that `region` must wait for."""
    pending, seen = list(region.ops), set(region.ops)
    while pending:
        for node in order.predecessors(pending.pop()):
            done = node in seen or node in joined.glued or node in joined.whole.members
            if node in joined.downstream and not done:
                seen.add(node)
                pending.append(node)
    return {node for node in seen - set(region.ops) if not (is_view(node) or is_result(node))}


def _groups(gap: Collection[fx.Node]) -> list[list[fx.Node]]:
    """A result is stored if it is reduced, or if more than one launch or another node reads it."""
    roots: dict[fx.Node, fx.Node] = {}
    for node in sorted(gap, reverse=True):
        readers = {roots.get(user, node) for user in node.users}
        roots[node] = readers.pop() if len(readers) == 1 and not is_reduction(node) else node
    nodes = sorted(gap)
    return [[n for n in nodes if roots[n] is root] for root in nodes if roots[root] is root]


def _build(glue: _Glue, like: fx.Node, policy: Policy) -> Site:
    site = new_site(glue.nodes, glue.call)
    become(glue.nodes[-1], glue.call)
    select_like(glue.nodes[-1], like, policy)
    return site
