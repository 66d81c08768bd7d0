"""Indexer logits: a weighted sum of rectified heads, then its keys' scales and its ranges."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, fx

from fusedk.lowering import ops
from fusedk.lowering.checks import FLOATS, FP8, INDICES
from fusedk.lowering.graph.effects import all_writes
from fusedk.lowering.graph.nodes import aten, base_of, is_tensor, is_view, storages, value_of
from fusedk.lowering.library.indexer.logits import indexer_logits
from fusedk.lowering.shapes import same, same_shape
from fusedk.patterns.language import (
    ANYTHING,
    PREVIOUS,
    Call,
    Match,
    Pattern,
    argument,
    call,
    chain,
    number,
    one_of,
    tensor,
)
from fusedk.patterns.matcher import require, rule
from fusedk.patterns.pieces.equations import Labelled, parse
from fusedk.patterns.pieces.head_sums import (
    ONE,
    HeadSum,
    cut_labels,
    labelled,
    matmul_labels,
    unflattened,
    viewed,
)
from fusedk.patterns.spellings import (
    as_dtype,
    as_shape,
    at_least,
    cast,
    expanded,
    masked,
    matmul,
    require_floats,
)


def _match_view(node: Any, so_far: Match) -> Iterator[Match]:
    """Not one that reads the bits as another dtype, or that stops a gradient."""
    if not (is_tensor(node) and is_view(node) and is_tensor(node.args[0])):
        return
    view, source = value_of(node), value_of(node.args[0])
    if (view.dtype, view.requires_grad) == (source.dtype, source.requires_grad):
        yield from PREVIOUS.match(node.args[0], so_far.including(node))


_VIEW = Pattern(_match_view).meaning("view", True)
_STEP = one_of(
    PREVIOUS * number("factor"),
    PREVIOUS / number("divisor"),
    PREVIOUS * tensor("factors"),
    cast(PREVIOUS),
    _VIEW,
)


def _is_exact(node: fx.Node) -> bool:
    source, dtype = value_of(node.args[0]).dtype, value_of(node).dtype
    return source in (*FP8, *FLOATS) and dtype in FLOATS and source.itemsize < dtype.itemsize


def _operand(name: str) -> Pattern:
    """Match an operand's narrowest form: before an exact cast, and any scales after that."""
    widened = call(aten.to.dtype, tensor(name), ANYTHING).where(_is_exact)
    dequantised = (widened * tensor(f"{name}_scales")).named(f"{name}_scaled").shared()
    narrow = chain(f"{name}_views", dequantised | widened, _VIEW)
    return narrow | tensor(name)


def _contraction(a: Pattern, b: Pattern, name: str) -> Pattern:
    return matmul(a, b) | call(ops.einsum, argument(name), [a, b])


def _labels(equation: str | None, a: Tensor, b: Tensor) -> tuple[Labelled, Labelled, str, str]:
    if equation is None:
        return matmul_labels(a, b)
    first, second, summed, output = parse(equation, a, b)
    return labelled(a, first.labels), labelled(b, second.labels), summed, output


_product = _contraction(_operand("a").named("a_used"), _operand("b").named("b_used"), "equation")
_inner = chain("inner", _product.named("product"), _STEP)
_rectified = call(aten.relu.default, _inner) | at_least(_inner, 0)
_heads = chain("outer", _rectified.named("rectified"), _STEP)


def _narrowest(used: Labelled, name: str, found: dict[str, Any]) -> tuple[Labelled, list[Labelled]]:
    """The operand as it is stored, and its scales if they can wait until after the product."""
    x, views = found[name], found.get(f"{name}_views")
    if views is None:
        return used, []
    labels = viewed(used, views[0]["previous"]).labels if views else used.labels
    if (scales := found.get(f"{name}_scales")) is None:
        return Labelled(x, labels), []
    require(same_shape(x.shape, found[f"{name}_scaled"].shape))
    return Labelled(x, labels), [labelled(scales, labels)]


