"""GEMMs of activations with a weight matrix, and their epilogues."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fusedk.lowering.checks import expect_choice, expect_rows, expect_tensor, expect_writable
from fusedk.lowering.ops.definition import op

ACTIVATIONS: dict[str | None, Callable[[Tensor], Tensor]] = {
    None: lambda x: x,
    "relu": F.relu,
    "relu_squared": lambda x: F.relu(x).square(),
    "silu": F.silu,
    "gelu": F.gelu,
    "gelu_tanh": lambda x: F.gelu(x, approximate="tanh"),
    "gelu_sigmoid": lambda x: x * torch.sigmoid(1.702 * x),
    "sigmoid": torch.sigmoid,
    "tanh": torch.tanh,
}


def weight_dtypes(x: Tensor) -> list[torch.dtype]:
    """List the dtypes that a weight may have: that of `x`, and bfloat16 beside float32."""
    return [x.dtype, torch.bfloat16] if x.dtype == torch.float32 else [x.dtype]


def _gemm_shape(x: Tensor, weight: Tensor, bias: Tensor | None, prefix: str = "") -> list[Any]:
    expect_rows("x", x)
    expect_tensor(f"{prefix}weight", weight, ["outputs", x.shape[-1]], weight_dtypes(x))
    expect_tensor(f"{prefix}bias", bias, weight.shape[:1], [weight.dtype])
    return [*x.shape[:-1], weight.shape[0]]


def _linear_layout(
    x: Tensor, weight: Tensor, bias: Tensor | None, activation: str | None, residual: Tensor | None
) -> Tensor:
    shape = _gemm_shape(x, weight, bias)
    expect_choice("activation", activation, ACTIVATIONS)
    expect_tensor("residual", residual, shape, [x.dtype])
    return x.new_empty(shape)


@op(_linear_layout)
def linear(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    activation: str | None = None,
    residual: Tensor | None = None,
) -> Tensor:
    """`activation(x @ weight.T + bias) + residual`.

    All tensors have one dtype, except that a float32 `x` may meet bfloat16 weights and biases. That
    GEMM loses none of the precision of `x`.

    - `activation`: `"relu"`, `"relu_squared"`, `"silu"`, `"gelu"`, `"gelu_tanh"`, `"sigmoid"`,
      `"tanh"`, or `"gelu_sigmoid"`, which is `x * sigmoid(1.702 * x)`.
    """
    if weight.dtype != x.dtype:
        weight, bias = weight.to(x.dtype), None if bias is None else bias.to(x.dtype)
    y = ACTIVATIONS[activation](F.linear(x, weight, bias))
    return y if residual is None else residual + y


def _check_accumulation(y: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None) -> None:
    expect_tensor("y", y, _gemm_shape(x, weight, bias), [x.dtype])
    expect_writable("y", y)


@op(_check_accumulation, writes=["y"])
def accumulate_linear(y: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> None:
    """`y += x @ weight.T + bias`, in place."""
    y.add_(linear.reference(x, weight, bias))


def _gated_layout(
    x: Tensor,
    gate_weight: Tensor,
    up_weight: Tensor,
    gate_bias: Tensor | None,
    up_bias: Tensor | None,
    activation: str,
) -> Tensor:
    shape = _gemm_shape(x, gate_weight, gate_bias, "gate_")
    expect_tensor("up_weight", up_weight, gate_weight.shape, [gate_weight.dtype])
    expect_tensor("up_bias", up_bias, shape[-1:], [gate_weight.dtype])
    expect_choice("activation", activation, ACTIVATIONS)
    return x.new_empty(shape)


@op(_gated_layout)
def gated_linear(
    x: Tensor,
    gate_weight: Tensor,
    up_weight: Tensor,
    gate_bias: Tensor | None = None,
    up_bias: Tensor | None = None,
    activation: str = "silu",
) -> Tensor:
    """`activation(x @ gate_weight.T + gate_bias) * (x @ up_weight.T + up_bias)`.

    With the default activation this is SwiGLU. Dtypes and activations are as for `linear`.
    """
    gate = linear.reference(x, gate_weight, gate_bias, activation)
    return gate * linear.reference(x, up_weight, up_bias)


def _mlp_layout(
    down_weight: Tensor, down_bias: Tensor | None, residual: Tensor | None, **pair: Any
) -> Tensor:
    return _linear_layout(_gated_layout(**pair), down_weight, down_bias, None, residual)


@op(_mlp_layout)
def gated_mlp(
    x: Tensor,
    gate_weight: Tensor,
    up_weight: Tensor,
    gate_bias: Tensor | None,
    up_bias: Tensor | None,
    activation: str,
    down_weight: Tensor,
    down_bias: Tensor | None,
    residual: Tensor | None,
) -> Tensor:
    """`linear` of `gated_linear`. They are one op in training, where gradients share a pass."""
    hidden = gated_linear.reference(x, gate_weight, up_weight, gate_bias, up_bias, activation)
    return linear.reference(hidden, down_weight, down_bias, None, residual)
