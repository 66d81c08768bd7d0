"""Integer nodes as terms of an expression, where float32 is sure to hold all their values."""

import math
from collections.abc import Callable, Mapping
from functools import lru_cache
from itertools import product
from typing import Any, NamedTuple

import torch
from torch import fx

from fusedk.lowering.checks import INDICES
from fusedk.lowering.expression.aten import COMPARISONS, LOWERINGS
from fusedk.lowering.expression.ir import Term, term
from fusedk.lowering.graph.nodes import aten, base_of, is_tensor, named_arguments, value_of

_EXACT_BELOW = 2**23  # Half of what float32 holds, which leaves room for `alpha * other` in a sum.
_COPIES = {aten.to.dtype, aten.clone.default, aten.contiguous.default}
# Their extremes lie where each operand is at one of its own, or at 0.
_ARITHMETIC: dict[str, Callable[..., float]] = {
    "add": lambda self, other, alpha: self + alpha * other,
    "sub": lambda self, other, alpha: self - alpha * other,
    "rsub": lambda self, other, alpha: other - alpha * self,
    "mul": lambda self, other: self * other,
    "neg": lambda self: -self,
    "abs": lambda self: abs(self),
    "minimum": lambda self, other: min(self, other),
    "maximum": lambda self, other: max(self, other),
}
# Each of their values is an operand's.
_SELECTIONS = {"clamp", "clamp_min", "clamp_max", "where", "masked_fill", "relu"}


class _Bounds(NamedTuple):
    low: float = -math.inf
    high: float = math.inf

    @property
    def are_exact(self) -> bool:
        return max(-self.low, self.high) < _EXACT_BELOW


class Integers:
    """Bounds on integer nodes. `is_intact` tells whether nothing overwrites a node's tensor."""

    def __init__(self, is_intact: Callable[[fx.Node], bool]) -> None:
        self._is_intact = is_intact
        self._bounds = lru_cache(None, typed=True)(self._bounds_anew)  # 1.0 is no integer.

    def is_expressible(self, node: fx.Node) -> bool:
        """Whether it computes with, or compares, integers that are provably small."""
        operands = _operands(node)
        if operands is None:
            return False
        return all(self.bounds_of(x).are_exact for x in (node, *operands.values()))

    def bounds_of(self, x: Any) -> _Bounds:
        try:
            return self._bounds(x)
        except RecursionError:  # Nothing is known at the end of so long a chain.
            return _Bounds()

    def _bounds_anew(self, x: Any) -> _Bounds:
        if not isinstance(x, fx.Node):
            return _Bounds(x, x) if isinstance(x, int) else _Bounds()
        if isinstance(value := value_of(x), torch.SymInt):
            known = value.node.shape_env.bound_sympy(value.node.expr)
            return _Bounds(float(known.lower), float(known.upper))
        if is_tensor(x) and value.dtype == torch.bool:
            return _Bounds(0, 1)
        if not (is_tensor(x) and value.dtype in INDICES and self._is_intact(x)):
            return _Bounds()
        if (node := base_of(x)).target is torch.arange:
            named = [node.kwargs[name] for name in ("start", "end") if name in node.kwargs]
            ends: list[Any] = [*node.args[:2], *named]
            return _hull([_Bounds(0, 0), *map(self._bounds, ends)])
        operands = {name: self._bounds(y) for name, y in (_operands(node) or {}).items()}
        if not operands or not all(bounds.are_exact for bounds in operands.values()):
            return _Bounds()
        if (function := _ARITHMETIC.get(_name(node))) is None:
            return _hull(list(operands.values()))
        corners = product(*({low, high, min(max(low, 0), high)} for low, high in operands.values()))
        values = [function(**dict(zip(operands, corner, strict=True))) for corner in corners]
        return _Bounds(min(values), max(values))


def integer_term(node: fx.Node, terms: Mapping[fx.Node, Term]) -> Term:
    """The term of an expressible integer node, from the terms of its inputs."""
    given = {name: terms.get(x, x) for name, x in (_operands(node) or {}).items()}
    if node.target in _COPIES:
        return given["self"]
    if _name(node) == "neg":  # Integers have no -0, which a later division would show.
        return 0 - given["self"]
    value = term(LOWERINGS[_name(node)](**given))
    return value + 0 if _name(node) == "mul" else value


def _operands(node: fx.Node) -> dict[str, Any] | None:
    """The arguments of a known op that works in int32 or int64."""
    name, tensors = _name(node), [node, *node.all_input_nodes]
    known = node.target in _COPIES or name in {*_ARITHMETIC, *_SELECTIONS, *COMPARISONS}
    if not known or not all(map(is_tensor, tensors)):
        return None
    values = value_of(tensors)
    alike = all(x.device == values[0].device and x.dtype in (*INDICES, torch.bool) for x in values)
    if not alike or (values[0].dtype == torch.bool and name not in COMPARISONS):
        return None
    if node.target in _COPIES:
        return {"self": node.args[0]}
    return {key: x for key, x in named_arguments(node).items() if x is not None}


def _name(node: fx.Node) -> str:
    is_stock = getattr(node.target, "namespace", None) == "aten"
    return node.target.overloadpacket.__name__ if is_stock else ""  # type: ignore[union-attr]


def _hull(all_bounds: list[_Bounds]) -> _Bounds:
    return _Bounds(min(x.low for x in all_bounds), max(x.high for x in all_bounds))
