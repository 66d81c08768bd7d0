"""Pieces of patterns that several families of rules use."""

import operator
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx

from fusedk.lowering.checks import FLOATS
from fusedk.lowering.graph.nodes import aten, is_tensor, is_view, value_of
from fusedk.lowering.shapes import same, same_shape
from fusedk.patterns.constants import sizes_in
from fusedk.patterns.language import ANYTHING, Match, Pattern, call, one_of, tensor
from fusedk.patterns.matcher import WRITE, require

_VECTOR = 8  # The 16-bit elements to which kernels want rows aligned.


def cast(x: Pattern) -> Pattern:
    """A conversion from one of our floating-point types to another."""
    return call(aten.to.dtype, x, ANYTHING).where(
        lambda node: value_of(node).dtype in FLOATS and value_of(node.args[0]).dtype in FLOATS
    )


def upcast(x: Pattern) -> Pattern:
    """A conversion that loses nothing."""
    return cast(x).where(lambda node: value_of(node).dtype == torch.float32)


def maybe_cast(x: Pattern) -> Pattern:
    return cast(x) | x


def maybe_upcast(x: Pattern) -> Pattern:
    return upcast(x) | x


def reshaped(x: Pattern) -> Pattern:
    """Match a reshape of `x`. The rule checks the new shape."""
    return one_of(
        call(aten.view.default, x, ANYTHING),
        call(aten.reshape.default, x, ANYTHING),
        call(aten.flatten.using_ints, x, ANYTHING, ANYTHING),
        call(aten.unflatten.int, x, ANYTHING, ANYTHING),
        call(aten.unsqueeze.default, x, ANYTHING),
    )


def made_contiguous(x: Pattern) -> Pattern:
    """Match a copy of `x` whose rows a kernel could as well read where they are."""

    def has_aligned_rows(copy: fx.Node) -> bool:
        source = value_of(copy.all_input_nodes[0])
        *strides, step = source.stride() or (0,)
        aligned = all(same(n % _VECTOR, 0) for n in (*strides, source.storage_offset()))
        return same(step, 1) and aligned and not any(same(n, 0) for n in strides)

    return call(aten.contiguous.default, x).where(has_aligned_rows)


def reordered_nowhere(x: Pattern) -> Pattern:
    """`reshaped`, without an axis of size 1, or copied."""
    return one_of(
        reshaped(x),
        call(aten.squeeze.dim, x, ANYTHING),
        call(aten.contiguous.default, x),
        call(aten.clone.default, x, memory_format=ANYTHING),
    )


def transposed(x: Pattern) -> Pattern:
    """Match `x` with its last two axes exchanged."""

    def exchanges_last(node: fx.Node) -> bool:
        rank = value_of(node).ndim
        return {axis % rank for axis in node.args[1:]} == {rank - 2, rank - 1}

    transpose = call(aten.transpose.int, x, ANYTHING, ANYTHING).where(exchanges_last)
    matrix = (call(aten.t.default, x) | call(aten.numpy_T.default, x)).where(
        lambda node: value_of(node).ndim == 2
    )
    return transpose | call(aten.mT.default, x) | matrix


def unchanged_by_views(source: Pattern, added_axis: int | None = None) -> Pattern:
    """`source` through any views that leave it as it was, or only add an axis of size 1."""

    def match(node: Any, so_far: Match) -> Iterator[Match]:
        seen = value_of(node)
        if not is_tensor(node) or (added_axis and seen.ndim < -added_axis):
            return
        axes = list(zip(seen.shape, seen.stride(), strict=True))
        if added_axis and not same(axes.pop(added_axis)[0], 1):
            return
        while is_tensor(node):
            x = value_of(node)
            alike = same_shape(x.shape, [n for n, _ in axes]) and all(
                same(n, 1) or same(s, t) for (n, s), t in zip(axes, x.stride(), strict=True)
            )
            if alike and same(x.storage_offset(), seen.storage_offset()):
                yield from source.match(node, so_far)
            if not is_view(node) or node.target is aten.expand.default:
                return
            so_far, node = so_far.including(node), node.all_input_nodes[0]

    return Pattern(match)


