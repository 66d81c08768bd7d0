"""Convolutions whose windows tile their input, as linear layers over those patches.

A convolution that stays channel-major is left to the vendor, whose kernels write that layout. So
each rule starts from the view that puts the channels last, where a GEMM has them.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, fx

from fusedk.lowering import ops
from fusedk.lowering.graph.nodes import aten, named_arguments, value_of
from fusedk.lowering.shapes import same, same_shape
from fusedk.patterns.language import ANYTHING, Call, call, one_of
from fusedk.patterns.matcher import require, rule
from fusedk.patterns.spellings import as_dtype, as_shape, reshaped

_K_MULTIPLE = 8  # A fast GEMM needs rows that start at multiples of 16 bytes.
_CONVOLUTIONS = (
    *(aten.conv1d.default, aten.conv2d.default, aten.conv3d.default, aten.convolution.default),
    *(aten.conv1d.padding, aten.conv2d.padding, aten.conv3d.padding),
)


def _is_per_axis(given: Sequence[Any], wanted: Sequence[Any]) -> bool:
    """A list of one number stands for that number on every axis."""
    return same_shape(list(given) * len(wanted) if len(given) == 1 else given, wanted)


def _tiles_its_input(node: fx.Node) -> bool:
    given = value_of(named_arguments(node))
    window, padding = given["weight"].shape[2:], given["padding"]
    if isinstance(padding, str):
        unpadded = padding == "valid" or same(math.prod(window), 1)
    else:
        unpadded = _is_per_axis(padding, [0] * len(window))
    return (
        unpadded
        and _is_per_axis(given["stride"], window)
        and _is_per_axis(given["dilation"], [1] * len(window))
        and same(given["groups"], 1)
        and not given.get("transposed")
    )


def _pays(node: fx.Node) -> bool:
    """In float32 cuDNN would use TF32, and a linear layer would not."""
    result, depth = value_of(node), math.prod(value_of(named_arguments(node)["weight"]).shape[1:])
    narrow = result.dtype in (torch.float16, torch.bfloat16)
    # The padding is worked out from K, which therefore must not be symbolic.
    # Folding the patches' gradient back into the input would be a slow pass of its own.
    learns_input = result.requires_grad and value_of(node.args[0]).requires_grad
    return narrow and not learns_input and isinstance(depth, int) and depth > 0


def _has_one_reader(node: fx.Node) -> bool:
    return len(node.users) == 1


# These are tests and not refusals, since a convolution that fails them is no near miss.
_convolution = (
    one_of(*(call(target, keep="convolution") for target in _CONVOLUTIONS))
    .where(_has_one_reader)
    .where(_tiles_its_input)
    .where(_pays)
)
_grid = (reshaped(_convolution).where(_has_one_reader) | _convolution).named("grid")
_permuted = one_of(
    call(aten.transpose.int, _grid, ANYTHING, ANYTHING, keep="permutation"),
    call(aten.permute.default, _grid, ANYTHING, keep="permutation"),
    call(aten.movedim.int, _grid, ANYTHING, ANYTHING, keep="permutation"),
    *(call(x.default, _grid, keep="permutation") for x in (aten.mT, aten.t, aten.numpy_T)),
)


def _channel_axis(convolution: Call) -> int:
    """It is 0 for an input that has no batch axis."""
    return int(convolution["input"].ndim - convolution["weight"].ndim + 1)


def _order_of(permutation: Call) -> list[int]:
    """For each axis of its result, the axis of its operand."""
    order = list(range(permutation.result.ndim))
    if permutation.target is aten.permute.default:
        return [order[axis] for axis in permutation["dims"]]
    if permutation.target is aten.movedim.int:
        destination = order[permutation["destination"]]
        order.insert(destination, order.pop(permutation["source"]))
        return order
    if permutation.target in (aten.t.default, aten.numpy_T.default):
        return order[::-1]
    a, b = permutation.arguments.get("dim0", -2), permutation.arguments.get("dim1", -1)
    order[a], order[b] = order[b], order[a]
    return order


def _patches_and_weight(convolution: Call) -> tuple[Tensor, Tensor]:
    """The input as `[*batch, *positions, K]`, and the weight as `[N, K]`."""
    x, weight, channel = convolution["input"], convolution["weight"], _channel_axis(convolution)
    # K follows the input's order in memory, so that the gather reads runs.
    channels_last = same(x.stride(channel), 1)
    for axis, size in enumerate(weight.shape[2:], channel + 1):
        x = x.unfold(axis, size, size)  # Left-over pixels are never read, so their NaN stays out.
    if channels_last:
        x, weight = x.movedim(channel, -1), weight.movedim(1, -1)
    else:
        x = x.movedim(channel, 1 - weight.ndim)
    return x.flatten(1 - weight.ndim), weight.flatten(1)


def _layer(convolution: Call, patches: Tensor, weight: Tensor) -> Tensor:
    """The cast is autocast's. Inductor does it, the gather and the padding in one pass."""
    dtype, bias = convolution.result.dtype, convolution["bias"]
    padding = -weight.shape[1] % _K_MULTIPLE

    def operand(x: Tensor) -> Tensor:
        x = as_dtype(x, dtype)
        return (F.pad(x, (0, padding)) if padding else x).contiguous()

    bias = None if bias is None else as_dtype(bias, dtype)
    return ops.linear(operand(patches), operand(weight), bias)


@rule(_permuted, site="linear")
def recognise_patch_layer(convolution: Call, grid: Tensor, permutation: Call) -> Tensor:
    """`grid` is the convolution's result, whose positions may have been regrouped."""
    channel = _channel_axis(convolution)
    require(same_shape(grid.shape[: channel + 1], convolution.result.shape[: channel + 1]))
    *token_axes, last = _order_of(permutation)
    require(last == channel)
    patches, weight = _patches_and_weight(convolution)
    shape = [*grid.shape[:channel], *grid.shape[channel + 1 :], weight.shape[1]]
    order = [axis - (axis > channel) for axis in token_axes]
    return _layer(convolution, as_shape(patches, shape).permute(*order, -1), weight)


@rule(reshaped(_convolution), site="linear")
def recognise_layer_on_single_patches(convolution: Call, result: Tensor) -> Tensor:
    """Where each input is one patch, a reshape alone puts the channels last."""
    channels, *positions = convolution.result.shape[_channel_axis(convolution) :]
    require(all(same(n, 1) for n in positions) and result.ndim and same(result.shape[-1], channels))
    patches, weight = _patches_and_weight(convolution)
    return _layer(convolution, as_shape(patches, [*result.shape[:-1], weight.shape[1]]), weight)


RECOGNISE = (recognise_patch_layer, recognise_layer_on_single_patches)