def _head_sum(found: dict[str, Any]) -> HeadSum:
    product = found["product"]
    a, b, depth, output = _labels(found.get("equation"), found["a_used"], found["b_used"])
    require_floats(a.tensor, b.tensor, product)
    scores, inner = labelled(product, output), found["inner"]
    if inner and "view" in inner[0] and (cut := cut_labels(scores, inner[0]["result"])):
        a, b = unflattened(a, *cut), unflattened(b, *cut)
        scores = labelled(inner[0]["result"], scores.labels.replace(cut[0], "".join(cut[1])))
        inner = inner[1:]
    (a, a_scales), (b, b_scales) = _narrowest(a, "a", found), _narrowest(b, "b", found)
    require(not any(depth in x.labels for x in (*a_scales, *b_scales)))
    if product.dtype.itemsize == 2:  # Under autocast, the product rounds wider operands.
        a, b = (x if x.tensor.dtype in FP8 else _cast(x, product.dtype) for x in (a, b))
    elif a.tensor.dtype in FP8 and b.tensor.dtype in FP8:
        # The model asks for float32's accuracy, and fp8 tensor cores keep 14 bits of a sum.
        a, b = (_cast(x, torch.bfloat16) for x in (a, b))
    sums = HeadSum(a, b, depth, scores, product.dtype, [*a_scales, *b_scales])
    for step in inner:
        sums.follow(step, rectified=False)
    sums.scores = replace(sums.scores, tensor=found["rectified"])
    for step in found["outer"]:
        sums.follow(step, rectified=True)
    return sums


def _cast(x: Labelled, dtype: torch.dtype) -> Labelled:
    return replace(x, tensor=as_dtype(x.tensor, dtype))


@rule(call(aten.sum.dim_IntList, _heads, keep="total"), site="indexer")
def recognise_sum_of_heads(total: Call, result: Tensor, **found: Any) -> Tensor:
    axes = total["dim"]
    require(isinstance(axes, list) and len(axes) == 1)
    require_floats(result)
    sums = _head_sum(found)
    labels = list(sums.scores.labels)
    head = labels[axes[0]]
    labels[axes[0]] = ONE if total["keepdim"] else ""
    return sums.logits(head, Labelled(result, "".join(labels)))


_left, _right = tensor("left"), tensor("right")


@rule(
    _contraction(_heads.named("left"), _right, "mix").meaning("heads_first", True)
    | _contraction(_left, _heads.named("right"), "mix").meaning("heads_first", False),
    site="indexer",
)
def recognise_product_with_heads(
    left: Tensor, right: Tensor, heads_first: bool, result: Tensor, **found: Any
) -> Tensor:
    """The second product, with the weights, has its own letters for the same axes."""
    require_floats(left, right)
    sums = _head_sum(found)
    first, second, head, output = _labels(found.get("mix"), left, right)
    scores, weights = (first, second) if heads_first else (second, first)
    letters = dict(zip(scores.labels, sums.scores.labels, strict=True)) | {ONE: ONE}
    require({head, *weights.labels} <= letters.keys())

    def relabelled(x: Labelled) -> Labelled:
        return Labelled(x.tensor, "".join(letters[c] for c in x.labels))

    sums.outer.append(relabelled(weights))
    return sums.logits(letters[head], relabelled(labelled(result, output)))


def _logits(**arguments: Any) -> Pattern:
    """The op, perhaps cast and regrouped. A rule checks that the keys are still the last axis."""
    op = call(indexer_logits, keep="indexer", max_keys=0, clean=True, **arguments)
    regrouped = _VIEW.where(
        lambda node: (
            value_of(node).is_contiguous()
            and same(value_of(node).numel(), value_of(node.args[0]).numel())
        )
    )
    return chain("steps", op, regrouped | cast(PREVIOUS))


def _require_same_rows(indexer: Call, result: Tensor) -> None:
    logits = indexer.result
    require(same(result.numel(), logits.numel()))
    require(same_shape(result.shape[-1:], logits.shape[-1:]))


def _as_result(logits: Tensor, result: Tensor) -> Tensor:
    return as_dtype(as_shape(logits, result.shape), result.dtype)


