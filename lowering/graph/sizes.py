"""Nodes for symbolic sizes, computed from the graph's inputs rather than read off a tensor."""

import operator
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import reduce
from typing import Any

import sympy
import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import free_symbols

from fusedk.lowering.graph.nodes import VALUE, value_of
from fusedk.lowering.torch_internals import FloorDiv

_OPERATORS = ((sympy.Add, operator.add), (sympy.Mul, operator.mul), (FloorDiv, operator.floordiv))


class Inexpressible(Exception):
    """A value cannot be written as a node of the graph."""


class Sizes:
    def __init__(self, graph: fx.Graph) -> None:
        self._graph = graph
        self._inputs = {
            value.node.expr: node
            for node in graph.find_nodes(op="placeholder")
            if isinstance(value := value_of(node), torch.SymInt)
        }

    def node_for(self, size: Any) -> Any:
        """An int, or a node at the graph's insertion point, that equals `size` for every input."""
        if isinstance(size, int):
            return size
        if not isinstance(size, torch.SymInt):
            raise Inexpressible(f"{size} is not a size")
        return self._build(size.node.expr)

    def _build(self, expression: sympy.Expr) -> Any:
        if expression.is_Integer:
            return int(expression)
        if expression in self._inputs:
            return self._inputs[expression]
        if isinstance(expression, sympy.Pow) and expression.exp.is_Integer and expression.exp > 0:
            return self._fold(operator.mul, [expression.base] * int(expression.exp))
        for kind, function in _OPERATORS:
            if isinstance(expression, kind):
                return self._fold(function, list(expression.args))
        raise Inexpressible(f"the size {expression} does not follow from the graph's inputs")

    def _fold(self, function: Callable[[Any, Any], Any], terms: list[sympy.Expr]) -> Any:
        def apply(left: Any, right: Any) -> fx.Node:
            node = self._graph.call_function(function, (left, right))
            node.meta[VALUE] = function(value_of(left), value_of(right))
            return node

        return reduce(apply, [self._build(term) for term in terms])


_ARE_STEADY = ContextVar("fusedk_steady_sizes", default=False)


@contextmanager
def steady_sizes() -> Iterator[None]:
    """What is compiled within will run many times at each size, so it is lowered as if static."""
    token = _ARE_STEADY.set(True)
    try:
        yield
    finally:
        _ARE_STEADY.reset(token)


def changing_symbols(values: Any) -> frozenset[Any]:
    """The symbolic sizes of the values that may be others at the next call."""
    return frozenset() if _ARE_STEADY.get() else frozenset(free_symbols(values))
