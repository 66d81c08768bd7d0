"""Plans for the experts' GEMMs.

With few tokens, each assignment is a GEMV that reads its expert's weights in place. With many, the
tokens are sorted by expert for a grouped GEMM.
"""

from contextlib import suppress
from dataclasses import replace

from torch import Tensor

from fusedk.lowering import ops
from fusedk.lowering.kernels import table
from fusedk.lowering.kernels.copies import as_matrix
from fusedk.lowering.kernels.epilogue import NO_EPILOGUE, Epilogue, activation_of
from fusedk.lowering.kernels.gemm import narrow, vendor
from fusedk.lowering.kernels.gemm.expert_choices import Choices, Chosen
from fusedk.lowering.kernels.gemm.formats import Layer, Weight, epilogue_of
from fusedk.lowering.kernels.gemm.gemv_layer import plan_chosen
from fusedk.lowering.kernels.gemm.groups import Groups
from fusedk.lowering.kernels.gemm.problem import FEW_ROWS, expanding_gemm_of, gemm_of
from fusedk.lowering.kernels.layouts import viewed_as_matrix
from fusedk.lowering.kernels.moe.routing import (
    Routes,
    plan_gather_rows,
    plan_scatter_rows,
    plan_sorting,
    route,
)
from fusedk.lowering.kernels.pointwise.quantise import Quantising, plan_pass
from fusedk.lowering.kernels.records import Launch, Reusable, Step, supported
from fusedk.lowering.kernels.table import Kernel, Stock, enter
from fusedk.lowering.ops.blocks import Scaled
from fusedk.lowering.ops.narrow_weights import NarrowWeight
from fusedk.lowering.ops.quantisation import ROW_BLOCK, WEIGHT_BLOCK
from fusedk.lowering.ops.scaled_layers import as_scaled
from fusedk.lowering.runtime.platform import Device, Unsupported

# With more rows for each expert than this, a loop over the vendor's GEMM is faster than ours,
# unless ours runs on warpgroups.
_MANY_ROWS = 128
_MOST_ROWS_TO_DEQUANTISE = 64  # With more, writing MXFP4 weights out for the warpgroups pays.
_ALWAYS_FEW = 8  # So few assignments are never sorted. Most models give a token no more.


def _first_layer(step: Step, prefix: str = "") -> Layer:
    weights = [Weight.of(step.arguments, prefix)]
    if step.arguments.get("gate_weight") is not None:
        weights.insert(0, Weight.of(step.arguments, "gate_"))
    if step["gate"] == "halves":
        weights = weights[0].unpacked("halves")
    interleaved = step["gate"] == "interleaved"
    gate = interleaved or len(weights) == 2, step["limit"], step["up_offset"]
    return Layer(weights, activation_of(step["activation"], step["x"].dtype, *gate), interleaved)


