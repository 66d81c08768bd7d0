"""The down and up projections of a LoRA adapter. Only the compiler uses them."""

import torch
import torch.nn.functional as F
from torch import Tensor

from fusedk.lowering.checks import expect_dtype, expect_rows, expect_tensor
from fusedk.lowering.ops.definition import op

MOST_RANK = 256


def _projection_layout(x: Tensor, down: Tensor) -> Tensor:
    expect_rows("x", x)
    expect_tensor("down", down, ["rank", x.shape[-1]], dict.fromkeys([x.dtype, torch.float32]))
    return down.new_empty([*x.shape[:-1], down.shape[0]])


@op(_projection_layout)
def project_down(x: Tensor, down: Tensor) -> Tensor:
    """An adapter's down projection, `x @ down.T`, in the dtype of `down`."""
    return F.linear(x.to(down.dtype), down)


def _sum_layout(y: Tensor, low: Tensor, up: Tensor, scale: float, dtype: torch.dtype) -> Tensor:
    expect_rows("y", y)
    expect_tensor("low", low, [*y.shape[:-1], "rank"])
    expect_tensor("up", up, [y.shape[-1], low.shape[-1]], [low.dtype])
    expect_dtype("dtype", dtype)
    return y.new_empty(y.shape, dtype=dtype)


@op(_sum_layout)
def add_low_rank(y: Tensor, low: Tensor, up: Tensor, scale: float, dtype: torch.dtype) -> Tensor:
    """`y + scale * low @ up.T`, in `dtype`. It becomes a term of the GEMM that gives `y`."""
    return (y + F.linear(low, up) * scale).to(dtype)
