"""Giving attention the expression of its bias, as of ALiBi, so that the bias is never stored."""

import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import torch
from torch import fx

from fusedk.lowering import ops
from fusedk.lowering.checks import INDICES
from fusedk.lowering.expression.ir import Expression, Term, inputs
from fusedk.lowering.expression.primitives import instructions
from fusedk.lowering.graph.building import add_call
from fusedk.lowering.graph.effects import erase_unused, scopes_of, writes
from fusedk.lowering.graph.nodes import (
    aten,
    base_of,
    is_stored,
    is_view,
    named_arguments,
    storages,
    value_of,
)
from fusedk.lowering.graph.sites import Site, fused_sites, set_fused_sites, site_at
from fusedk.lowering.graph.sizes import Inexpressible, Sizes
from fusedk.lowering.kernels.epilogue_params import MOST_INPUTS
from fusedk.lowering.kernels.records import supported
from fusedk.lowering.ops.definition import OPS
from fusedk.lowering.ops.policy import Policy
from fusedk.lowering.passes.expression_calls import (
    POINTWISE,
    ExpressionCall,
    expression_of,
    is_expressible,
    is_reduction,
)
from fusedk.lowering.passes.integers import Integers, integer_term
from fusedk.lowering.passes.op_nodes import (
    device_of,
    in_example,
    needs_gradient,
    stream_of,
)
from fusedk.lowering.passes.select import select_like
from fusedk.lowering.runtime.platform import Unsupported
from fusedk.lowering.shapes import same_shape
from fusedk.lowering.torch_internals import is_erased

_SMALLER = 4  # The bias has at least so many times the elements of all its inputs.
_WINDOW = 64  # With so few keys a stored bias is loaded no faster than an input, so half will do.
_MOST_INSTRUCTIONS = 48  # For each score. More take longer than loading a stored bias does.
_MOST_NODES = 96
_SWALLOWS_SCORES = -1e30  # Adding a score to a number below this leaves it as it is.


def compute_biases(graph: fx.Graph, policy: Policy) -> list[Site]:
    """Let attention compute its bias where it can, and return a site for each that now does."""
    nodes = [node for node in graph.nodes if _may_compute_its_bias(node)]
    if not nodes:
        return []
    producers, sites = _Producers(graph), []
    for node in nodes:
        _take_mask_apart(node, producers)
        # If all the work is too much, what the heads or the sequences share is still stored.
        for takes_shared_work in (True, False):
            growth = _Growth(node, producers, takes_shared_work)
            with suppress(Unsupported):
                sites.append(_take(node, growth.expression_call(), policy))
            erase_unused(growth.made)
            if OPS.get(node.target) is not ops.attention:
                break
    return sites


def _may_compute_its_bias(node: fx.Node) -> bool:
    if OPS.get(node.target) is not ops.attention or needs_gradient(node):
        return False
    return named_arguments(node)["bias"] is not None and device_of(node).architecture.is_gpu


def _take_mask_apart(node: fx.Node, producers: "_Producers") -> None:
    """Turn the bias `where(keep, other, lowest)` into a mask and that other bias, as in T5."""
    given = named_arguments(node)
    bias = given["bias"]
    if bias.target is not aten.where.ScalarOther or given["mask"] is not None or given["causal"]:
        return
    keep, other, fill = bias.args
    lowest = torch.finfo(value_of(bias).dtype).min
    swallows = isinstance(fill, float) and lowest <= fill < _SWALLOWS_SCORES
    is_alike = value_of(other).dtype == value_of(bias).dtype and value_of(other).ndim
    if swallows and is_alike and producers.can_move(bias, node):
        fill = float(torch.tensor(fill, dtype=value_of(bias).dtype, device="cpu"))
        changes = {"mask": keep, "bias": other, "masked_score": fill}
        node.args, node.kwargs = tuple((given | changes).values()), {}
        erase_unused([bias])


