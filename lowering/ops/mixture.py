"""The experts of a mixture: GEMMs whose weight depends on the row."""

from typing import Any

import torch
from torch import Tensor

from fusedk.lowering.checks import (
    INDICES,
    expect,
    expect_broadcasts,
    expect_choice,
    expect_dtype,
    expect_rows,
    expect_tensor,
)
from fusedk.lowering.ops.definition import op
from fusedk.lowering.ops.gates import GATE_OPTIONS, activated, gated_width
from fusedk.lowering.ops.indices import bounds_checked, segment_ids
from fusedk.lowering.ops.narrow_weights import NarrowWeight
from fusedk.lowering.ops.products import weight_dtypes
from fusedk.lowering.ops.quantisation import ROW_BLOCK, WEIGHT_BLOCK, rounded_to_fp8
from fusedk.lowering.ops.ragged import has_grouped_kernel, ragged_product
from fusedk.lowering.ops.routing import (
    OUT_OF_RANGE,
    in_range,
    sort_by_expert,
    weighted_sum,
)
from fusedk.lowering.shapes import as_matrix
from fusedk.lowering.torch_internals import grouped_mm


def _outputs(
    x: Tensor,
    depth: Any,
    experts: Any,
    weight: Tensor,
    bias: Tensor | None,
    scales: Tensor | None = None,
    prefix: str = "",
) -> Any:
    """Check one layer of the experts, and return its number of output channels."""
    if scales is None:
        expect_tensor(f"{prefix}weight", weight, [experts, "outputs", depth], weight_dtypes(x))
        bias_dtype = weight.dtype
    else:
        narrow = NarrowWeight(weight, scales)
        if narrow.is_mxfp4:
            expect_dtype("beside MXFP4 weights, x", x.dtype, [torch.bfloat16, torch.float32])
        narrow.check(prefix, [experts, "outputs"], depth)
        by_row = scales.shape[1] == weight.shape[1]
        expect(by_row, f"{prefix}scales has {scales.shape[1]} rows, expected {weight.shape[1]}")
        bias_dtype = torch.bfloat16 if narrow.is_mxfp4 else x.dtype
    expect(weight.shape[0] > 0, f"{prefix}weight has no experts")
    expect_tensor(f"{prefix}bias", bias, weight.shape[:2], [bias_dtype])
    return weight.shape[1]


def _sorted_linear(
    x: Tensor, offsets: Tensor, weight: Tensor, bias: Tensor | None, scales: Tensor | None
) -> Tensor:
    """Multiply rows that are sorted by expert. Rows past the last expert give zeros."""
    expert = segment_ids(offsets[1:], x.shape[0])
    owned = (expert < weight.shape[0])[:, None]
    if has_grouped_kernel(x, weight):  # It leaves unowned rows, and their gradients, unwritten.
        y = grouped_mm(x.where(owned, 0).contiguous(), weight.mT, offsets[1:].clone())
    elif scales is not None and scales.requires_grad:
        y = ragged_product(x, offsets, NarrowWeight(weight, scales).values(x.dtype), None)
    else:
        y = ragged_product(x, offsets, weight, scales)
    if bias is not None:
        y = y + bias[expert.clamp(max=weight.shape[0] - 1)]
    return y.where(owned, 0)


def _sorted_layout(
    x: Tensor,
    offsets: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    scales: Tensor | None,
    **gate: Any,
) -> Tensor:
    expect_tensor("x", x, ["rows", "channels"])
    rows = _outputs(x, x.shape[1], "experts", weight, bias, scales)
    expect_tensor("offsets", offsets, [weight.shape[0] + 1], [torch.int32])
    return x.new_empty(x.shape[0], gated_width(rows, **gate))


@op(_sorted_layout)
def expert_linear(
    x: Tensor,
    offsets: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    scales: Tensor | None = None,
    gate: str | None = None,
    activation: str | None = None,
    limit: float | None = None,
    up_offset: float = 0.0,
) -> Tensor:
    """`x @ weight[e].T + bias[e]` for the rows from `offsets[e]` to `offsets[e + 1]`, activated.

    This is one layer of `experts`, whose formats and gates it takes, on the rows from
    `scatter_tokens`. Rows outside the offsets have undefined results.
    """
    h = _sorted_linear(x, offsets, weight, bias, scales)
    return activated(h, gate, activation, limit, up_offset)


def _chosen_layout(x: Tensor, ids: Tensor, **layer: Any) -> Tensor:
    expect_rows("x", x)
    expect_dtype("ids", ids.dtype, INDICES)
    expect(x.ndim == ids.ndim + 1, f"x has {x.ndim} axes, expected one more than ids")
    expect_broadcasts("x", x, [*ids.shape, x.shape[-1]])
    return x.new_empty(*ids.shape, _outputs(x, x.shape[-1], "experts", **layer))


@op(_chosen_layout)
def chosen_linear(
    x: Tensor, ids: Tensor, weight: Tensor, bias: Tensor | None = None, scales: Tensor | None = None
) -> Tensor:
    """Each row of `x` through the linear layer `weight[id]`, `bias[id]`. Negative ids wrap."""
    offsets, order, rows = sort_by_expert(
        bounds_checked(ids, weight.shape[0], True), weight.shape[0]
    )
    x = x.expand(*ids.shape, -1).reshape(ids.numel(), x.shape[-1])
    return _sorted_linear(x[order], offsets, weight, bias, scales)[rows.view(ids.shape)]


