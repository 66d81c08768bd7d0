"""Growing each GEMM and norm over the pointwise nodes beside it, whatever they compute.

The nodes become `map_expression` ops. Planning then merges those into their cores, size by size.
"""

import heapq
from collections.abc import Iterator
from dataclasses import replace
from functools import cache

from torch import fx

from fusedk.lowering import ops
from fusedk.lowering.expression.primitives import instructions
from fusedk.lowering.graph.effects import SIZE_READERS, all_writes, erase_unused, scopes_of
from fusedk.lowering.graph.nodes import (
    aten,
    base_of,
    between,
    is_tensor,
    is_view,
    readers_of,
    storages,
    value_of,
    with_views,
)
from fusedk.lowering.graph.sites import Site, site_at
from fusedk.lowering.graph.sizes import changing_symbols
from fusedk.lowering.kernels import table
from fusedk.lowering.ops.definition import OPS
from fusedk.lowering.ops.policy import Policy, weighs_stock
from fusedk.lowering.passes.computed_operands import absorbed_operands, release_operands
from fusedk.lowering.passes.expression_calls import (
    POINTWISE,
    become,
    expression_call,
    expression_of,
    is_expressible,
    is_reduction,
    new_site,
)
from fusedk.lowering.passes.op_nodes import device_of, is_intact, is_joinable, is_result, stream_of
from fusedk.lowering.passes.pointwise_groups import Growth, Judge
from fusedk.lowering.passes.select import accept_like
from fusedk.lowering.passes.views import with_views_first
from fusedk.lowering.regions.epilogues import NORMS, ROW_PASSES
from fusedk.lowering.shapes import example_size, same_shape
from fusedk.lowering.torch_internals import is_erased

_MOST_NODES = 96  # That are looked at after one core.
_MOST_ATTEMPTS = 6  # At ever shorter groups.
_CHEAP = 6  # Instructions that may be repeated for each element, or for each reader.


