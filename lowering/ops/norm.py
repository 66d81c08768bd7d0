"""RMSNorm and LayerNorm over the last axis, and the ops in which their gradients are written."""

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


def _norm_gradient_layout(
    incoming: Tensor, x: Tensor, weight: Tensor | None = None, **_: Any
) -> Tensor:
    expect_rows("x", x)
    expect_tensor("incoming", incoming, x.shape)
    expect_tensor("weight", weight, x.shape[-1:])
    return x.new_empty(x.shape)


def _normalised(x: Tensor, eps: float, centred: bool) -> tuple[Tensor, Tensor]:
    """Return the normalised rows before any weight, and each row's reciprocal deviation."""
    rows = x.float()
    rows = rows - rows.mean(-1, keepdim=True) if centred else rows
    scale = torch.rsqrt(rows.square().mean(-1, keepdim=True) + eps)
    return rows * scale, scale


@op(_norm_gradient_layout)
def norm_gradient(
    incoming: Tensor,
    x: Tensor,
    eps: float,
    centred: bool,
    weight: Tensor | None = None,
    weight_offset: float = 0.0,
) -> Tensor:
    """The gradient of `rms_norm`, or if `centred` of `layer_norm`, for `x`."""
    (rows, scale), incoming = _normalised(x, eps, centred), incoming.float()
    weighted = incoming if weight is None else incoming * (weight.float() + weight_offset)
    of_x = weighted - rows * (weighted * rows).mean(-1, keepdim=True)
    of_x = of_x - weighted.mean(-1, keepdim=True) if centred else of_x
    return (of_x * scale).to(x.dtype)


def _weight_gradients_layout(
    incoming: Tensor, x: Tensor, of_bias: bool, dtype: torch.dtype, **_: Any
) -> tuple[Tensor, Tensor]:
    width = _norm_gradient_layout(incoming, x).shape[-1]
    return x.new_empty(width, dtype=dtype), x.new_empty(width if of_bias else 0, dtype=dtype)


@op(_weight_gradients_layout)
def norm_weight_gradients(
    incoming: Tensor, x: Tensor, eps: float, centred: bool, of_bias: bool, dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    """The gradients of a norm's weight and bias. Without `of_bias`, the second is empty."""
    terms = incoming.float() * _normalised(x, eps, centred)[0], incoming.float()
    of_weight, sums = (t.sum_to_size(x.shape[-1]).to(dtype, copy=True) for t in terms)
    return of_weight, sums if of_bias else sums.new_empty(0)
