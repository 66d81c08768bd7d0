"""Rounding a matrix to 8-bit or 4-bit floats, with a scale for each block."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fusedk.lowering.checks import expect, expect_choice, expect_dtype, expect_tensor
from fusedk.lowering.ops.blocks import FP4, FP8, Scaled, spread
from fusedk.lowering.ops.definition import op
from fusedk.lowering.ops.mxfp4 import MAGNITUDES
from fusedk.lowering.ops.products import ACTIVATIONS
from fusedk.lowering.shapes import ceil_div

LARGEST = {"fp8": 448.0, "fp4": 6.0}
LEAST_AMAX = 1e-4
# The blocks of the `fp8` precision.
ROW_BLOCK, WEIGHT_BLOCK = (1, 128), (128, 128)


def _layout(x: Tensor, block: Sequence[int] | None, format: str, **_: Any) -> tuple[Tensor, Tensor]:
    block = ROW_BLOCK if block is None else block
    expect_dtype("x", x.dtype)
    expect(x.ndim > 1, f"x has {x.ndim} axes, expected 2 or more")
    expect(len(block) == 2 and min(block) > 0, f"block is {block}, expected 2 sizes over 0")
    expect_choice("format", format, LARGEST)
    *leading, rows, depth = x.shape
    counts = ceil_div(rows, block[0]), ceil_div(depth, block[1])
    scales = x.new_empty(*leading, *counts, dtype=torch.float32)
    if format == "fp8":
        return x.new_empty(x.shape, dtype=FP8), scales
    expect(depth % 2 == 0, f"x has {depth} channels, and fp4 needs an even number")
    return x.new_empty(*leading, rows, depth // 2, dtype=FP4), scales


def _as_fp4(x: Tensor) -> Tensor:
    borders = x.new_tensor([(low + high) / 2 for low, high in pairwise(MAGNITUDES)])
    sizes = (x.abs()[..., None] > borders).sum(-1)
    nibbles = (sizes + 8 * ((x < 0) & (sizes > 0))).to(FP4)
    return nibbles[..., ::2] | nibbles[..., 1::2] << 4


def _amaxes(x: Tensor, rows: int, depth: int) -> Tensor:
    sizes = F.pad(x.abs(), (0, -x.shape[-1] % depth, 0, -x.shape[-2] % rows))
    blocks = (ceil_div(x.shape[-2], rows), rows, ceil_div(x.shape[-1], depth), depth)
    return sizes.reshape(*x.shape[:-2], *blocks).amax((-3, -1))


@op(_layout)
def quantise(
    x: Tensor, block: Sequence[int] | None = None, format: str = "fp8", power_of_two: bool = False
) -> tuple[Tensor, Tensor]:
    """The values of `x` in `format`, and a float32 scale for each block.

    - `block`: its rows and columns, by default `(1, 128)`.
    - `format`: `"fp8"` or `"fp4"`. A block's scale is `max(amax, 1e-4) / 448`, or `/ 6` for fp4, so
      a block of zeros gives zeros. fp4 rounds ties toward zero.
    - `power_of_two`: each scale is raised to the next power of two, as UE8M0 needs.
    """
    x, (rows, depth) = x.detach().float(), block or ROW_BLOCK
    scales = _amaxes(x, rows, depth).clamp(min=LEAST_AMAX) / LARGEST[format]
    if power_of_two:
        bits = scales.type(torch.float32).view(torch.int32)
        raised = ((bits + 0x7FFFFF) & 0x7F800000).view(torch.float32)
        scales = raised.where(scales.isfinite(), scales)
    numbers = x * spread(1 / scales, x.shape, (rows, depth))
    return numbers.to(FP8) if format == "fp8" else _as_fp4(numbers), scales


def _rows_layout(
    x: Tensor, width: int | None, scale: Tensor | None, up: Tensor | None, **given: Any
) -> tuple[Tensor, Tensor]:
    expect(x.ndim > 0 and x.shape[-1] > 0, "x has no channels")
    expect(given["least_peak"] >= 0, "least_peak is negative")
    expect_tensor("scale", scale, [], [torch.float32])
    is_plain = scale is None and width is None
    expect(is_plain or not given["shares_scale"], "only whole rows share a scale")
    expect_tensor("up", up, x.shape, [x.dtype])
    expect_choice("activation", given["activation"], [None] if up is None else ACTIVATIONS)
    return _layout(x, (1, x.shape[-1] if width is None else width), "fp8")


@op(_rows_layout)
def quantise_rows(
    x: Tensor,
    width: int | None = None,
    least_peak: float = LEAST_AMAX,
    scale: Tensor | None = None,
    up: Tensor | None = None,
    activation: str | None = None,
    shares_scale: bool = False,
    rounds_scale: bool = False,
) -> tuple[Tensor, Tensor]:
    """`quantise` to fp8 as models write it out, in blocks of `width` channels or in whole rows.

    A given `scale` is that of every block. With `up`, it quantises `activation(x) * up`.
    With `shares_scale` all rows get the largest of their scales, and with `rounds_scale` scales are
    rounded to the dtype of `x`.
    """
    rounding = x.dtype if rounds_scale else torch.float32
    x = (x if up is None else ACTIVATIONS[activation](x) * up).detach().float()
    amaxes = x.abs().amax(-1, keepdim=True) if width is None else _amaxes(x, 1, width)
    largest = LARGEST["fp8"]
    scales = (amaxes.clamp(min=least_peak) / largest).to(rounding).float()
    scale = scales.amax() if shares_scale and scales.numel() else scale
    if scale is not None:
        scales = scale.detach().expand_as(amaxes).clone()
    numbers = x * spread(1 / scales, x.shape, (1, width or 0))
    return numbers.clamp(-largest, largest).to(FP8), scales


def rounded_to_fp8(x: Tensor, block: tuple[int, int]) -> Tensor:
    """Quantise `x` to fp8 and dequantise it to float32."""
    return Scaled(*quantise.reference(x, block), block=block).values()
