"""The language that patterns are written in.

A pattern is an expression such as `x * rsqrt(v + number("eps"))`. It matches a node from the
result backwards, trying alternatives in order, and captures operands by name. A name that is used
twice must be the same operand both times.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from torch import fx

from fusedk.lowering.graph.nodes import aten, is_tensor, named_arguments, value_of
from fusedk.lowering.graph.transforms import is_transformed
from fusedk.lowering.ops.definition import Op
from fusedk.lowering.torch_internals import schema_of
from fusedk.patterns.constants import is_near, number_in
from fusedk.patterns.layout import RELAYOUT

_COMMUTATIVE = {aten.add.Tensor, aten.mul.Tensor}
_LONGEST_CHAIN = 12


@dataclass(frozen=True)
class Match:
    captures: Mapping[str, Any] = field(default_factory=dict)
    nodes: frozenset[fx.Node] = frozenset()
    shareable: frozenset[fx.Node] = frozenset()  # May stay behind for users outside the match.

    def capture(self, name: str, item: Any) -> Iterator["Match"]:
        if name not in self.captures:
            yield Match({**self.captures, name: item}, self.nodes, self.shareable)
        elif _same_capture(self.captures[name], item):
            yield self

    def including(self, *nodes: fx.Node) -> "Match":
        return Match(self.captures, self.nodes.union(nodes), self.shareable)


def _same_capture(a: Any, b: Any) -> bool:
    if isinstance(a, Call) and isinstance(b, Call):
        return a.result is b.result
    return a is b or (type(a) in (int, float, str) and type(b) in (int, float, str) and a == b)


@dataclass(frozen=True)
class Call:
    """A matched call. Calling it repeats the call, with some arguments changed."""

    target: Any
    arguments: dict[str, Any]
    result: Any

    def __getitem__(self, name: str) -> Any:
        return self.arguments[name]

    def __call__(self, /, **changes: Any) -> Any:
        arguments = self.arguments | changes
        positional = [
            arguments.pop(p.name) for p in schema_of(self.target).arguments if not p.kwarg_only
        ]
        return self.target(*positional, **arguments)


Matcher = Callable[[Any, Match], Iterator[Match]]


@dataclass(frozen=True, eq=False)
class Pattern:
    match: Matcher
    roots: frozenset[Any] | None = None  # The targets it can match, if it is known.

    def __or__(self, other: "Pattern") -> "Pattern":
        def match(item: Any, so_far: Match) -> Iterator[Match]:
            yield from self.match(item, so_far)
            yield from other.match(item, so_far)

        return Pattern(match, self.roots and other.roots and self.roots | other.roots)

    def __add__(self, other: Any) -> "Pattern":
        return call(aten.add.Tensor, self, other)

    def __sub__(self, other: Any) -> "Pattern":
        return call(aten.sub.Tensor, self, other)

    def __mul__(self, other: Any) -> "Pattern":
        return call(aten.mul.Tensor, self, other)

    def __truediv__(self, other: Any) -> "Pattern":
        return call(aten.div.Tensor, self, other)

    def __pow__(self, exponent: Any) -> "Pattern":
        return call(aten.pow.Tensor_Scalar, self, exponent)

    def __neg__(self) -> "Pattern":
        return call(aten.neg.default, self) | self * -1

    def _then(self, step: Matcher) -> "Pattern":
        return Pattern(
            lambda item, so_far: (
                m for found in self.match(item, so_far) for m in step(item, found)
            ),
            self.roots,
        )

    def named(self, name: str) -> "Pattern":
        """Also capture the node that matched."""
        return self._then(lambda item, found: found.capture(name, item))

    def meaning(self, name: str, value: Any) -> "Pattern":
        """Capture `value`, to tell the rule which alternative matched."""
        return self._then(lambda _, found: found.capture(name, value))

    def where(self, test: Callable[[Any], Any]) -> "Pattern":
        """Match only the nodes that pass the test."""
        return self._then(lambda item, found: iter([found] if test(item) else []))

    def shared(self) -> "Pattern":
        """Let the node have other users. Views and casts always may."""
        return self._then(lambda item, m: iter([replace(m, shareable=m.shareable | {item})]))

    def all_shared(self) -> "Pattern":
        """Let every node that the pattern matches have other users."""

        def match(item: Any, so_far: Match) -> Iterator[Match]:
            for found in self.match(item, replace(so_far, nodes=frozenset())):
                shareable = found.shareable | found.nodes
                yield replace(found, nodes=so_far.nodes | found.nodes, shareable=shareable)

        return Pattern(match, self.roots)


ANYTHING = Pattern(lambda _, so_far: iter([so_far]))


def argument(name: str) -> Pattern:
    return ANYTHING.named(name)


def tensor(name: str) -> Pattern:
    return ANYTHING.where(is_tensor).named(name)


def number(name: str) -> Pattern:
    def match(item: Any, so_far: Match) -> Iterator[Match]:
        if (found := number_in(item)) is not None:
            yield from so_far.capture(name, found)

    return Pattern(match)


def pattern_for(wanted: Any) -> Pattern:
    """A pattern as it is; a list item by item; a number to six digits; all else exactly."""
    if isinstance(wanted, Pattern):
        return wanted
    if isinstance(wanted, list):
        patterns = list(map(pattern_for, wanted))
        return Pattern(
            lambda items, so_far: (
                _match_all(patterns, list(items), so_far)
                if isinstance(items, list | tuple) and len(items) == len(patterns)
                else iter(())
            )
        )
    if type(wanted) in (int, float):
        return ANYTHING.where(lambda item: is_near(number_in(item), wanted))
    return ANYTHING.where(lambda item: item == wanted)


def _match_all(patterns: list[Pattern], items: list[Any], so_far: Match) -> Iterator[Match]:
    if not patterns:
        yield so_far
        return
    for found in patterns[0].match(items[0], so_far):
        yield from _match_all(patterns[1:], items[1:], found)


def call(target: Any, /, *args: Any, keep: str | None = None, **kwargs: Any) -> Pattern:
    """A call of an op whose other arguments have their defaults.

    With `keep` they may be anything: the rule receives the whole `Call` under that name.
    """
    target = target.opaque if isinstance(target, Op) else target
    parameters = schema_of(target).arguments
    wanted = dict(zip((p.name for p in parameters), args, strict=False)) | kwargs
    defaults = {p.name: p.default_value for p in parameters if p.name not in wanted and not keep}
    names, patterns = list(wanted), list(map(pattern_for, wanted.values()))

    def match(node: Any, so_far: Match) -> Iterator[Match]:
        while isinstance(node, fx.Node) and node.target is RELAYOUT:
            so_far, node = so_far.including(node), node.args[0]
        if not isinstance(node, fx.Node) or node.target is not target or is_transformed(node):
            return
        arguments = named_arguments(node)
        if any(arguments[name] != default for name, default in defaults.items()):
            return
        items = [arguments[name] for name in names]
        orders = [items, [*items[1::-1], *items[2:]]] if target in _COMMUTATIVE else [items]
        for order in orders:
            for found in _match_all(patterns, order, so_far.including(node)):
                yield from found.capture(keep, Call(target, arguments, node)) if keep else [found]

    return Pattern(match, frozenset([target]))


def one_of(*patterns: Pattern) -> Pattern:
    return patterns[0] if len(patterns) == 1 else patterns[0] | one_of(*patterns[1:])


PREVIOUS = tensor("previous")
Steps = Sequence[dict[str, Any]]  # What a rule receives of a chain.


def chain(name: str, start: Pattern, step: Pattern) -> Pattern:
    """`start`, then any number of steps, each written in terms of `PREVIOUS`.

    The rule receives each step's own captures, in the order of execution, under `name`.
    """

    def match(item: Any, so_far: Match, later: tuple[Any, ...] = ()) -> Iterator[Match]:
        for found in start.match(item, so_far):
            yield from found.capture(name, later)
        if len(later) < _LONGEST_CHAIN:
            for found in step.match(item, replace(so_far, captures={})):
                steps = ({**found.captures, "result": item}, *later)
                resumed = replace(found, captures=so_far.captures)
                yield from match(found.captures["previous"], resumed, steps)

    return Pattern(match)


def longest_chain(name: str, start: Pattern, step: Pattern) -> Pattern:
    """A `chain` whose start is not itself a step."""
    return chain(name, start.where(lambda item: not any(step.match(item, Match()))), step)


def values_in(capture: Any, nodes: list[fx.Node]) -> Any:
    """A capture with example values in place of nodes, which are added to `nodes`."""
    if isinstance(capture, fx.Node):
        nodes.append(capture)
        return value_of(capture)
    if isinstance(capture, Call):
        return Call(capture.target, values_in(capture.arguments, nodes), value_of(capture.result))
    if isinstance(capture, Mapping):
        return {name: values_in(item, nodes) for name, item in capture.items()}
    if isinstance(capture, list | tuple):
        return [values_in(item, nodes) for item in capture]
    return capture
