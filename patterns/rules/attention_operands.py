"""The copies, scalings, casts and additive masks in front of attention, which it does without."""

import math
from typing import Any

import torch
from torch import Tensor, fx

from fusedk.lowering import ops
from fusedk.lowering.graph.nodes import aten, value_of
from fusedk.lowering.shapes import same_shape
from fusedk.patterns.language import (
    ANYTHING,
    PREVIOUS,
    Call,
    Pattern,
    call,
    chain,
    number,
    one_of,
    tensor,
)
from fusedk.patterns.matcher import require, rule
from fusedk.patterns.pieces.scores import as_stored, swallows_scores
from fusedk.patterns.spellings import made_contiguous, reshaped, specialised, upcast

query, key, value = tensor("query"), tensor("key"), tensor("value")


def _attention(**arguments: Any) -> Pattern:
    kinds = (ops.attention, ops.attention_with_dropout)
    return one_of(*(call(op, keep="attention", **arguments) for op in kinds))


def _repeats(node: fx.Node, axis: int) -> bool:
    """Whether the node merges `axis` with the next one, which was expanded from size 1."""
    expanded = node.all_input_nodes[0]
    narrow, wide = (value_of(n).shape for n in (expanded.all_input_nodes[0], expanded))
    if len(wide) != 5:
        return False
    before, (heads, copies), after = wide[:axis], wide[axis : axis + 2], wide[axis + 2 :]
    return same_shape(narrow, [*before, heads, 1, *after]) and same_shape(
        value_of(node).shape, [*before, heads * copies, *after]
    )


def _repeated_along(x: Pattern, axis: int) -> Pattern:
    """Each entry of an axis of `x`, which has four, several times in a row."""
    spread = call(aten.unsqueeze.default, x, _any_of(axis + 1, axis - 4))
    along = _any_of(axis, axis - 4)
    return one_of(
        reshaped(call(aten.expand.default, spread, ANYTHING)).where(lambda n: _repeats(n, axis)),
        call(aten.repeat_interleave.self_int, x, ANYTHING, along, output_size=ANYTHING),
    ).shared()


def _any_of(*values: Any) -> Pattern:
    return ANYTHING.where(lambda given: given in values)


def _with_repeated_heads(x: Pattern) -> Pattern:
    return _repeated_along(x, 1) | call(aten.expand.default, x, ANYTHING)


@rule(_attention(key=_with_repeated_heads(key), value=_with_repeated_heads(value)))
def absorb_repeated_heads(attention: Call, key: Tensor, value: Tensor) -> Any:
    for narrow, wide in ((key, attention["key"]), (value, attention["value"])):
        require(narrow.ndim == 4 and same_shape(narrow.shape[2:], wide.shape[2:]), "not only heads")
    return attention(key=key, value=value)


def _repeated_then_heads_first(x: Pattern) -> Pattern:
    repeated = _repeated_along(x, 2)
    return one_of(
        call(aten.transpose.int, repeated, _any_of(1, -3), _any_of(2, -2)),
        call(aten.transpose.int, repeated, _any_of(2, -2), _any_of(1, -3)),
        call(aten.permute.default, repeated, [0, 2, 1, 3]),
    )


@rule(_attention(key=_repeated_then_heads_first(key), value=_repeated_then_heads_first(value)))
def absorb_heads_repeated_in_tokens(attention: Call, key: Tensor, value: Tensor) -> Any:
    return attention(key=key.transpose(1, 2), value=value.transpose(1, 2))


_copied = chain("reshapes", made_contiguous(tensor("source")), reshaped(PREVIOUS))
_OPERANDS = ("query", "key", "value")


@rule(one_of(*(_attention(**{name: _copied}).meaning("operand", name) for name in _OPERANDS)))
def absorb_copy(attention: Call, operand: str, source: Tensor) -> Any:
    """Models make split heads contiguous, but kernels read them where the projection left them."""
    require(same_shape(source.shape, attention[operand].shape), "the heads are regrouped")
    return attention(**{operand: source})


_VIEW_STEP = one_of(
    *(
        call(view, PREVIOUS, keep="view")
        for view in (
            aten.view.default,
            aten.reshape.default,
            aten.transpose.int,
            aten.permute.default,
        )
    )
)
_scaled = tensor("unscaled") * number("factor") | tensor("unscaled") / number("divisor")
_scaled_then_viewed = chain("views", _scaled.named("scaled"), _VIEW_STEP)


@rule(
    _attention(query=_scaled_then_viewed).meaning("operand", "query")
    | _attention(key=_scaled_then_viewed).meaning("operand", "key")
)
def absorb_scale(
    attention: Call,
    operand: str,
    unscaled: Tensor,
    scaled: Tensor,
    views: list[dict[str, Any]],
    factor: Any = 1,
    divisor: Any = 1,
) -> Any:
    width = attention["query"].shape[-1]
    held_in_float16 = attention["round_scores"] and scaled.dtype == torch.float16
    require(not held_in_float16, "scaling first is what keeps the scores finite")
    is_viewable = not views or same_shape(unscaled.stride(), scaled.stride())
    require(is_viewable and divisor != 0, "another layout")
    for step in views:
        unscaled = step["view"](self=unscaled)
    scale = 1 / math.sqrt(width) if attention["scale"] is None else attention["scale"]
    scale = specialised(scale * factor / divisor, width)
    return attention(**{operand: unscaled}, scale=scale)


@rule(
    call(
        aten.to.dtype,
        _attention(query=upcast(query), key=upcast(key), value=upcast(value)),
        ANYTHING,
    )
)
def absorb_upcasts(attention: Call, query: Tensor, key: Tensor, value: Tensor) -> Any:
    """Not in training, where a 16-bit kernel would round the scores' gradients, which cancel."""
    require(not attention.result.requires_grad)
    return attention(query=query, key=key, value=value)


_WHERES = (aten.where.self, aten.where.ScalarOther, aten.where.ScalarSelf, aten.where.Scalar)
_additive_mask = one_of(*(call(op, tensor("keep"), 0, number("fill")) for op in _WHERES))


@rule(_attention(bias=_additive_mask.all_shared(), mask=None, causal=False))
def absorb_additive_mask(attention: Call, keep: Tensor, fill: Any, result: Tensor) -> Any:
    """Kernels read a mask as bits, and a bias as numbers."""
    score = as_stored(specialised(fill), attention["bias"])
    require(swallows_scores(score, result), "a score shows through the bias")
    if score == -math.inf:
        return attention(bias=None, mask=keep, masked_score=None)
    require(attention["nan_if_empty"], "torch's kernels take this bias, but no finite masked score")
    return attention(bias=None, mask=keep, masked_score=score)


ABSORB = (
    absorb_repeated_heads,
    absorb_heads_repeated_in_tokens,
    absorb_copy,
    absorb_scale,
    absorb_upcasts,
    absorb_additive_mask,
)
