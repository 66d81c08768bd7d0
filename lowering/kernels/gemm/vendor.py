"""The vendor's GEMM library: its costs in the kernel table, and its calls within a list."""

from dataclasses import replace

import torch
from torch import Tensor

from fusedk.lowering import ops
from fusedk.lowering.expression.ir import Expression, inputs
from fusedk.lowering.kernels.gemm.formats import layer_of
from fusedk.lowering.kernels.records import Step, supported
from fusedk.lowering.runtime.platform import Device
from fusedk.lowering.shapes import axis_order

LARGE_AND_PLAIN = "a large plain product stays with the vendor"
# Up to so many multiplications a GEMM takes about as long as a launch, so it stays in its list.
SMALL = 2**25


def cost(problem: object, device: Device) -> float:
    return device.architecture.costs.vendor_gemm


def cost_if_large(multiplications: int, device: Device) -> float:
    """The vendor's cost. Where nothing is timed, it competes only for large GEMMs."""
    supported(multiplications > SMALL, "the product is small")
    return device.architecture.costs.vendor_gemm


def can_multiply(step: Step) -> bool:
    """Whether the vendor's GEMM takes a layer's weights as they are."""
    if step.op not in (ops.linear, ops.gated_linear):
        return False
    given = (x for name, x in step.operands.items() if name.endswith(("weight", "bias")))
    return all(x.dtype == step["x"].dtype for x in given)


def steps_for(layer: Step) -> list[Step]:
    """The layer as calls of the vendor's GEMM, and one pointwise step for what follows them."""
    x, y = layer["x"], layer.result
    prefixes = ("gate_", "up_") if layer.op is ops.gated_linear else ("",)
    residuals = [] if layer.arguments.get("residual") is None else [layer["residual"]]
    if not (layer["activation"] or residuals):
        return [replace(layer, whole=layer, is_stock=True)]

    def product(prefix: str) -> Step:
        arguments = ops.linear.bind(x, layer[f"{prefix}weight"], layer[f"{prefix}bias"])
        return Step(ops.linear, arguments, ops.linear.layout(arguments), whole=layer, is_stock=True)

    products, activate = list(map(product, prefixes)), layer_of(layer).activation
    terms = inputs(len(products) + len(residuals))
    activated = activate(*terms[: len(products)])
    total = activated.rounded_to(x.dtype) + terms[-1] if residuals else activated
    operands = [*(step.result for step in products), *residuals]
    expression = Expression.of(total, len(terms)).serialised()
    arguments = ops.map_expression.bind(expression, operands, y.dtype, list(axis_order(y)))
    last = Step(ops.map_expression, arguments, y, stores_slice=layer.stores_slice, whole=layer)
    return [*products, last]


def multiply_into(y: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None) -> None:
    rows, out = x.reshape(-1, x.shape[-1]), y.view(-1, len(weight))
    if bias is None:
        torch.mm(rows, weight.t(), out=out)
    else:
        torch.addmm(bias, rows, weight.t(), out=out)