def _take(node: fx.Node, call: ExpressionCall, policy: Policy) -> Site:
    given = named_arguments(node)
    bias = given.pop("bias")
    site = replace(site_at(base_of(bias), POINTWISE), expression=call.text)
    set_fused_sites(node, (*fused_sites(node), site))
    arguments = call.op.bind(*call.arguments, value_of(bias).dtype, **given)
    node.target, node.args, node.kwargs = call.op.opaque, tuple(arguments.values()), {}
    select_like(node, node, policy)
    erase_unused([bias])
    return site


class _Producers:
    """Which of a graph's nodes attention could do in their place."""

    def __init__(self, graph: fx.Graph) -> None:
        self.sizes, self.integers = Sizes(graph), Integers(self._is_intact)
        self.floats: dict[fx.Node, fx.Node] = {}  # Layers that share inputs share a summary.
        self._scopes = scopes_of(graph)
        self._last_writers = {storage: node for node in graph.nodes for storage in writes(node)}

    def _is_intact(self, node: fx.Node) -> bool:
        return self.stay_as_at(base_of(node), [node])

    def stay_as_at(self, place: fx.Node, nodes: Sequence[fx.Node]) -> bool:
        writers = (self._last_writers.get(storage) for storage in storages(nodes))
        return all(writer is None or writer < place for writer in writers)

    def can_move(self, node: fx.Node, attention: fx.Node) -> bool:
        is_pointwise = is_expressible(node) and not is_reduction(node)
        if not (is_pointwise or self.integers.is_expressible(node)):
            return False
        same_scope = self._scopes.get(node) == self._scopes[attention]
        together = same_scope and stream_of(node) == stream_of(attention)
        return together and self.stay_as_at(node, [node, *node.all_input_nodes])


@dataclass(frozen=True)
class _Broadcast:
    """A broadcast to the shape of a node's result."""

    reader: fx.Node


# What lies between a node and the axes of the scores.
_Views = tuple[fx.Node | _Broadcast, ...]


@dataclass(frozen=True, eq=False)
class _Tree:
    """A node that is computed from its `operands`, which are trees too, or tensors to be read."""

    node: fx.Node
    operands: Sequence["_Tree | fx.Node"]
    leaves: Sequence[fx.Node]


