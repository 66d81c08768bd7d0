"""Pointwise expressions. Every value is a float32, and truth values are 0 and 1.

A `Term` is a value while an expression is being built. An `Expression` is the finished function.
"""

import json
import struct
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import NamedTuple, TypeVar

import torch

T = TypeVar("T")
INPUT, CONSTANT, CAST = "input", "constant", "cast"
_LARGEST = torch.finfo(torch.float32).max * (1 + 2**-25)  # Any more rounds to infinity.


@dataclass(frozen=True, eq=False)
class Term:
    primitive: str
    operands: tuple["Term", ...] = ()
    dtype: torch.dtype = torch.float32  # That its value is rounded to.
    rough: bool = False  # It ends up in 16 bits, so a quicker approximation will do.
    number: int = 0  # An input's index, or a constant's bits, which tell 0 from -0.

    def rounded_to(self, dtype: torch.dtype) -> "Term":
        return self if dtype in (torch.float32, self.dtype) else Term(CAST, (self,), dtype)

    def __add__(self, other: "Operand") -> "Term":
        return call("add", self, other)

    def __sub__(self, other: "Operand") -> "Term":
        return call("sub", self, other)

    def __rsub__(self, other: float) -> "Term":
        return call("sub", other, self)

    def __mul__(self, other: "Operand") -> "Term":
        return call("mul", self, other)

    def __truediv__(self, other: "Operand") -> "Term":
        return call("div", self, other)

    def __rtruediv__(self, other: float) -> "Term":
        return call("div", other, self)

    def __neg__(self) -> "Term":
        return call("neg", self)

    def __lt__(self, other: "Operand") -> "Term":
        return call("lt", self, other)

    def __le__(self, other: "Operand") -> "Term":
        return call("le", self, other)

    def __gt__(self, other: "Operand") -> "Term":
        return call("lt", other, self)

    def __ge__(self, other: "Operand") -> "Term":
        return call("le", other, self)


Operand = Term | float


def term(operand: Operand) -> Term:
    if isinstance(operand, Term):
        return operand
    value = operand * float("inf") if abs(operand) > _LARGEST else operand
    return Term(CONSTANT, number=struct.unpack("I", struct.pack("f", value))[0])


def value_of_bits(bits: int) -> float:
    return float(struct.unpack("f", struct.pack("I", bits))[0])


def call(primitive: str, *operands: Operand) -> Term:
    return Term(primitive, tuple(map(term, operands)))


def where(condition: Term, if_true: Operand, if_false: Operand) -> Term:
    return call("where", condition, if_true, if_false)


def inputs(count: int) -> list[Term]:
    return [Term(INPUT, number=index) for index in range(count)]


class Node(NamedTuple):
    """A `Term` whose operands are the places of earlier nodes."""

    primitive: str
    operands: tuple[int, ...]
    dtype: torch.dtype
    rough: bool
    number: int


@dataclass(frozen=True)
class Expression:
    """A function of `arity` floats. No node is repeated or unused, and the last is the result."""

    arity: int
    nodes: tuple[Node, ...]

    @staticmethod
    def of(result: Term, arity: int) -> "Expression":
        places: dict[Term, int] = {}
        nodes: dict[Node, int] = {}
        pending = [result]
        while pending:
            x = pending[-1]
            if missing := [operand for operand in x.operands if operand not in places]:
                pending += reversed(missing)
            else:
                operands = tuple(places[operand] for operand in x.operands)
                node = Node(x.primitive, operands, x.dtype, x.rough, x.number)
                places[pending.pop()] = nodes.setdefault(node, len(nodes))
        return Expression(arity, tuple(nodes))

    @staticmethod
    def building(function: Callable[..., Term], arity: int) -> "Expression":
        return Expression.of(function(*inputs(arity)), arity)

    def fold(self, arguments: Sequence[T], visit: Callable[[Node, list[T]], T]) -> list[T]:
        """A value for each node, from those of its operands. Inputs have the `arguments`."""
        values: list[T] = []
        for node in self.nodes:
            operands = [values[place] for place in node.operands]
            is_input = node.primitive == INPUT
            values.append(arguments[node.number] if is_input else visit(node, operands))
        return values

    def terms(self, arguments: Sequence[Term]) -> list[Term]:
        return self.fold(arguments, lambda x, operands: Term(x.primitive, (*operands,), *x[2:]))

    def __call__(self, *arguments: Term) -> Term:
        return self.terms(arguments)[-1]

    @property
    def is_identity(self) -> bool:
        return self.nodes == IDENTITY.nodes

    def roughly(self) -> "Expression":
        """Allow approximations, for a 16-bit result of an expression that magnifies no error."""
        nodes = (node._replace(rough=bool(node.operands)) for node in self.nodes)
        return replace(self, nodes=tuple(nodes))

    def split(self, leading: int) -> "tuple[Expression, Expression, torch.dtype] | None":
        """`(inner, outer, dtype)`, where this is `outer(inner(leading inputs), other inputs)`.

        `inner` is as long as it can be with a result that is rounded to 16 bits, or else to any
        `dtype`. None if the leading inputs meet the others before they have met one another.
        """
        sources = self.fold(
            [{index < leading} for index in range(self.arity)], lambda _, x: set().union(*x)
        )
        cuts = [place for place, kinds in enumerate(sources) if kinds == {True}]
        for place in sorted(cuts, key=lambda i: (self.nodes[i].dtype.itemsize, -i)):
            if outer := self._after(place, leading):
                inner = Expression.of(self.terms(inputs(self.arity))[place], leading)
                return inner, outer, self.nodes[place].dtype
        return None

    def _after(self, place: int, leading: int) -> "Expression | None":
        """The rest of the expression, with that node as input 0, unless it needs a leading one."""
        arity = 1 + self.arity - leading
        cut, *others, lost = inputs(arity + 1)
        nodes = (*self.nodes[:place], Node(INPUT, (), torch.float32, False, self.arity))
        marked = Expression(self.arity + 1, (*nodes, *self.nodes[place + 1 :]))
        outer = Expression.of(marked(*[lost] * leading, *others, cut), arity)
        return (
            None if any(x.primitive == INPUT and x.number == arity for x in outer.nodes) else outer
        )

    def serialised(self) -> str:
        rows = [
            (x.primitive, x.operands, str(x.dtype).removeprefix("torch."), int(x.rough), x.number)
            for x in self.nodes
        ]
        return json.dumps([self.arity, rows], separators=(",", ":"))

    @staticmethod
    @lru_cache(1024)
    def parse(text: str) -> "Expression":
        arity, rows = json.loads(text)
        nodes = (
            Node(primitive, tuple(operands), getattr(torch, dtype), bool(rough), number)
            for primitive, operands, dtype, rough, number in rows
        )
        return Expression(arity, tuple(nodes))


IDENTITY = Expression.building(lambda x: x, 1)
