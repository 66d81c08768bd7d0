"""Plans for cpu/experts.h and cpu/routing.h."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fusedk.lowering import ops
from fusedk.lowering.kernels.cpu.gemv import (
    FEW_TOKENS,
    activation_code,
    output_blocking,
    staged_tokens,
    weight_params,
)
from fusedk.lowering.kernels.cpu.operands import launch, launch_over_rows, row_of, rows_of
from fusedk.lowering.kernels.layouts import ceil_div
from fusedk.lowering.kernels.records import Launch, Step, supported
from fusedk.lowering.kernels.table import Kernel, Stock, enter, on_cpus
from fusedk.lowering.ops.mixture import unpacked
from fusedk.lowering.ops.routing import OUT_OF_RANGE
from fusedk.lowering.runtime.platform import Device


class _Weights(NamedTuple):
    weight: Tensor | None = None
    bias: Tensor | None = None
    scales: Tensor | None = None

    def halves(self) -> list["_Weights"]:
        parts = ((None, None) if x is None else unpacked(x, "halves", 1) for x in self)
        return [_Weights(*half) for half in zip(*parts, strict=True)]

    def params(self) -> dict[str, Any]:
        weight, bias, scales = self
        if weight is not None and scales is not None:
            dense = weight[0, 0].is_contiguous() and scales[0, 0].is_contiguous()
            supported(dense, "the rows of the MXFP4 weight are strided")
            weight = weight.flatten(2)
        return {
            "weight": weight_params(weight, bias),
            "strides": [0 if x is None else x.stride(0) for x in (weight, bias)],
            "scales": row_of(scales),
            "scale_strides": (0, 0) if scales is None else scales.stride()[:2],
        }


def _weights(step: Step, prefix: str) -> _Weights:
    return _Weights(*(step.arguments.get(prefix + name) for name in _Weights._fields))


def _plan_layer(
    x: Tensor,
    ids: Tensor,
    y: Tensor,
    outside: str,
    parts: list[_Weights],
    options: dict[str, Any],
) -> Launch:
    """Plan an expert layer. `parts` are its weights, or a gate's and an up projection's."""
    weights = [part.weight for part in parts if part.weight is not None]
    experts, depth, outputs = len(weights[0]), x.shape[-1], y.shape[-1]
    supported(depth and y.numel(), "its tensors are empty")
    block, most_outputs = output_blocking(ceil_div(ids.numel(), experts), weights)
    limit = options.get("limit")
    params = rows_of(y=y, x=x.expand(*ids.shape, -1), ids=ids[..., None]) | {
        "range": [experts, OUT_OF_RANGE.index(outside)],
        "weights": [part.params() for part in [*parts, _Weights()][:2]],
        "interleaved": options.get("gate") == "interleaved",
        "activation": activation_code(options.get("activation")),
        "limit": math.inf if limit is None else float(limit),
        "up_offset": float(options.get("up_offset", 0)),
        "sizes": [depth, outputs, staged_tokens(ids.numel(), depth), block, most_outputs],
    }
    groups = min(ids.numel(), experts + (outside == "skip"))
    return launch("expert_rows", params, groups * ceil_div(outputs, block))


def plan_chosen_linear(step: Step, device: Device) -> list[Launch]:
    return [_plan_layer(step["x"], step["ids"], step.result, "wrap", [_weights(step, "")], {})]


def plan_experts(step: Step, device: Device) -> list[Launch]:
    supported(not step["fp8"], "the CPU has no fp8 products")
    x, ids, outside, y = step["x"], step["ids"], step["out_of_range"], step.result
    parts = [_weights(step, "up_")]
    if step["gate_weight"] is not None:
        parts.insert(0, _weights(step, "gate_"))
    elif step["gate"] == "halves":
        parts = parts[0].halves()
    widths = (step["up_weight"].shape[1] // (2 if step["gate"] else 1), y.shape[-1])
    hidden, z = (x.new_empty(*ids.shape, width, dtype=torch.float32) for width in widths)
    layers = [
        _plan_layer(x.unsqueeze(-2), ids, hidden, outside, parts, step.arguments),
        _plan_layer(hidden, ids, z, outside, [_weights(step, "down_")], {}),
    ]
    rows = rows_of(y=y, z=z.flatten(-2), weights=step["weights"], residual=step["residual"])
    sizes = {"width": y.shape[-1], "k": ids.shape[-1]}
    return [*layers, launch_over_rows("combine_rows", rows, math.prod(sizes.values()), sizes)]


def plan_top_k(step: Step, device: Device) -> list[Launch]:
    weights, ids = step.results
    width = step["scores"].shape[-1]
    rows = rows_of(scores=step["scores"], weights=weights, ids=ids)
    params = {"width": width, "k": step["k"], "normalise": step["normalise"]}
    return [launch_over_rows("top_k", rows, width, params)]


def _stock_cost(step: Step, device: Device) -> float:
    weight = step["up_weight" if step.op is ops.experts else "weight"]
    supported(step["ids"].numel() > FEW_TOKENS * len(weight), "an expert has few rows")
    supported(weight.dtype == step["x"].dtype, "the weights would be converted on every call")
    return device.architecture.costs.best


_STOCK = Stock("torch's product is faster for many rows an expert", _stock_cost, on_cpus)
enter([ops.experts], Kernel(plan_experts, runs_on=on_cpus, anchors=True), _STOCK)
enter([ops.chosen_linear], Kernel(plan_chosen_linear, runs_on=on_cpus, anchors=True), _STOCK)
enter([ops.top_k_routing], Kernel(plan_top_k, runs_on=on_cpus))
