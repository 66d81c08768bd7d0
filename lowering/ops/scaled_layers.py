"""Layers whose weights are quantised, and perhaps their rows too. Only the compiler uses them."""

from typing import Any

import torch
from torch import Tensor

from fusedk.lowering.checks import (
    expect,
    expect_broadcasts,
    expect_choice,
    expect_dtype,
    expect_tensor,
)
from fusedk.lowering.ops.blocks import FP8, Scaled, block_of
from fusedk.lowering.ops.definition import op
from fusedk.lowering.ops.narrow_weights import PARTS, NarrowWeight
from fusedk.lowering.ops.products import ACTIVATIONS, linear
from fusedk.lowering.ops.ragged import ragged_product


def as_scaled(name: str, data: Tensor, scales: Tensor) -> Scaled:
    """The data with its scales, in blocks whose size follows from the number of scales."""
    rows, depth = (block_of(name, data.shape[axis], scales.shape[axis]) for axis in (-2, -1))
    return Scaled(data, scales, block=(rows, depth))


def _rows(x: Tensor, x_scales: Tensor) -> Tensor:
    depth = block_of("x_scales", x.shape[-1], x_scales.shape[-1])
    return Scaled(x[..., None, :], x_scales[..., None, :], block=(1, depth)).values()[..., 0, :]


def _check_rows(x: Tensor, x_scales: Tensor) -> None:
    expect_dtype("beside x_scales, x", x.dtype, [FP8])
    expect_tensor("x_scales", x_scales, ["blocks"] * x.ndim, [torch.float32])
    expect_broadcasts("x_scales", x_scales, [*x.shape[:-1], x_scales.shape[-1]])
    block_of("x_scales", x.shape[-1], x_scales.shape[-1])


def _check_weight(prefix: str, given: dict[str, Any], rows: list[Any], depth: Any) -> None:
    weight = NarrowWeight.of(given, prefix)
    if given["x_scales"] is not None:
        expect_dtype(f"beside x_scales, {prefix}weight", weight.data.dtype, [FP8])
        expect(weight.scales.dtype == torch.float32, f"{prefix}scales must be float32")
    weight.check(prefix, rows, depth)


def _linear_layout(x: Tensor, **given: Any) -> Tensor:
    expect(x.ndim > 0, "x has no axes, expected at least one")
    dtype, x_scales = given["dtype"] or x.dtype, given["x_scales"]
    expect_dtype("the result's dtype", dtype)
    if x_scales is None:
        expect(dtype == x.dtype, "without x_scales, dtype must be that of x")
    else:
        _check_rows(x, x_scales)
    _check_weight("", given, ["outputs"], x.shape[-1])
    shape = [*x.shape[:-1], NarrowWeight.of(given).shape[0]]
    if given["gate_weight"] is None:
        others = (given[f"gate_{name}"] for name in (*PARTS, "bias"))
        expect(all(x is None for x in others), "gate_weight is missing")
    else:
        expect(given["gate_scales"] is not None, "gate_scales is missing")
        expect(given["residual"] is None, "a gated layer takes no residual")
        _check_weight("gate_", given, shape[-1:], x.shape[-1])
    for name in ("bias", "gate_bias"):
        expect_tensor(name, given[name], shape[-1:], [dtype])
    expect_choice("activation", given["activation"], ACTIVATIONS)
    expect_tensor("residual", given["residual"], shape, [dtype])
    return x.new_empty(shape, dtype=dtype)


@op(_linear_layout)
def scaled_linear(
    x: Tensor,
    x_scales: Tensor | None,
    weight: Tensor,
    scales: Tensor,
    bias: Tensor | None = None,
    activation: str | None = None,
    residual: Tensor | None = None,
    dtype: torch.dtype | None = None,
    gate_weight: Tensor | None = None,
    gate_scales: Tensor | None = None,
    gate_bias: Tensor | None = None,
    torch_summing: str | None = None,
    zeros: Tensor | None = None,
    gate_zeros: Tensor | None = None,
    zero_point: int = 0,
    packing: str | None = None,
    adds_zeros: bool = False,
    outer_scales: Tensor | None = None,
    scale_codes: Tensor | None = None,
    scale_offset: Tensor | None = None,
    gate_outer_scales: Tensor | None = None,
    gate_scale_codes: Tensor | None = None,
    gate_scale_offset: Tensor | None = None,
) -> Tensor:
    """`linear`, or with `gate_weight` `gated_linear`, of quantised weights (`NarrowWeight`).

    With `x_scales`, which broadcast over the tokens, `x` and the weights are fp8 and the result has
    `dtype`. `torch_summing`, "fast" or "precise", says that `torch._scaled_mm` takes them.
    """
    given = dict(locals())
    rows = x if x_scales is None else _rows(x, x_scales)

    def layer(prefix: str, bias: Tensor | None, activation: str | None) -> Tensor:
        values = NarrowWeight.of(given, prefix).values(rows.dtype)
        bias = None if bias is None else bias.to(rows.dtype)
        return linear.reference(rows, values, bias, activation)

    if gate_weight is None:
        y = layer("", bias, activation)
    else:
        y = layer("gate_", gate_bias, activation) * layer("", bias, None)
    return (y if residual is None else residual + y).to(dtype or x.dtype)


def _expanded_layout(dtype: torch.dtype, **given: Any) -> Tensor:
    weight = NarrowWeight.of(given)
    expect_dtype("dtype", dtype)
    weight.check("", ["outputs"], weight.shape[-1])
    return weight.data.new_empty(weight.shape, dtype=dtype)


@op(_expanded_layout)
def expand_weight(
    dtype: torch.dtype,
    weight: Tensor,
    scales: Tensor,
    zeros: Tensor | None = None,
    outer_scales: Tensor | None = None,
    scale_codes: Tensor | None = None,
    scale_offset: Tensor | None = None,
    zero_point: int = 0,
    packing: str | None = None,
    adds_zeros: bool = False,
) -> Tensor:
    """Write out the dequantised values of a quantised weight."""
    return NarrowWeight.of(locals()).values(dtype)


def _experts_layout(x: Tensor, offsets: Tensor, dtype: torch.dtype, **given: Any) -> Tensor:
    weight = given["weight"]
    expect_tensor("x", x, ["rows", "channels"], [FP8])
    _check_rows(x, given["x_scales"])
    _check_weight("", given, ["experts", "outputs"], x.shape[1])
    expect(weight.shape[0] > 0, "weight has no experts")
    expect_tensor("offsets", offsets, [weight.shape[0] + 1], [torch.int32])
    expect_dtype("dtype", dtype)
    return x.new_empty(x.shape[0], weight.shape[1], dtype=dtype)


@op(_experts_layout)
def scaled_expert_linear(
    x: Tensor,
    x_scales: Tensor,
    offsets: Tensor,
    weight: Tensor,
    scales: Tensor,
    dtype: torch.dtype,
    torch_summing: str | None = None,
) -> Tensor:
    """`expert_linear` of fp8 rows and weights. The other arguments are as for `scaled_linear`."""
    values = as_scaled("scales", weight, scales).values()
    y: Tensor = ragged_product(_rows(x, x_scales), offsets, values, None)
    return y.to(dtype)
