"""Rotary embedding. The tables are opaque: nothing is assumed of their contents."""

from typing import Any

import torch
from torch import Tensor

from fusedk.lowering import ops
from fusedk.lowering.graph.nodes import aten, value_of
from fusedk.lowering.shapes import same, same_shape
from fusedk.lowering.torch_internals import storage_of
from fusedk.patterns.language import ANYTHING, Call, Pattern, call, one_of, tensor
from fusedk.patterns.matcher import require, rule
from fusedk.patterns.spellings import (
    Channels,
    cast,
    channels,
    is_last,
    joined_last,
    maybe_cast,
    maybe_upcast,
    require_floats,
    reshaped,
    upcast,
)

x, cos, sin = tensor("x"), tensor("cos"), tensor("sin")
a, b = channels(x, "a"), channels(x, "b")


def _paired(first: Pattern, second: Pattern) -> Pattern:
    """Two tensors side by side, or interleaved."""
    stacked = joined_last([first, second], stack=True)
    flattened = reshaped(stacked).where(
        lambda node: same_shape(value_of(node).shape[:-1], value_of(node.args[0]).shape[:-2])
    )
    return joined_last([first, second]).meaning("out", "halves") | flattened.meaning(
        "out", "adjacent"
    )


def _pairing(x: Tensor, a: Channels, b: Channels, out: str) -> str:
    half = x.shape[-1] // 2
    require(x.shape[-1] % 2 == 0, "the rotated width is odd")
    if out == "halves" and a.are(0, half) and b.are(half, half):
        return "halves"
    adjacent = a.are(0, half, 2) and b.are(1, half, 2)
    require(adjacent, "it does not pair the first half with the second, or even channels with odd")
    return "adjacent" if out == "adjacent" else "adjacent_to_halves"


def _rotary(x: Tensor, cos: Tensor, sin: Tensor, pairing: str, sign: int, result: Tensor) -> Tensor:
    require_floats(x, cos, sin)
    int(x.shape[-1])  # Fixes a symbolic width, or two halves would not be known to make it up.
    return ops.rotary(x, cos, sin if sign > 0 else -sin, pairing, dtype=result.dtype)


_turned = _paired(-b, a).meaning("turn", 1) | _paired(b, -a).meaning("turn", -1)
_sine_term, _cosine_term = maybe_upcast(_turned) * sin, maybe_upcast(x) * cos


@rule(
    (_sine_term + _cosine_term).meaning("sign", 1)
    | (_cosine_term - _sine_term).meaning("sign", -1),
    site="rotary",
)
def recognise_quarter_turn(
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    a: Channels,
    b: Channels,
    out: str,
    turn: int,
    sign: int,
    result: Tensor,
) -> Tensor:
    """`x·cos + turn(x)·sin`, where `turn` takes each pair `(a, b)` to `(-b, a)`."""
    pairing = _pairing(x, a, b, out)
    require(pairing != "adjacent_to_halves", "the two terms order the channels differently")
    return _rotary(x, cos, sin, pairing, turn * sign, result)


# The second use of `a` and `b` is by node, so that they are the same channels.
_a, _b = tensor("a_node"), tensor("b_node")
_a_cos, _b_sin = a.named("a_node") * cos, b.named("b_node") * sin
_minus_a_sin = one_of(_a * (-sin).shared(), -_a * sin, -(_a * sin))


@rule(
    _paired(maybe_cast(_a_cos - _b_sin), maybe_cast(_b * cos + _a * sin)).meaning("sign", 1)
    | _paired(
        maybe_cast(_a_cos + _b_sin), maybe_cast(_b * cos - _a * sin | _b * cos + _minus_a_sin)
    ).meaning("sign", -1),
    site="rotary",
)
def recognise_two_products(
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    a: Channels,
    b: Channels,
    out: str,
    sign: int,
    result: Tensor,
) -> Tensor:
    """`(a·cos - b·sin, b·cos + a·sin)`, with one table entry for each pair."""
    return _rotary(x, cos, sin, _pairing(x, a, b, out), sign, result)


_as_complex = call(aten.view_as_complex.default, maybe_upcast(reshaped(x)).named("pairs"))


