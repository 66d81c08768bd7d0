"""Applying rules to a graph. Every check that does not depend on the rule is made here."""

import inspect
import operator
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from torch import Tensor, fx
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode

from fusedk.lowering.checks import ArgumentError
from fusedk.lowering.graph.effects import (
    erase_unused,
    is_barrier,
    is_random,
    is_write,
    reads,
    writes,
)
from fusedk.lowering.graph.nodes import (
    VALUE,
    aten,
    between,
    is_tensor,
    is_view,
    storages,
    value_of,
)
from fusedk.lowering.graph.sites import (
    fused_sites,
    missed_sites,
    origin_of,
    set_fused_sites,
    site_at,
)
from fusedk.lowering.graph.sizes import Inexpressible, Sizes
from fusedk.lowering.ops.definition import OPS
from fusedk.lowering.runtime.platform import FallbackWarning
from fusedk.lowering.shapes import axis_order, same_layout, same_shape, same_strides
from fusedk.lowering.torch_internals import OpOverload, is_erased, tree_leaves
from fusedk.patterns.language import Match, Pattern, values_in
from fusedk.patterns.layout import RELAYOUT
from fusedk.patterns.recorder import Recorded, adopt, emit, record, redirect

Writes = dict[int, fx.Node]
# No argument of a rule can have either of these names.
# The capture for a call with several results, of which the match follows the first. The rule
# returns as many, and they replace the match and the other results.
SEVERAL = "<several>"
# The capture for an inner node whose value is wanted too, as a quantiser's scales are. The rule
# returns a pair, whose second replaces that node. All its operands must come before it.
SECOND = "<second>"
# The capture for a write that stores an inner node's value, as `stored` matches. The rule's op does
# that write too.
WRITE = "<write>"


class Miss(Exception):
    """A match may not be rewritten. The message tells the model's author why."""


def require(condition: Any, reason: str = "") -> None:
    """Refuse the match unless the condition holds. With no reason, it is not even a near miss."""
    if not condition:
        raise Miss(reason)


@dataclass(frozen=True)
class Rule:
    pattern: Pattern
    build: Callable[..., Any]
    site: str | None

    @cached_property
    def parameters(self) -> frozenset[str]:
        return frozenset(inspect.signature(self.build).parameters)

    @cached_property
    def takes_all(self) -> bool:
        return inspect.getfullargspec(self.build).varkw is not None


def rule(pattern: Pattern, site: str | None = None) -> Callable[[Callable[..., Any]], Rule]:
    """Make a rule of a function from captures to their replacement, written in plain PyTorch.

    The function runs on example values; `result` is that of the matched expression. `site` names
    the pattern in the report: each rewrite counts as one site, and each refusal as a near miss.
    """
    return lambda build: Rule(pattern, build, site)


def apply_rules(graph: fx.Graph, rules: Sequence[Rule]) -> None:
    """Rewrite each node, from first to last, with the first rule that takes it."""
    if not rules:
        return
    sizes = Sizes(graph)
    last_writes = {memory: n for n in graph.nodes if is_write(n) for memory in writes(n)}
    by_root: dict[Any, list[Rule]] = {}
    for each in rules:
        assert each.pattern.roots, f"{each.build.__name__} does not start from a known op"
        for target in each.pattern.roots:
            by_root.setdefault(target, []).append(each)
    pending = list(reversed(graph.nodes))
    while pending:
        root = pending.pop()
        for each in () if is_erased(root) else by_root.get(root.target, ()):
            if (added := _apply(each, root, sizes, last_writes)) is not None:
                pending += reversed(added)
                break