def stored(x: Pattern, write: Pattern) -> Pattern:
    """`x`, whose value `write` also stores, perhaps through a view or a cast.

    The write names that value `stored`.
    """

    def match(node: Any, so_far: Match) -> Iterator[Match]:
        for found in x.named("stored").match(node, so_far):
            for near in (*node.users, *(later for user in node.users for later in user.users)):
                yield from write.named(WRITE).match(near, found)

    return Pattern(match, x.roots)


def product(a: Any, b: Any, c: Any) -> Pattern:
    """Three factors, however they are bracketed. The first two are patterns."""
    return one_of((a * b) * c, (a * c) * b, (b * c) * a)


def square(x: Pattern) -> Pattern:
    return x**2 | x * x | call(aten.square.default, x)


def sigmoid(x: Pattern) -> Pattern:
    return call(aten.sigmoid.default, x)


def activated(of: Pattern) -> Pattern:
    """An activation of `of`. Captures the name that the ops know it by as `activation`."""
    relu = call(aten.relu.default, of)
    spellings = {
        "relu": relu,
        "silu": call(aten.silu.default, of),
        "gelu": call(aten.gelu.default, of),
        "gelu_tanh": call(aten.gelu.default, of, approximate="tanh"),
        "gelu_sigmoid": sigmoid(of.named("input") * 1.702) * tensor("input"),
        "sigmoid": sigmoid(of),
        "tanh": call(aten.tanh.default, of),
    }
    return one_of(*(pattern.meaning("activation", name) for name, pattern in spellings.items()))


def matmul(a: Pattern, b: Pattern) -> Pattern:
    return one_of(*(call(op.default, a, b) for op in (aten.matmul, aten.bmm, aten.mm)))


def batched_matmul(a: Pattern, b: Pattern) -> Pattern:
    return call(aten.bmm.default, a, b) | call(aten.matmul.default, a, b)


def at_least(x: Pattern, floor: Any) -> Pattern:
    return call(aten.clamp.default, x, floor) | call(aten.clamp_min.default, x, floor)


def masked(x: Pattern, hide: Pattern, keep: Pattern, fill: Pattern) -> Pattern:
    """`x` with `fill` where the mask `hide` is true, or where the mask `keep` is false."""
    return one_of(
        *(call(op, x, hide, fill) for op in (aten.masked_fill.Scalar, aten.masked_fill.Tensor)),
        *(call(op, keep, x, fill) for op in (aten.where.self, aten.where.ScalarOther)),
        *(call(op, hide, fill, x) for op in (aten.where.self, aten.where.ScalarSelf)),
    )


def indexed(table: Pattern, by: Pattern) -> Pattern:
    return call(aten.index.Tensor, table, [by])


def item(of: Pattern, index: int) -> Pattern:
    """One result of an op that has several."""

    def match(node: Any, so_far: Match) -> Iterator[Match]:
        if isinstance(node, fx.Node) and node.target is operator.getitem and node.args[1] == index:
            yield from of.match(node.args[0], so_far.including(node))

    return Pattern(match, frozenset([operator.getitem]))


def joined(parts: list[Pattern], axis: Any, stack: bool = False) -> Pattern:
    return call(aten.stack.default if stack else aten.cat.default, parts, axis)


def joined_last(parts: list[Pattern], stack: bool = False) -> Pattern:
    """`cat` or `stack` along the last axis."""

    def along_last(node: fx.Node) -> bool:
        axis = node.args[1] if len(node.args) > 1 else node.kwargs.get("dim", 0)
        return is_last(axis, value_of(node))

    return joined(parts, ANYTHING, stack).where(along_last)


def is_last(axes: Any, x: Tensor) -> bool:
    """Whether `axes`, one axis or a list, is the last axis of `x` and no other."""
    return (
        list(axes) in ([-1], [x.ndim - 1]) if isinstance(axes, list) else axes in (-1, x.ndim - 1)
    )


