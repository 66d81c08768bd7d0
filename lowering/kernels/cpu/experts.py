"""Plans for the experts' layers of cpu/experts.h, and for the weighted sum of their results."""

import math
from typing import Any

import torch
from torch import Tensor

from fusedk.lowering import ops
from fusedk.lowering.kernels.cpu.gemv import (
    FEW_TOKENS,
    activation_code,
    output_blocking,
    staged_tokens,
)
from fusedk.lowering.kernels.cpu.operands import (
    launch,
    launch_over_rows,
    rows_of,
)
from fusedk.lowering.kernels.cpu.weights import check_one_format, weight_params
from fusedk.lowering.kernels.gemm.formats import Weight
from fusedk.lowering.kernels.records import Launch, Step, supported
from fusedk.lowering.kernels.table import Kernel, Stock, enter, on_cpus
from fusedk.lowering.ops.routing import OUT_OF_RANGE
from fusedk.lowering.runtime.platform import Device
from fusedk.lowering.shapes import ceil_div


def _expert_params(weight: Weight | None) -> dict[str, Any]:
    parts = (None,) * 3 if weight is None else (weight.data, weight.bias, weight.scales)
    strides = [0 if x is None else x.stride(0) for x in parts]
    return {"weight": weight_params(weight), "strides": strides}


def _plan_layer(
    x: Tensor,
    ids: Tensor,
    y: Tensor,
    outside: str,
    weights: list[Weight],
    options: dict[str, Any],
) -> Launch:
    """Plan an expert layer. It has one weight, or a gate's and an up projection's."""
    check_one_format(weights)
    experts, depth, outputs = len(weights[0].data), x.shape[-1], y.shape[-1]
    supported(depth and y.numel(), "its tensors are empty")
    block, most_outputs = output_blocking(ceil_div(ids.numel(), experts), weights)
    limit = options.get("limit")
    params = rows_of(y=y, x=x.expand(*ids.shape, -1), ids=ids[..., None]) | {
        "range": [experts, OUT_OF_RANGE.index(outside)],
        "weights": list(map(_expert_params, [*weights, None][:2])),
        "interleaved": options.get("gate") == "interleaved",
        "activation": activation_code(options.get("activation")),
        "limit": math.inf if limit is None else float(limit),
        "up_offset": float(options.get("up_offset", 0)),
        "sizes": [depth, outputs, staged_tokens(ids.numel(), depth), block, most_outputs],
    }
    groups = min(ids.numel(), experts + (outside == "skip"))
    return launch("expert_rows", params, groups * ceil_div(outputs, block))


def plan_chosen_linear(step: Step, device: Device) -> list[Launch]:
    return [
        _plan_layer(step["x"], step["ids"], step.result, "wrap", [Weight.of(step.arguments)], {})
    ]


def plan_experts(step: Step, device: Device) -> list[Launch]:
    supported(not step["fp8"], "the CPU has no fp8 products")
    x, ids, outside, y = step["x"], step["ids"], step["out_of_range"], step.result
    parts = [Weight.of(step.arguments, "up_")]
    if step["gate_weight"] is not None:
        parts.insert(0, Weight.of(step.arguments, "gate_"))
    elif step["gate"] == "halves":
        parts = parts[0].unpacked("halves")
    widths = (step["up_weight"].shape[1] // (2 if step["gate"] else 1), y.shape[-1])
    hidden, z = (x.new_empty(*ids.shape, width, dtype=torch.float32) for width in widths)
    layers = [
        _plan_layer(x.unsqueeze(-2), ids, hidden, outside, parts, step.arguments),
        _plan_layer(hidden, ids, z, outside, [Weight.of(step.arguments, "down_")], {}),
    ]
    rows = rows_of(y=y, z=z.flatten(-2), weights=step["weights"], residual=step["residual"])
    sizes = {"width": y.shape[-1], "k": ids.shape[-1]}
    return [*layers, launch_over_rows("combine_rows", rows, math.prod(sizes.values()), sizes)]


def _stock_cost(step: Step, device: Device) -> float:
    weight = step["up_weight" if step.op is ops.experts else "weight"]
    supported(step["ids"].numel() > FEW_TOKENS * len(weight), "an expert has few rows")
    supported(weight.dtype == step["x"].dtype, "the weights would be converted on every call")
    return device.architecture.costs.best


_STOCK = Stock("torch's product is faster for many rows an expert", _stock_cost, on_cpus)
enter([ops.experts], Kernel(plan_experts, runs_on=on_cpus, anchors=True), _STOCK)
enter([ops.chosen_linear], Kernel(plan_chosen_linear, runs_on=on_cpus, anchors=True), _STOCK)
