"""Adding, multiplying and filling, without broadcasting."""

import math

import torch
from torch import Tensor

from fusedk.lowering.checks import FLOATS, FP8, expect, expect_dtype, expect_tensor
from fusedk.lowering.ops.definition import op


def _pair_layout(x: Tensor, y: Tensor) -> Tensor:
    expect_dtype("x", x.dtype, FLOATS + FP8)
    expect_tensor("y", y, x.shape, [x.dtype])
    return x.new_empty(x.shape)


def _widened(x: Tensor) -> Tensor:
    """Widen fp8 to float32, since torch has no fp8 arithmetic."""
    return x.float() if x.dtype in FP8 else x


def _rounded(x: Tensor, dtype: torch.dtype) -> Tensor:
    if dtype in FP8:
        x = x.clamp(torch.finfo(dtype).min, torch.finfo(dtype).max)
    return x.to(dtype)


@op(_pair_layout)
def add(x: Tensor, y: Tensor) -> Tensor:
    """`x + y`, as a new contiguous tensor. Both have one shape and dtype: nothing broadcasts.

    It also takes `float8_e4m3fn`, `float8_e5m2` and AMD's two `fnuz` formats, which are computed in
    float32 and saturate. A norm before or after it can take it into its own pass.
    """
    return _rounded(_widened(x) + _widened(y), x.dtype)


@op(_pair_layout)
def multiply(x: Tensor, y: Tensor) -> Tensor:
    """`x * y`, of tensors that `add` takes."""
    return _rounded(_widened(x) * _widened(y), x.dtype)


def _fill_layout(x: Tensor, value: float) -> Tensor:
    expect_dtype("x", x.dtype, FLOATS + FP8)
    expect(x.numel() > 0, "x is empty")
    too_large = torch.finfo(torch.float32).max < abs(value) < math.inf
    expect(not too_large, f"value is {value}, which float32 cannot hold")
    return x.new_empty(x.shape)


@op(_fill_layout)
def fill(x: Tensor, value: float) -> Tensor:
    """A new contiguous tensor like `x`, with `value` in every element.

    It takes the dtypes that `add` does, leaves `x` as it is, and refuses an empty tensor.
    """
    return _rounded(torch.fill(x.float(), value), x.dtype)
