"""Mamba-2's scan in its chunked form, written as broadcasts and sums.

The axes are b: batch, c and d: chunks, i and j: a chunk's tokens, h: heads, p: a head's channels,
and n: its state's. A full stop is an axis of size 1.
"""

import math
from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, fx

from fusedk.lowering import ops
from fusedk.lowering.graph.nodes import aten, is_tensor, named_arguments, value_of
from fusedk.lowering.shapes import same, same_shape
from fusedk.patterns.direct_calls import LINEAR_ATTENTION
from fusedk.patterns.language import ANYTHING, Match, Pattern, call, tensor
from fusedk.patterns.matcher import SECOND, require, rule
from fusedk.patterns.spellings import in_one_dtype, joined, maybe_upcast, reshaped


def _axes_before(view: fx.Node, axes: str) -> str | None:
    """The axes of the operand of a view that has these, if it only adds or moves axes."""
    if view.target is aten.unsqueeze.default:
        added = named_arguments(view)["dim"] % len(axes)
        return axes[:added] + axes[added + 1 :] if axes[added] == "." else None
    order = list(range(len(axes)))
    if view.target is aten.permute.default:
        order = [axis % len(axes) for axis in named_arguments(view)["dims"]]
    elif view.target is aten.transpose.int:
        a, b = (named_arguments(view)[name] for name in ("dim0", "dim1"))
        order[a], order[b] = order[b], order[a]
    else:
        return None
    return "".join(axes[order.index(axis)] for axis in range(len(axes)))


def _arranged(source: Pattern, equation: str) -> Pattern:
    """Any views that take the axes before the arrow to those after it."""
    before, after = equation.split("->")

    def match(node: Any, so_far: Match) -> Iterator[Match]:
        axes: str | None = after
        while axes and is_tensor(node) and value_of(node).ndim == len(axes):
            if axes == before:
                yield from source.match(node, so_far)
            so_far, axes, node = (
                so_far.including(node),
                _axes_before(node, axes),
                (*node.args, None)[0],
            )

    return Pattern(match)


def _is_axis(axis: int) -> Any:
    """Whether a call's second argument names this axis of its first, and no other."""

    def test(node: fx.Node) -> bool:
        given, rank = [*named_arguments(node).values()][1], value_of(node.args[0]).ndim
        return given in (axis % rank, axis % rank - rank, [axis % rank], [axis % rank - rank])

    return test


def _along(op: Any, x: Pattern, axis: int, *others: Any) -> Pattern:
    return call(op, x, ANYTHING, *others).where(_is_axis(axis))


def _product(a: Pattern, b: Pattern, equation: str) -> Pattern:
    """The axes of two operands, then as they meet, then the axis that is summed."""
    equation, summed = equation.split(":")
    operands, arranged = (half.split(",") for half in equation.split("->"))
    left, right = (
        _arranged(x, f"{p}->{q}") for x, p, q in zip((a, b), operands, arranged, strict=True)
    )
    return _along(aten.sum.dim_IntList, left * right, max(x.find(summed) for x in arranged))


def _exp(x: Pattern) -> Pattern:
    return call(aten.exp.default, x)


def _above(diagonal: int) -> Pattern:
    ones = ANYTHING.where(lambda node: is_tensor(node) and node.target is torch.ones)
    is_square = ones.where(lambda node: value_of(node).ndim == 2 and same(*value_of(node).shape))
    return call(aten.bitwise_not.default, call(aten.tril.default, is_square, diagonal)).all_shared()


def _decays(logs: Pattern, axes: str) -> Pattern:
    """Along the last axis, the exponential of the sum from after each column to each row."""
    repeated = call(aten.expand.default, _arranged(logs, f"{axes}->{axes}."), ANYTHING)

    def filled(x: Pattern, diagonal: int, value: float) -> Pattern:
        return call(aten.masked_fill.Scalar, x, _above(diagonal), value).where(
            lambda node: same_shape(value_of(node.args[0]).shape[-2:], value_of(node.args[1]).shape)
        )

    return _exp(filled(_along(aten.cumsum.default, filled(repeated, -1, 0), -2), 0, -math.inf))


def _pads_only_the_tokens_end(node: fx.Node) -> bool:
    given = value_of(named_arguments(node))
    end = 2 * (given["self"].ndim - 2) + 1
    return not given["value"] and all(same(n, 0) for i, n in enumerate(given["pad"]) if i != end)