def _experts_layout(x: Tensor, ids: Tensor, weights: Tensor, **given: Any) -> Tensor:
    expect_rows("x", x)
    expect_tensor("ids", ids, [*x.shape[:-1], "k"], INDICES)
    expect_tensor("weights", weights, ids.shape)
    expect_choice("out_of_range", given["out_of_range"], OUT_OF_RANGE)
    stored = any(given[f"{name}_scales"] is not None for name in ("up", "gate", "down"))
    expect(not (given["fp8"] and stored), "weights with scales cannot be quantised to fp8")

    def layer(name: str, depth: Any, experts: Any) -> Any:
        weight, bias, scales = (given[f"{name}_{part}"] for part in ("weight", "bias", "scales"))
        return _outputs(x, depth, experts, weight, bias, scales, f"{name}_")

    rows = layer("up", x.shape[-1], "experts")
    up, separate = given["up_weight"], given["gate_weight"]
    if separate is None:
        for name in ("gate_bias", "gate_scales"):
            expect(given[name] is None, f"{name} is given without gate_weight")
    else:
        expect(up.dtype != torch.uint8, "MXFP4 weights must have their gate packed")
        expect_tensor("gate_weight", separate, up.shape, [up.dtype])
        layer("gate", x.shape[-1], up.shape[0])
    options = {name: given[name] for name in GATE_OPTIONS}
    hidden = gated_width(rows, **options, separate=separate is not None)
    shape, dtype = (*x.shape[:-1], layer("down", hidden, up.shape[0])), given["dtype"] or x.dtype
    expect_dtype("dtype", dtype)
    expect_tensor("residual", given["residual"], shape, [dtype])
    return x.new_empty(shape, dtype=dtype)


@op(_experts_layout)
def experts(
    x: Tensor,
    ids: Tensor,
    weights: Tensor,
    up_weight: Tensor,
    down_weight: Tensor,
    up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
    up_scales: Tensor | None = None,
    down_scales: Tensor | None = None,
    gate: str | None = None,
    activation: str | None = None,
    limit: float | None = None,
    up_offset: float = 0.0,
    gate_weight: Tensor | None = None,
    gate_bias: Tensor | None = None,
    residual: Tensor | None = None,
    out_of_range: str = "error",
    dtype: torch.dtype | None = None,
    fp8: bool = False,
    gate_scales: Tensor | None = None,
) -> Tensor:
    """Send each token through its experts `ids`, and sum their results times `weights`.

    An expert is an up layer, an activation or a gate, and a down layer. The sum has a fixed order.
    Weights are `[experts, outputs, channels]`, and may be transposed views.

    - `activation`: as for `linear`.
    - `gate`: where `up_weight` holds the gate's rows: `"halves"` for the first half, or
      `"interleaved"` for the even rows.
    - `gate_weight`, `gate_bias`: a gate that is a layer of its own.
    - `limit`, `up_offset`: a gate computes
      `activation(min(g, limit)) * (clamp(up, -limit, limit) + up_offset)`.
    - `up_scales`, `gate_scales`, `down_scales`: that layer's weight is MXFP4; or it is int8 or fp8,
      with float scales `[experts, outputs, blocks]`.
    - `fp8`: each layer's input and weights go through `quantise` on each call, in blocks of 1 by
      128 and 128 by 128. There is then no gradient.
    - `residual`, `dtype`: what is added to the result, and the result's dtype.
    - `out_of_range`: an id outside the experts is an `"error"`. With `"wrap"` negative ids count
      from the end, and with `"skip"` such ids give zeros.

    An MXFP4 weight is uint8 `[experts, outputs, channels / 32, 16]`, with uint8 scales
    `[experts, outputs, channels / 32]`. A byte's low half is the even element. Of its four bits the
    highest is the sign, and the others pick from 0, 0.5, 1, 1.5, 2, 3, 4 and 6. That is multiplied
    by `2 ** (scale - 127)`, and a scale of 255 means NaN. `x` is then bfloat16 or float32, and the
    biases are bfloat16.
    """
    count = up_weight.shape[0]
    offsets, order, rows = sort_by_expert(in_range(ids, count, out_of_range), count)
    sorted_x = as_matrix(x)[order // max(ids.shape[-1], 1)]

    def layer(rows: Tensor, weight: Tensor, bias: Tensor | None, scales: Tensor | None) -> Tensor:
        if fp8:
            rows, weight = rounded_to_fp8(rows, ROW_BLOCK), rounded_to_fp8(weight, WEIGHT_BLOCK)
        return _sorted_linear(rows, offsets, weight, bias, scales)

    h = layer(sorted_x, up_weight, up_bias, up_scales)
    g = None if gate_weight is None else layer(sorted_x, gate_weight, gate_bias, gate_scales)
    h = activated(h, gate, activation, limit, up_offset, g).to(x.dtype)
    z = layer(h, down_weight, down_bias, down_scales).to(x.dtype)
    y = weighted_sum(z[rows.view(ids.shape)], weights)
    return (y if residual is None else y + residual).to(dtype or x.dtype)