@rule(reshaped(call(aten.view_as_real.default, _as_complex * tensor("phases"))), site="rotary")
def recognise_complex_product(x: Tensor, pairs: Tensor, phases: Tensor, result: Tensor) -> Tensor:
    require(same_shape(pairs.shape[:-2], x.shape[:-1]), "the pairs are not those of the last axis")
    require(phases.is_complex() and not phases.is_conj(), "the table is real or lazily conjugated")
    table = torch.view_as_real(phases)
    return _rotary(x, table[..., 0], table[..., 1], "adjacent", 1, result)


def _column(of: Pattern, index: int) -> Pattern:
    last = call(aten.select.int, of, ANYTHING, index)
    return last.where(lambda node: is_last(node.args[1], value_of(node.args[0])))


_pairs, _matrices = reshaped(maybe_upcast(x)) | upcast(reshaped(x)), tensor("matrices")
_first_term = _column(_pairs.named("pairs"), 0) * _column(_matrices, 0)


@rule(reshaped(_first_term + _column(tensor("pairs"), 1) * _column(_matrices, 1)), site="rotary")
def recognise_matrix_product(x: Tensor, pairs: Tensor, matrices: Tensor, result: Tensor) -> Tensor:
    """Each pair times a 2 x 2 matrix. Tables with an entry for each channel hold any matrix."""
    require(x.ndim and same_shape(pairs.shape[:-3], x.shape[:-1]))
    half = int(x.shape[-1]) // 2  # Like the comparisons below, this fixes symbolic sizes.
    require(tuple(pairs.shape[-3:]) == (half, 1, 2) and tuple(matrices.shape[-3:]) == (half, 2, 2))
    m00, m01, m10, m11 = (matrices.select(-2, i).select(-1, j) for i in (0, 1) for j in (0, 1))
    cos, sin = (torch.stack(pair, -1).flatten(-2) for pair in ((m00, m11), (-m01, m10)))
    return _rotary(x, cos, sin, "adjacent", 1, result)


@rule(call(ops.rotary, keep="rotary", x=upcast(x)))
def absorb_upcast(rotary: Call, x: Tensor, result: Tensor) -> Any:
    return rotary(x=x, dtype=result.dtype)


@rule(cast(call(ops.rotary, keep="rotary")))
def absorb_downcast(rotary: Call, result: Tensor) -> Any:
    require(rotary.result.dtype == torch.float32, "the result is rounded already")
    return rotary(dtype=result.dtype)


@rule(
    joined_last([call(ops.rotary, keep="rotary", x=a, width=None, last=False, column_cos=None), b])
)
def absorb_unrotated_rest(rotary: Call, x: Tensor, a: Channels, b: Channels, result: Tensor) -> Any:
    width = a.count
    require(a.are(0, width) and b.are(width, x.shape[-1] - width), "the rest is not what follows")
    require(x.dtype == rotary.result.dtype, "the two parts have different dtypes")
    return rotary(x=x, width=width, dtype=result.dtype)


@rule(
    joined_last([a, call(ops.rotary, keep="rotary", x=b, width=None, last=False, column_cos=None)])
)
def absorb_unrotated_start(
    rotary: Call, x: Tensor, a: Channels, b: Channels, result: Tensor
) -> Any:
    require(a.are(0, a.count) and b.are(a.count, x.shape[-1] - a.count))
    require(x.dtype == rotary.result.dtype, "the two parts have different dtypes")
    return rotary(x=x, width=b.count, last=True, dtype=result.dtype)


_nothing = tensor("rest").where(lambda node: same(value_of(node).numel(), 0))


@rule(joined_last([call(ops.rotary, keep="rotary"), _nothing]))
def absorb_empty_rest(rotary: Call, rest: Tensor) -> Any:
    """Code for a partial rotation, in a model that rotates all channels."""
    require(storage_of(rest) == storage_of(rotary["x"]), "the rest is part of another tensor")
    return rotary()


RECOGNISE = (
    recognise_quarter_turn,
    recognise_two_products,
    recognise_complex_product,
    recognise_matrix_product,
)
ABSORB = (
    absorb_upcast,
    absorb_downcast,
    absorb_unrotated_rest,
    absorb_unrotated_start,
    absorb_empty_rest,
)