def _apply(rule: Rule, root: fx.Node, sizes: Sizes, last_writes: Writes) -> list[fx.Node] | None:
    """A rule's own code all runs before the graph changes, so its faults cost only the site."""
    length = len(root.graph.nodes)
    try:
        return _rewrite_first_match(rule, root, sizes, last_writes)
    except Exception as error:
        if is_erased(root) or len(root.graph.nodes) != length:
            raise
        name = getattr(rule.build, "__name__", repr(rule.build))
        reason = f"the rule {name} raised {type(error).__name__}: {error}"
        site = site_at(root, rule.site or name, reason)
        missed_sites(root)[site.pattern] = site
        message = f"fusedk leaves a site unfused ({site.source}): {reason}"
        warnings.warn(message, FallbackWarning, stacklevel=1)
        return None


def _rewrite_first_match(
    rule: Rule, root: fx.Node, sizes: Sizes, last_writes: Writes
) -> list[fx.Node] | None:
    reason = None
    for match in rule.pattern.match(root, Match()):
        try:
            return _rewrite(rule, root, match, sizes, last_writes)
        except (Miss, ArgumentError, Inexpressible) as refusal:
            reason = reason or str(refusal)
        except GuardOnDataDependentSymNode:
            reason = reason or "one of its sizes depends on the data"
    if reason and rule.site and not missed_sites(root):
        missed_sites(root)[rule.site] = site_at(root, rule.site, reason)
    return None


def _rewrite(
    rule: Rule, root: fx.Node, match: Match, sizes: Sizes, last_writes: Writes
) -> list[fx.Node]:
    matched = sorted(match.nodes)
    old = value_of(root)
    operands: list[fx.Node] = []
    captures = values_in({**match.captures, "result": root}, operands)
    wanted = {k: item for k, item in captures.items() if k in rule.parameters or rule.takes_all}
    several = match.captures.get(SEVERAL)
    siblings = [user for user in several.users if user.args[1] != 0] if several else []
    second = match.captures.get(SECOND)
    in_place = is_write(root)
    require(is_tensor(root), "the result is a tensor subclass")

    def build() -> Any:
        new = rule.build(**wanted)
        if several:
            olds = (old, *value_of(several)[1:])
            require(all(map(same_layout, new, olds)), "its results are laid out otherwise")
        if second:
            return _conform(new[0], old), _conform(new[1], value_of(second))
        return new if in_place or several else _conform(new, old)

    new, calls = record(build, old.fake_mode)
    write = match.captures.get(WRITE)
    if write:
        _check_write(write, matched, root)
    _check_order([node for node in matched if node is not write], root, write)
    replaced = {root, second or root, write or root, *siblings}
    staying = _check_users(match.including(*siblings), replaced, calls)
    if old.requires_grad:
        _check_kept(operands, root, last_writes)
    place = several or second or root
    given = (node for node in operands if node not in (root, write))
    added = emit(calls, given, place, sizes, unpacks_last=second is not None)
    if several:
        added.append(_take_results(added[-1], root, siblings))
    elif second:
        _take_pair(added, new, root, second)
    elif all(map(is_view, added)):
        redirect(root, added[-1])
    elif not in_place:
        adopt(added, added[-1], old)
        root.replace_all_uses_with(added[-1])

    inputs = root.all_input_nodes
    sites = tuple(site for node in matched if node not in staying for site in fused_sites(node))
    if op_node := next((node for node in reversed(added) if node.target in OPS), None):
        set_fused_sites(op_node, (*sites, site_at(root, rule.site)) if rule.site else sites)
    root.graph.erase_node(root)
    if write:
        inputs = [*inputs, *write.all_input_nodes]
        root.graph.erase_node(write)
    for node in reversed(matched):  # The op now draws their random numbers.
        if not is_erased(node) and isinstance(node.target, OpOverload) and is_random(node):
            erase_unused(inputs)
            inputs = [*inputs, *node.all_input_nodes]
            root.graph.erase_node(node)
    erase_unused([*inputs, *added[:-1], *([second] if second else [])])
    return added