class Epilogues:
    def __init__(self, graph: fx.Graph, policy: Policy) -> None:
        self._graph, self._policy, self._judge = graph, policy, Judge(policy)
        self._written, self._scopes = all_writes(graph.nodes), scopes_of(graph)
        self._taken: set[fx.Node] = set()
        self._refusals: dict[fx.Node, str] = {}
        self._is_pointwise = cache(self._is_pointwise_anew)
        self._leads_to = cache(self._leads_to_anew)

    def grow(self) -> list[Site]:
        """Grow the epilogues. Return a site for each new op, but for residual adds beside norms."""
        nodes = list(filter(is_joinable, self._graph.nodes))
        cores = [node for node in nodes if table.takes_epilogue(OPS[node.target])]
        has_lists = any(table.is_anchor(OPS[node.target]) for node in nodes)
        if not cores or not (
            has_lists or not weighs_stock(self._policy) or not _is_timed(cores[0])
        ):
            return []
        for core in [core for core in cores if self._has_computed_operand(core)]:
            release_operands(core)
        self._scopes = scopes_of(self._graph)
        self._leads_to.cache_clear()
        growths = [self._after(core) for core in reversed(cores)]
        growths += [self._before(core) for core in cores if OPS[core.target] in ROW_PASSES]
        growths = [growth for growth in growths if growth.groups]
        for growth in growths:
            self._take_producers(growth)
        return self._build(growths)

    def refused(self) -> list[Site]:
        """A site with the reason, for each group of pointwise work that is left to Inductor."""
        left = (x for x in self._refusals if not is_erased(x) and x.target not in OPS)
        sites = [site_at(node, POINTWISE, self._refusals[node]) for node in left]
        return [replace(site, op=ops.map_expression.name) for site in sites]

    def _is_pointwise_anew(self, node: fx.Node) -> bool:
        """Whether the node is pointwise and touches nothing written, so that its reads may move."""
        if not is_expressible(node) or is_reduction(node):
            return False
        return is_intact(node, self._written)

    def _fits(self, node: fx.Node, core: fx.Node) -> bool:
        if node in self._taken or not self._is_pointwise(node):
            return False
        symbols = [changing_symbols(value_of(x.all_input_nodes)) for x in (node, core)]
        same_scope = self._scopes[node] == self._scopes[core]
        return same_scope and stream_of(node) == stream_of(core) and symbols[0] <= symbols[1]

    def _has_computed_operand(self, core: fx.Node) -> bool:
        sources = (base_of(x) for x in absorbed_operands(core))
        computed = any(self._fits(x, core) and self._follows_an_op(x) for x in sources)
        if not computed or not device_of(core).architecture.is_gpu:
            return False
        intact = is_intact(core, self._written)
        return intact and "stock" not in self._leads_to(core)

    def _after(self, core: fx.Node) -> Growth:
        growth, source = Growth(core, []), core
        while self._written.isdisjoint(storages([source])):
            groups = [x for x in self._groups_after(source, core) if self._pays(x, source)]
            refusal = None
            for group in groups[::-1][:_MOST_ATTEMPTS]:
                reason = self._judge.refusal(replace(growth, groups=[*growth.groups, group]))
                if reason is None:
                    break
                refusal = refusal or (group[-1], reason)
            else:
                self._note(refusal, core)
                break
            self._note(refusal, core)
            growth.groups.append(group)
            self._taken.update(group)
            source = group[-1]
        return growth

    def _note(self, refusal: tuple[fx.Node, str] | None, core: fx.Node) -> None:
        if refusal and device_of(core).architecture.is_gpu:
            self._refusals.setdefault(*refusal)

    def _groups_after(self, source: fx.Node, core: fx.Node) -> Iterator[list[fx.Node]]:
        """Ever longer runs of nodes that follow from `source`, each with one result."""
        group: list[fx.Node] = []
        pending, seen = sorted(set(readers_of(source))), set[fx.Node]()
        while pending and len(seen) < _MOST_NODES:
            if (node := heapq.heappop(pending)) in seen or not self._fits(node, core):
                continue
            seen.add(node)
            # A view within the work ends a group. The next one starts from that view.
            if any(is_view(x) and base_of(x) in group for x in node.all_input_nodes):
                continue
            group.append(node)
            for user in node.users:
                heapq.heappush(pending, user)
            needed = _ancestors(node, group)
            if all(user in needed for x in needed[:-1] for user in x.users):
                yield needed

    def _pays(self, group: list[fx.Node], source: fx.Node) -> bool:
        """Whether an epilogue pays. Where Inductor has the readers, they do this for free."""
        ends, result, given = self._leads_to(group[-1]), value_of(group[-1]), value_of(source)
        is_shared = bool(set(readers_of(source)) - set(group))
        if (is_shared or result.itemsize > given.itemsize) and self._is_on_its_way(group[-1]):
            return False  # Those epilogues can do it again, and nothing more is stored.
        if is_shared:
            feeds_norm = any(_is_norm_of(x, group[-1]) for x in group[-1].users)
            return (
                ends - {"output"} == {"op"}
                and not feeds_norm
                and not _waits_for_a_reader(group, source)
            )
        return "stock" not in ends if result.itemsize > given.itemsize else bool(ends - {"stock"})

    def _is_on_its_way(self, node: fx.Node, steps: int = _MOST_ATTEMPTS) -> bool:
        """Whether only later epilogues read it, perhaps through a few more pointwise nodes."""
        return all(
            x in self._taken
            or (steps > 0 and self._is_pointwise(x) and self._is_on_its_way(x, steps - 1))
            for x in readers_of(node)
        )

    def _leads_to_anew(self, node: fx.Node) -> frozenset[str]:
        """The kinds of node that read it, at the end of any pointwise work."""
        ends: set[str] = set()
        for reader in readers_of(node):
            if reader.target in OPS or reader in self._taken or reader.op == "output":
                ends.add("output" if reader.op == "output" else "op")
            elif reader.target is aten.cat.default or self._is_pointwise(reader):
                ends |= self._leads_to_beyond(reader)
            elif reader.target not in SIZE_READERS:
                ends.add("stock")
        return frozenset(ends)

    def _leads_to_beyond(self, node: fx.Node) -> frozenset[str]:
        try:
            return self._leads_to(node)
        except RecursionError:  # A thousand pointwise nodes in a row are no epilogue.
            return frozenset({"stock"})

    def _before(self, norm: fx.Node) -> Growth:
        rows = norm.all_input_nodes[0]
        growth = Growth(norm, [[rows]], before_core=True)
        pays = self._fits(rows, norm) and (_is_residual_add([rows]) or self._follows_an_op(rows))
        if not pays or self._judge.refusal(growth):
            return Growth(norm, [])
        self._taken.add(rows)
        return growth

    def _follows_an_op(self, node: fx.Node) -> bool:
        """Whether the node depends on an op, so that it cannot run before the launch list."""
        pending, seen = list(node.all_input_nodes), set[fx.Node]()
        while pending and len(seen) < _MOST_NODES:
            x = base_of(pending.pop())
            if x.target in OPS or x in self._taken or is_result(x):
                return True
            if x not in seen and (x.target is aten.cat.default or self._is_pointwise(x)):
                seen.add(x)
                pending += x.all_input_nodes
        return False

    def _take_producers(self, growth: Growth) -> None:
        """Extend each group over the pointwise nodes that give its inputs."""
        for index, group in enumerate(growth.groups):
            tried: set[fx.Node] = set()
            while untried := [
                x
                for node in group
                for x in node.all_input_nodes
                if x not in tried and x not in group
            ]:
                tried.add(operand := max(untried))
                if (producer := self._producer(operand, group, growth.core)) is None:
                    continue
                longer = sorted([producer, *group])
                groups = [*growth.groups[:index], longer, *growth.groups[index + 1 :]]
                if self._judge.refusal(replace(growth, groups=groups)) is None:
                    group[:] = longer
                tried.add(producer)

    def _producer(self, operand: fx.Node, group: list[fx.Node], core: fx.Node) -> fx.Node | None:
        """The node to add to the group in place of this input, if that pays."""
        node = base_of(operand)
        if not self._fits(node, core) or (expression := expression_of(node)) is None:
            return None
        cheap, waits = instructions(expression) <= _CHEAP, self._follows_an_op(node)
        is_broadcast = not same_shape(value_of(operand).shape, value_of(group[-1]).shape)
        private = set(readers_of(node)) <= set(group)
        if is_broadcast:
            pays = (cheap and (private or waits)) or (private and waits)
        else:
            grows = sum(map(_bytes, node.all_input_nodes)) > _bytes(node)
            pays = (waits or not grows) if private else cheap and not grows
        if not pays or (node is not operand and not (waits and is_broadcast)):
            return None
        if node is not operand:
            if (moved := with_views_first(operand)) is None:
                return None
            for user in group:
                user.replace_input_with(operand, moved)
            erase_unused([operand])
            self._scopes[node := moved] = self._scopes[core]
        return node

    def _build(self, growths: list[Growth]) -> list[Site]:
        groups = [
            (group, expression_call(group), growth) for growth in growths for group in growth.groups
        ]
        groups.sort(key=lambda item: item[0][-1])
        sites = [
            new_site(group, call)
            for group, call, growth in groups
            if not (_is_residual_add(group) and OPS[growth.core.target] in NORMS)
        ]
        for group, call, growth in groups:
            become(group[-1], call)
            accept_like(group[-1], growth.core, self._policy)
        for growth in growths:
            self._bring_together(growth)
        return sites

    def _bring_together(self, growth: Growth) -> None:
        """Move the core down to its epilogue, past whatever gives that its other inputs."""
        core, first = growth.core, growth.groups[0][-1]
        movable = self._written.isdisjoint(storages(core.all_input_nodes))
        if movable and not growth.before_core and set(readers_of(core)) == {first}:
            for node in sorted(with_views(core)):
                first.prepend(node)