class _Growth:
    """One attempt at an expression, from the bias back through its producers and their views."""

    def __init__(self, attention: fx.Node, producers: _Producers, takes_shared_work: bool) -> None:
        self._attention, self._producers = attention, producers
        self._bias = named_arguments(attention)["bias"]
        self._takes_shared_work, self._visits = takes_shared_work, 0
        self._grown = cache(self._grown_anew)
        self.made: list[fx.Node] = []

    def expression_call(self) -> ExpressionCall:
        supported(self._is_dense(self._bias), "the bias has no element for each score")
        # One that the heads share is small, and is mostly a mask, whose plain tiles cost nothing.
        *_, heads, _, _ = 1, 1, *_extents(self._bias)
        supported(heads == in_example(value_of(self._attention).shape[1]), "the heads share it")
        tree = self._grown(self._bias, ())
        leaves = list(dict.fromkeys(_leaves(tree)))
        supported(len(leaves) <= MOST_INPUTS and self._are_small(leaves), "it would read too much")
        terms = dict(zip(leaves, inputs(len(leaves)), strict=True))

        @cache
        def term_of(x: _Tree | fx.Node) -> Term:
            if isinstance(x, fx.Node):
                return terms[x]
            given = dict(zip(x.node.all_input_nodes, map(term_of, x.operands), strict=True))
            expression = expression_of(x.node) if is_expressible(x.node) else None
            return expression(*given.values()) if expression else integer_term(x.node, given)

        expression = Expression.of(term_of(tree), len(leaves))
        supported(instructions(expression) <= _MOST_INSTRUCTIONS, "it would compute too much")
        return ExpressionCall(ops.attention_with_expression, (expression.serialised(), leaves))

    def _grown_anew(self, node: fx.Node, views: _Views) -> _Tree | fx.Node:
        self._visits += 1
        supported(self._visits <= _MOST_NODES, "it has too many nodes")
        leaf = self._viewed(node, views)
        base, views = base_of(node), (*_views_to(node), *views)
        is_large = not self._are_small([leaf])
        is_shared_work = self._takes_shared_work and self._is_dense(leaf)
        with suppress(Unsupported):
            if (is_large or is_shared_work) and self._producers.can_move(base, self._attention):
                operands = [self._operand(x, base, views) for x in base.all_input_nodes]
                leaves = list(dict.fromkeys(x for operand in operands for x in _leaves(operand)))
                if is_large or not any(map(self._is_dense, leaves)):
                    return _Tree(base, operands, leaves)
            return self._viewed(self._as_float(base), views)
        return leaf

    def _operand(self, x: fx.Node, reader: fx.Node, views: _Views) -> _Tree | fx.Node:
        if not (views and value_of(x).ndim):  # It broadcasts by itself.
            return self._grown(x, ())
        is_whole = same_shape(value_of(x).shape, value_of(reader).shape)
        return self._grown(x, views if is_whole else (_Broadcast(reader), *views))

    def _as_float(self, node: fx.Node) -> fx.Node:
        """Convert computed integers in Inductor, which does so for free, where a kernel is slow."""
        is_integer = value_of(node).dtype in INDICES and not is_stored(node)
        supported(is_integer and self._producers.stay_as_at(node, [node]), "it is read as it is")
        floats = self._producers.floats
        if node not in floats or is_erased(floats[node]):
            floats[node] = self._call(node.next, aten.to.dtype, (node, torch.float32))
        return floats[node]

    def _viewed(self, node: fx.Node, views: _Views) -> fx.Node:
        source, place = node, self._attention
        try:
            for view in views:
                if isinstance(view, _Broadcast):
                    with node.graph.inserting_before(place):
                        shape = [*map(self._producers.sizes.node_for, value_of(view.reader).shape)]
                    node = self._call(place, aten.expand.default, (node, shape))
                else:
                    node = self._call(place, view.target, (node, *view.args[1:]), **view.kwargs)
        except (Inexpressible, RuntimeError, ValueError) as error:
            raise Unsupported("an input cannot be viewed as the bias is") from error
        supported(storages([node]) == storages([source]), "an input would be copied")
        return node

    def _call(self, place: fx.Node, target: Any, args: tuple[Any, ...], **kwargs: Any) -> fx.Node:
        self.made.append(add_call(place, args[0], target, *args, **kwargs))
        return self.made[-1]

    def _are_small(self, nodes: Sequence[fx.Node]) -> bool:
        elements = sum(math.prod(_extents(node)) for node in nodes)
        extents = _extents(self._bias)
        is_window = math.prod(extents[-1:]) <= _WINDOW
        return (2 if is_window else _SMALLER) * elements <= math.prod(extents)

    def _is_dense(self, node: fx.Node) -> bool:
        """Whether it has an element for each pair of a query and a key."""
        *_, queries, keys = 1, 1, *_extents(node)
        all_queries: int = in_example(value_of(self._attention).shape[2])
        return keys > 1 and queries == all_queries


def _leaves(x: _Tree | fx.Node) -> Sequence[fx.Node]:
    return x.leaves if isinstance(x, _Tree) else [x]


def _views_to(node: fx.Node) -> list[fx.Node]:
    return [*_views_to(node.all_input_nodes[0]), node] if is_view(node) else []


def _extents(node: fx.Node) -> list[int]:
    """The example's sizes, with 1 for an axis that is broadcast."""
    x = value_of(node)
    axes = zip(x.shape, x.stride(), strict=True)
    return [in_example(size) if in_example(stride) else 1 for size, stride in axes]