def _grouped(
    x: Tensor | Scaled,
    offsets: Tensor,
    layer: Layer,
    y: Tensor,
    device: Device,
    epilogue: Epilogue = NO_EPILOGUE,
    reusable: Reusable | None = None,
) -> list[Launch]:
    launches: list[Launch] = []
    groups = Groups("offsets", offsets, max(len(y) // (len(offsets) - 1), 1))
    rows = groups.expected_rows
    if isinstance(x, Tensor) and narrow.pays_to_expand(x, layer.weights, rows, device):
        gemm = expanding_gemm_of(x, layer, [y], epilogue, groups)
    else:
        dequantises = not device.architecture.tensor_cores or rows <= _MOST_ROWS_TO_DEQUANTISE
        gemm = gemm_of(x, layer, [y], launches, epilogue, groups, dequantises)
    gemm = gemm if reusable is None else replace(gemm, reusable=reusable)
    return [*launches, *table.plan(gemm, device)]


def plan_scaled_expert_linear(step: Step, device: Device) -> list[Launch]:
    scales = step["x_scales"].expand(len(step["x"]), -1)
    x, layer = as_scaled("x_scales", step["x"], scales), Layer([Weight.of(step.arguments)])
    epilogue = epilogue_of(step, None, len(step["weight"]))
    return _grouped(x, step["offsets"], layer, step.result, device, epilogue)


def _check_are_few(rows: int, layer: Layer) -> None:
    """Refuse unless so few rows share an expert that sorting them would not pay."""
    weight = layer.weights[0]
    most = len(weight.data) * (0.5 if weight.scales is None else 4)
    supported(rows <= max(most, _ALWAYS_FEW), "there are too many tokens")


def plan_expert_linear(step: Step, device: Device) -> list[Launch]:
    x, offsets, layer = step["x"], step["offsets"], _first_layer(step)
    supported(x.shape[1], "its tensors are empty")
    epilogue = epilogue_of(step, None, len(step["weight"]))
    try:
        _check_are_few(len(x), layer)
        chosen = Chosen("offsets", Choices(offsets[:, None], len(offsets) - 1))
        return [plan_chosen(x, layer, step.result, chosen, device, epilogue)]
    except Unsupported:
        return _grouped(x, offsets, layer, step.result, device, epilogue)


def _in_place(
    x: Tensor, choices: Choices, layers: list[Layer], ys: list[Tensor], device: Device
) -> list[Launch]:
    _check_are_few(choices.ids.numel(), layers[0])
    forms = [Chosen("ids", choices, sharers=choices.k), Chosen("ids", choices, follows=True)]
    return [plan_chosen(*given, device) for given in zip([x, *ys], layers, ys, forms, strict=False)]


def _in_fp8(
    x: Tensor, layer: Layer, launches: list[Launch], device: Device
) -> tuple[Scaled, Layer]:
    def quantised(x: Tensor, block: tuple[int, int]) -> Scaled:
        values, scales = ops.quantise.layout(ops.quantise.bind(x, block))
        launches.extend(plan_pass(x, Quantising(values, scales, block), device))
        return Scaled(values, scales, block=block)

    def weight(given: Weight) -> Weight:
        stored = quantised(given.data, WEIGHT_BLOCK)
        return Weight(NarrowWeight(stored.data, stored.scales), given.bias)

    return quantised(x, ROW_BLOCK), replace(layer, weights=list(map(weight, layer.weights)))


def _sorted(
    x: Tensor,
    choices: Choices,
    layers: list[Layer],
    ys: list[Tensor],
    device: Device,
    fp8: bool = False,
) -> tuple[list[Launch], Routes]:
    launches: list[Launch] = []
    routes = route(choices, launches)
    assert routes.offsets is not None
    rows = scattered = x.new_empty(choices.ids.numel(), x.shape[1])
    launches.append(plan_scatter_rows(x, routes, rows))
    schedules: Reusable = {}
    for layer, y in zip(layers, ys, strict=True):
        source, stored = _in_fp8(rows, layer, launches, device) if fp8 else (rows, layer)
        launches += _grouped(source, routes.offsets, stored, y, device, reusable=schedules)
        rows = y
    if launches[2].entry == "schedule_groups":
        with suppress(Unsupported):
            launches[:3] = [plan_sorting(x, routes, scattered, launches[2])]
    return launches, routes


def plan_experts(step: Step, device: Device) -> list[Launch]:
    copies: list[Launch] = []
    x, weights, y = (as_matrix(t, copies) for t in (step["x"], step["weights"], step.result))
    residual = None if step["residual"] is None else as_matrix(step["residual"], copies)
    ids = viewed_as_matrix(step["ids"], "the ids")
    choices = Choices(ids, len(step["up_weight"]), step["out_of_range"])
    layers = [_first_layer(step, "up_"), Layer([Weight.of(step.arguments, "down_")])]
    supported(x.shape[1] and layers[0].outputs, "its tensors are empty")
    ys = [x.new_empty(ids.numel(), layer.outputs) for layer in layers]
    shares_block = step["fp8"] and step["gate"] == "halves" and layers[0].outputs % WEIGHT_BLOCK[0]
    supported(not shares_block, "the gate and the up projection share a block of scales")
    try:
        supported(not step["fp8"], "only tiled products take fp8 rows")
        launches, routes = _in_place(x, choices, layers, ys, device), Routes(choices)
    except Unsupported:
        launches, routes = _sorted(x, choices, layers, ys, device, step["fp8"])
    # Early reads bypass L1, so with many tokens all warps would queue for the offsets' few lines.
    early = routes.rank is not None and launches[-1].waits_first and len(x) <= FEW_ROWS
    gather = plan_gather_rows(ys[1], routes, y, weights, residual, early_routes=early)
    return [*copies, *launches, gather]


def plan_chosen_linear(step: Step, device: Device) -> list[Launch]:
    copies: list[Launch] = []
    x, ids, layer = step["x"], step["ids"], Layer([Weight.of(step.arguments)])
    supported(x.shape[-1], "its tensors are empty")
    if not ids.ndim or x.shape[-2] > 1:  # Each assignment has a row of its own.
        x, ids = x.unsqueeze(-2), ids.unsqueeze(-1)
    x = as_matrix(x.expand(*ids.shape[:-1], 1, -1), copies)
    choices = Choices(viewed_as_matrix(ids, "the ids"), len(step["weight"]), "wrap")
    y = as_matrix(step.result, copies)
    try:
        return [*copies, *_in_place(x, choices, [layer], [y], device)]
    except Unsupported:
        launches, routes = _sorted(x, choices, [layer], [z := y.new_empty(y.shape)], device)
    singly = Choices(viewed_as_matrix(ids[..., None], "the ids"), choices.experts, "wrap")
    return [*copies, *launches, plan_gather_rows(z, Routes(singly, routes.offsets, routes.rank), y)]


def _first_weight(step: Step) -> Weight:
    return Weight.of(step.arguments, "up_" if step.op is ops.experts else "")


def _cost(step: Step, device: Device) -> float:
    costs = device.architecture.costs
    fits = device.architecture.wgmma and _first_weight(step).data.itemsize == 2
    return costs.wgmma_gemm if fits else costs.portable_gemm


def _cost_of_a_loop(step: Step, device: Device) -> float:
    """The cost of calling the vendor's GEMM for each expert."""
    weight = _first_weight(step).data
    rows = len(step["x"]) if step.op is ops.expert_linear else step["ids"].numel()
    # The vendor has no GEMM for stored weights that are narrower than the activations.
    suits = weight.dtype == step["x"].dtype and rows > _MANY_ROWS * len(weight)
    return device.architecture.costs.vendor_gemm if suits else device.architecture.costs.unfused


def _fp8_cost(step: Step, device: Device) -> float:
    costs = device.architecture.costs
    return costs.wgmma_gemm if device.architecture.wgmma else costs.portable_gemm


_LOOP = Stock(
    "the vendor's product is faster, but for few rows an expert or 16-bit ones on Hopper",
    _cost_of_a_loop,
)
enter([ops.experts], Kernel(plan_experts, _cost, anchors=True), _LOOP)
enter(
    [ops.expert_linear], Kernel(plan_expert_linear, _cost, anchors=True, takes_epilogue=True), _LOOP
)
enter([ops.chosen_linear], Kernel(plan_chosen_linear, _cost, anchors=True), _LOOP)
enter(
    [ops.scaled_expert_linear],
    Kernel(plan_scaled_expert_linear, _fp8_cost, anchors=True, takes_epilogue=True),
    Stock("fusedk's fp8 products are fast only on Hopper", vendor.cost),
)