def _is_timed(node: fx.Node) -> bool:
    return device_of(node).architecture.timed


def _is_norm_of(reader: fx.Node, rows: fx.Node) -> bool:
    return OPS.get(reader.target) in ROW_PASSES and reader.args[0] is rows


def _waits_for_a_reader(group: list[fx.Node], source: fx.Node) -> bool:
    """Whether an input comes from another reader of `source`, as in `x - x.mean()`."""
    own, later = {*with_views(source), *group}, set()
    for node in between(source, group[-1]):
        if node not in own and any(x in own or x in later for x in node.all_input_nodes):
            later.add(node)
    return any(x in later and is_tensor(x) for node in group for x in node.all_input_nodes)


def _is_residual_add(group: list[fx.Node]) -> bool:
    add, values = group[0], value_of([group[0], *group[0].all_input_nodes])
    alike = all(x.dtype == values[0].dtype and same_shape(x.shape, values[0].shape) for x in values)
    return len(group) == 1 and add.target is aten.add.Tensor and len(values) == 3 and alike


def _ancestors(node: fx.Node, among: list[fx.Node]) -> list[fx.Node]:
    """The node and its ancestors `among` these, in order."""
    needed = {node}
    for x in reversed(among):
        if x in needed:
            needed.update(x.all_input_nodes)
    return [x for x in among if x in needed]


def _bytes(node: fx.Node) -> int:
    x = value_of(node)
    return (example_size(x.numel()) or 0) * int(x.itemsize)
