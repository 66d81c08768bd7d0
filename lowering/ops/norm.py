"""Normalisation over the last axis."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fusedk.lowering.checks import expect_dtype, expect_rows, expect_tensor
from fusedk.lowering.ops.definition import op


def _result_dtype(
    x: Tensor,
    weight: Tensor | None,
    rounding: torch.dtype | None,
    dtype: torch.dtype | None,
    bias: Tensor | None = None,
    **_: Any,
) -> torch.dtype:
    expect_rows("x", x)
    expect_tensor("weight", weight, x.shape[-1:])
    expect_tensor("bias", bias, x.shape[-1:])
    expect_dtype("rounding", rounding or x.dtype)
    expect_dtype("dtype", dtype or x.dtype)
    return dtype or x.dtype


def _weighted(
    rows: Tensor, weight: Tensor | None, offset: float, rounding: torch.dtype | None
) -> Tensor:
    if rounding is not None:
        rows = rows.to(rounding).float()
    if weight is None:
        return rows
    return rows * (weight.float() + offset if offset else weight.float())


@op(lambda x, **rest: torch.empty_like(x, dtype=_result_dtype(x, **rest)))
def rms_norm(
    x: Tensor,
    weight: Tensor | None = None,
    eps: float = 1e-6,
    weight_offset: float = 0.0,
    rounding: torch.dtype | None = None,
    dtype: torch.dtype | None = None,
) -> Tensor:
    """`x / sqrt(mean(x²) + eps) * (weight + weight_offset)` over the last axis, in float32.

    - `rounding`: a dtype to which rows are rounded before the weight is applied, as Llama does.
    - `dtype`: that of the result, by default that of `x`.
    """
    rows = x.float()
    rows = rows * torch.rsqrt(rows.pow(2).mean(-1, keepdim=True) + eps)
    return _weighted(rows, weight, weight_offset, rounding).to(dtype or x.dtype)


@op(lambda x, **rest: x.new_empty(x.shape, dtype=_result_dtype(x, **rest)))
def layer_norm(
    x: Tensor,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    weight_offset: float = 0.0,
    rounding: torch.dtype | None = None,
    dtype: torch.dtype | None = None,
) -> Tensor:
    """`rms_norm` that subtracts each row's mean first, and adds `bias` last."""
    rows = F.layer_norm(x.float(), x.shape[-1:], eps=eps)
    rows = _weighted(rows, weight, weight_offset, rounding)
    return (rows if bias is None else rows + bias).to(dtype or x.dtype)