def require_last(axes: Any, x: Tensor, what: str) -> None:
    axes = axes[0] if isinstance(axes, list) and len(axes) == 1 else axes
    named = f"axis {axes}" if isinstance(axes, int) else f"the axes {axes}" if axes else "all axes"
    require(x.ndim and is_last(axes, x), f"{what} over {named}, not the last")


@dataclass(frozen=True)
class Channels:
    """`count` entries of the last axis, from `start`, `step` apart."""

    start: Any
    count: Any
    step: int

    def are(self, start: Any, count: Any, step: int = 1) -> bool:
        stepped = self.step == step or same(count, 1)
        return bool(stepped and self.start == start and self.count == count)

    def of(self, x: Tensor) -> Tensor:
        """Select these entries along the first axis of `x`."""
        stop = self.start + (self.count - 1) * self.step + 1
        return x[self.start : stop : self.step]


def channels(source: Pattern, name: str) -> Pattern:
    """Some entries of the last axis of `source`, whichever views pick them out."""

    def match(node: Any, so_far: Match) -> Iterator[Match]:
        if not is_tensor(node):
            return
        part = value_of(node)
        while is_view(node) and node.target is not aten.expand.default:
            so_far, node = so_far.including(node), node.all_input_nodes[0]
            if is_tensor(node) and (found := channels_of(part, value_of(node))):
                for matched in source.match(node, so_far):
                    yield from matched.capture(name, found)

    return Pattern(match)


def channels_of(part: Tensor, whole: Tensor) -> Channels | None:
    """The entries that `part`, a view of `whole`, picks from each of its rows, if it does."""
    if (
        part.ndim == 0
        or part.ndim != whole.ndim
        or not same_shape(part.shape[:-1], whole.shape[:-1])
    ):
        return None
    rows = zip(part.shape[:-1], part.stride(), whole.stride(), strict=False)
    unit = whole.stride(-1)
    if not all(same(n, 1) or same(s, t) for n, s, t in rows) or same(unit, 0):
        return None
    step = next((n for n in (1, 2) if same(part.stride(-1), n * unit)), None)
    start = (part.storage_offset() - whole.storage_offset()) // unit
    return Channels(start, part.shape[-1], step) if step else None


def require_floats(*tensors: Tensor) -> None:
    for x in tensors:
        name = str(x.dtype).removeprefix("torch.")
        require(x.dtype in FLOATS, f"it computes in {name}, not float32, float16 or bfloat16")


def as_dtype(x: Tensor, dtype: torch.dtype) -> Tensor:
    """`x` as autocast or type promotion would hand it to the op that is being replaced."""
    return x if x.dtype == dtype else x.to(dtype)


def in_one_dtype(*tensors: Tensor) -> list[Tensor]:
    """As they are if they agree, and otherwise in float32."""
    agree = len({x.dtype for x in tensors}) == 1
    return [x if agree else as_dtype(x, torch.float32) for x in tensors]


def linear_operands(layer: fx.Node) -> dict[str, fx.Node]:
    """Those that a call of `F.linear` is given, by name, before it is respelt."""
    names = ("input", "weight", "bias")
    given: dict[str, Any] = dict(zip(names, layer.args, strict=False)) | layer.kwargs
    return {name: given[name] for name in names if given.get(name) is not None}


def as_shape(x: Tensor, shape: Any) -> Tensor:
    return x if same_shape(x.shape, shape) else x.reshape(shape)


def expanded(x: Tensor, shape: Any) -> Tensor:
    return x if same_shape(x.shape, shape) else x.expand(shape)


def as_vector(x: Tensor, rows: Tensor, what: str) -> Tensor:
    """`x` as one value for each channel of `rows`."""
    lone = x.ndim <= rows.ndim and all(same(n, 1) for n in x.shape[:-1])
    require(
        x.ndim and lone and same(x.shape[-1], rows.shape[-1]), f"{what} is not one value a channel"
    )
    return as_shape(x, rows.shape[-1:])


def specialised(number: Any, *may_depend_on: Any) -> float:
    """The number as a float. It must not change with a length, or each length would recompile."""
    sizes = sizes_in(number).difference(*map(sizes_in, may_depend_on))
    require(not sizes, "one of its constants depends on a dynamic size")
    return float(number)