def _take_results(call: fx.Node, root: fx.Node, siblings: list[fx.Node]) -> fx.Node:
    """Let the results of `call` be the root's and its siblings'. Returns the root's new node."""
    values = [value_of(root), *value_of(call)[1:]]
    for sibling in siblings:
        values[sibling.args[1]] = value_of(sibling)  # type: ignore[index]
        sibling.update_arg(0, call)
    with call.graph.inserting_after(call):
        first = call.graph.call_function(operator.getitem, (call, 0))
    call.meta, first.meta = origin_of(root) | {VALUE: tuple(values)}, origin_of(root)
    root.replace_all_uses_with(first)
    return first


def _take_pair(added: list[fx.Node], pair: Any, root: fx.Node, second: fx.Node) -> None:
    makers = [next(node for node in added if value_of(node) is value) for value in pair]
    firsts = [makers[0]]
    for node in firsts:  # They were made in the place of `second`, but stand for the root.
        node.meta = origin_of(root) | {VALUE: value_of(node)}
        firsts += [operand for operand in node.all_input_nodes if operand in added]
    for maker, old in zip(makers, (root, second), strict=True):
        adopt(added, maker, value_of(old))
        old.replace_all_uses_with(maker)
    for node in added:
        if isinstance(value_of(node), tuple):
            node.meta[VALUE] = tuple(value_of(sorted(node.users)))


def _conform(new: Tensor, old: Tensor) -> Tensor:
    require(same_shape(new.shape, old.shape), "broadcasting makes the result larger than its input")
    require(new.dtype == old.dtype, f"type promotion makes the result {old.dtype}")
    if not same_strides(new, old):
        new = RELAYOUT(new, axis_order(old))
    require(same_strides(new, old), "the result has gaps in memory")
    return new


def _check_write(write: fx.Node, matched: list[fx.Node], root: fx.Node) -> None:
    """The write moves to the root, and all that the op reads is read before it."""
    memory = writes(write)
    for node in between(*sorted((write, root))):
        if is_barrier(node) or (node not in matched and memory & (reads(node) | writes(node))):
            raise Miss(f"{_name(node)} may use its state between its steps")
    late = (node for node in matched if node > write)
    require(not any(memory & reads(node) for node in late), "it reads what it has just stored")
    require(not write.users, "the result of its write is used")


def _check_order(matched: list[fx.Node], root: fx.Node, own_write: fx.Node | None) -> None:
    """The replacement stands where the root stood, so all that was matched moves down to there."""
    touched = storages(n for node in matched[:-1] for n in (node, *node.all_input_nodes))
    for node in between(matched[0], root):
        if is_barrier(node):
            raise Miss(f"{_name(node)} may change grad mode or other state between its steps")
        if node is not own_write and writes(node) & touched:
            raise Miss(f"{_name(node)} may write to one of its tensors between its steps")


def _check_users(match: Match, replaced: set[fx.Node], calls: list[Recorded]) -> set[fx.Node]:
    """What the replacement or other nodes use stays in the graph, and must be cheap."""
    passed_on = {id(x) for call in calls for x in tree_leaves((call.args, call.kwargs))}
    staying: set[fx.Node] = set()
    for node in sorted(match.nodes - replaced, reverse=True):
        outside = any(user in staying or user not in match.nodes for user in node.users)
        if outside or id(value_of(node)) in passed_on:
            cheap = node in match.shareable or is_view(node) or node.target is aten.to.dtype
            require(cheap, f"the result of {_name(node)} is also used elsewhere")
            staying.add(node)
    return staying


def _check_kept(operands: list[fx.Node], root: fx.Node, last_writes: Writes) -> None:
    """An op keeps its operands for the backward pass, where the matched nodes may not have."""
    for memory in storages(operands) - storages([root]):
        if (write := last_writes.get(memory)) and write > root:
            raise Miss(f"{_name(write)} later overwrites an operand that its gradient needs")


def _name(node: fx.Node) -> str:
    return str(getattr(node.target, "__name__", node.target)).split(".")[0]