def _chunks(x: Pattern, name: str) -> Pattern:
    padded = call(aten.pad.default, x, ANYTHING, value=ANYTHING).where(_pads_only_the_tokens_end)
    return reshaped(padded | x).named(name)


def _shared_by_heads(name: str) -> Pattern:
    heads = maybe_upcast(tensor(name))
    repeated = call(aten.repeat_interleave.self_int, heads, ANYTHING, 2, output_size=ANYTHING)
    return _chunks(repeated | heads, f"{name}_chunks")


def _match_zeros(node: Any, so_far: Match) -> Iterator[Match]:
    """They may take their shape from a view of the chunks' own states."""
    if is_tensor(node) and node.target in (torch.zeros, torch.zeros_like):
        views = [x for x in node.all_input_nodes if x.target is aten.slice.Tensor]
        yield so_far.including(node, *views)


def _only_last_is_used(states: fx.Node) -> bool:
    """But for the scan's own slice."""
    others = [x for x in states.users if (x.target, x.args[1:]) != (aten.select.int, (1, -1))]
    return len(others) == 1


_step = _arranged(maybe_upcast(tensor("beta")), "bih->bih.")
_values = _chunks(maybe_upcast(tensor("value")) * maybe_upcast(_step), "value_chunks")
_logs = _arranged(_chunks(tensor("log_decay"), "log_chunks"), "bcih->bhci")
_keys, _queries = _shared_by_heads("key"), _shared_by_heads("query")
_sums = _along(aten.cumsum.default, _logs, 3)

_scores = _product(_queries, _keys, "bcihn,bcjhn->bci.hn,bc.jhn:n")
_weights = _product(_scores, _decays(_logs, "bhci"), "bcijh,bhcij->bcijh.,bcijh.:.")
_within = _product(_weights, _values, "bcijh,bcjhp->bcijh.,bc.jhp:j")

_end = ANYTHING.where(lambda end: isinstance(end, int) and end >= 2**62)
_to_end = _exp(_along(aten.slice.Tensor, _sums, 3, -1, _end) - _sums)
_late_keys = _keys * _arranged(_to_end, "bhcj->bcjh.")
_added = _product(_late_keys, _values, "bcjhn,bcjhp->bcjh.n,bcjhp.:j")
_first = maybe_upcast(_arranged(tensor("state"), "bhpn->b.hpn")) | Pattern(_match_zeros)
_totals = call(aten.pad.default, _along(aten.select.int, _sums, 3, -1), [1, 0])
_states = _product(
    _decays(_totals, "bhd"),
    joined([_first.named("first"), _added], 1),
    "bhdc,bchpn->bcdh..,bc.hpn:c",
)
_entering = _along(aten.slice.Tensor, _states.where(_only_last_is_used).named(SECOND), 1, 0, -1)
_read = _product(_queries, _entering, "bcihn,bchpn->bcih.n,bc.hpn:n")


@rule(reshaped(_within + _read * _arranged(_exp(_sums), "bhci->bcih.")), site=LINEAR_ATTENTION)
def recognise_scan(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    log_decay: Tensor,
    beta: Tensor,
    result: Tensor,
    state: Tensor | None = None,
    **given: Any,
) -> tuple[Tensor, Tensor]:
    """The padding and the repeats of the last state cost nothing, as only views read them."""
    require(result.dtype == torch.float32 and value.ndim == key.ndim == 4)
    batch, tokens, heads, width = value.shape
    chunks = [batch, *given["log_chunks"].shape[1:3], heads]
    shapes = {"log_chunks": chunks, "value_chunks": [*chunks, width]}
    shapes |= {f"{name}_chunks": [*chunks, key.shape[3]] for name in ("query", "key")}
    shapes["first"] = [batch, 1, heads, width, key.shape[3]]
    require(all(same_shape(given[name].shape, shape) for name, shape in shapes.items()))
    require(same_shape(result.shape, [batch, chunks[1] * chunks[2], heads, width]))
    require(result.shape[1] >= tokens)  # A negative padding would drop tokens from the state.
    query, key, value = in_one_dtype(query, key, value)
    first = None if state is None else state.mT
    output, last = ops.linear_attention(
        query, key, value, log_decay, beta, first, scale=1.0, delta=False, dtype=torch.float32
    )
    states = last.mT[:, None].expand(given[SECOND].shape).contiguous()
    return F.pad(output, (0, 0, 0, 0, 0, result.shape[1] - tokens)), states


RECOGNISE = (recognise_scan,)
