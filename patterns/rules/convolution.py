"""The short causal convolution before linear attention, of many tokens or of one."""

from typing import Any

from torch import Tensor, fx

from fusedk.lowering import ops
from fusedk.lowering.graph.nodes import aten, value_of
from fusedk.lowering.ops.convolution import MOST_TAPS
from fusedk.lowering.shapes import example_size, same, same_shape
from fusedk.patterns.language import ANYTHING, Call, Pattern, call, tensor
from fusedk.patterns.matcher import require, rule
from fusedk.patterns.spellings import (
    as_dtype,
    channels,
    joined_last,
    require_floats,
    stored,
)

SITE = "short_convolution"


def _has_short_filters(node: fx.Node) -> bool:
    x, weight = value_of(node.args[:2])
    by_channel = same_shape(weight.shape[:2], [x.shape[-2], 1]) and x.ndim == 3
    is_short = by_channel and example_size(weight.shape[2]) in range(2, MOST_TAPS + 1)
    return is_short and bool(int(weight.shape[2]))  # This fixes a number that is symbolic.


def _convolved(x: Pattern) -> Pattern:
    """SiLU of some of the results."""
    whole = call(aten.conv1d.default, x, keep="convolution", stride=[1], dilation=[1])
    part = call(aten.slice.Tensor, whole.where(_has_short_filters), ANYTHING, ANYTHING, ANYTHING)
    return call(aten.silu.default, part.named("part"))


def _filter(convolution: Call) -> tuple[Tensor, Tensor | None]:
    """The casts are autocast's."""
    require_floats(convolution.result)
    dtype, bias = convolution.result.dtype, convolution["bias"]
    weight = as_dtype(convolution["weight"][:, 0], dtype)
    return weight, None if bias is None else as_dtype(bias, dtype)


def _keeps(part: Tensor, whole: Tensor, start: Any, count: Any) -> bool:
    offset = part.storage_offset() - whole.storage_offset()
    return same_shape(part.shape, [*whole.shape[:2], count]) and same(
        offset, start * whole.stride(2)
    )


@rule(_convolved(tensor("x")), site=SITE)
def recognise_causal(x: Tensor, convolution: Call, part: Tensor) -> Tensor:
    """Padded at both ends, and then cut to the length of its input."""
    require(same_shape(convolution["padding"], [convolution["weight"].shape[2] - 1]))
    require(_keeps(part, convolution.result, 0, x.shape[2]))
    return ops.short_convolution(as_dtype(x, part.dtype).mT, *_filter(convolution)).mT


_history = tensor("history")
_newest = channels(tensor("stored"), "newest")
_window = stored(
    joined_last([_history, tensor("x")]),
    call(aten.copy_.default, _history, _newest, ANYTHING),
)


@rule(_convolved(_window), site=SITE)
def recognise_step(
    history: Tensor, x: Tensor, newest: Any, convolution: Call, part: Tensor
) -> Tensor:
    """The history and the token side by side, of which the newest are the next history."""
    whole = convolution.result
    require(same(x.shape[2], 1) and same_shape(convolution["padding"], [0]))
    require(newest.are(1, history.shape[2]) and _keeps(part, whole, whole.shape[2] - 1, 1))
    require(
        not (part.requires_grad or history.requires_grad), "a gradient flows through its history"
    )
    return ops.convolution_step(history, x[..., 0], *_filter(convolution))[..., None]


RECOGNISE = (recognise_step, recognise_causal)