@rule(_logits(key_scales=None, starts=None, ends=None) * tensor("scales"))
def absorb_key_scales(indexer: Call, scales: Tensor, result: Tensor) -> Tensor:
    shape = indexer.result.shape
    _require_same_rows(indexer, result)
    require_floats(scales, result)
    every = as_shape(expanded(as_dtype(scales, torch.float32), result.shape), shape)
    require(same(shape[-2], 1) or (same(every.stride(-2), 0) and not same(shape[-2], 0)))
    return _as_result(indexer(key_scales=every.select(-2, 0), scale_last=True), result)


def _counts_keys(node: Any) -> bool:
    """Whether the node is 0, 1, 2, ... along its last axis, and the same along all others."""
    if not is_tensor(node) or (base := base_of(node)).target is not torch.arange:
        return False
    x, from_zero = value_of(node), len(base.args) == 1 or base.args[:-1] == (0,)
    axes = zip(x.shape[:-1], x.stride(), strict=False)
    return bool(
        from_zero
        and {*base.kwargs} <= {"dtype", "device"}
        and x.dtype in INDICES
        and x.ndim
        and same(x.stride(-1), 1)
        and same(x.storage_offset(), 0)
        and all(same(size, 1) or same(stride, 0) for size, stride in axes)
        and not storages([base]) & all_writes(node.graph.nodes)
    )


# `key op bound` as a limit of the visible keys: which one, and what is added to the bound.
_LIMITS = {"ge": ("starts", 0), "gt": ("starts", 1), "lt": ("ends", 0), "le": ("ends", 1)}
_MIRRORED = {"ge": "le", "gt": "lt", "lt": "gt", "le": "ge"}
_NEGATED = {"ge": "lt", "gt": "le", "lt": "ge", "le": "gt"}
_NOT = (aten.bitwise_not.default, aten.logical_not.default)
_AND = (aten.__and__.Tensor, aten.bitwise_and.Tensor, aten.logical_and.default)
_OR = (aten.__or__.Tensor, aten.bitwise_or.Tensor, aten.logical_or.default)


def _comparison(visible: bool) -> Pattern:
    def spellings(name: str) -> Pattern:
        limit, excess = _LIMITS[name if visible else _NEGATED[name]]
        keys = ANYTHING.where(_counts_keys).named(f"{limit}_keys")
        plain = call(getattr(aten, name).Tensor, keys, tensor(limit))
        mirrored = call(getattr(aten, _MIRRORED[name]).Tensor, tensor(limit), keys)
        return (plain | mirrored).meaning(f"{limit}_excess", excess)

    return one_of(*map(spellings, _LIMITS)).shared()


def _mask(visible: bool) -> Pattern:
    """A mask that is `visible` within one range of keys for each query."""

    def plain(visible: bool) -> Pattern:
        one = _comparison(visible)
        return one_of(one, *(call(op, one, one).shared() for op in (_AND if visible else _OR)))

    return one_of(plain(visible), *(call(op, plain(not visible)).shared() for op in _NOT))


@rule(masked(_logits(), hide=_mask(visible=False), keep=_mask(visible=True), fill=number("fill")))
def absorb_range(indexer: Call, fill: Any, result: Tensor, **found: Any) -> Tensor:
    """Keys outside the range are then never multiplied."""
    *rows, count = indexer.result.shape
    require(isinstance(fill, float) and fill == -math.inf)
    _require_same_rows(indexer, result)
    limits = {}
    for name in filter(found.__contains__, ("starts", "ends")):
        bound, excess = found[name], found[f"{name}_excess"]
        require(indexer[name] is None and same(found[f"{name}_keys"].shape[-1], count))
        require(bound.dtype in INDICES and bound.device == result.device)
        require(not bound.ndim or same(bound.shape[-1], 1))
        if excess or bound.dtype != torch.int32:
            bound = (bound.clamp(-1, 2**31 - 2) + excess).int()
        limits[name] = as_shape(expanded(bound, [*result.shape[:-1], 1]), rows)
    return _as_result(indexer(**limits), result)


RULES = (recognise_sum_of_heads, recognise_product_with_heads, absorb_key_scales, absorb_range)
