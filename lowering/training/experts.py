"""The experts' gradients, on grouped GEMMs over rows that are padded with zeros."""

from typing import Any, NamedTuple

from torch import Tensor

from fusedk.lowering import ops
from fusedk.lowering.kernels.records import supported
from fusedk.lowering.ops.definition import Arguments
from fusedk.lowering.ops.gates import GATE_OPTIONS
from fusedk.lowering.ops.padded_routes import picked
from fusedk.lowering.shapes import as_matrix
from fusedk.lowering.training.formula import FormulaCall


class Padding(NamedTuple):
    """The results of `pad_routes`."""

    offsets: Tensor
    lengths: Tensor
    rows: Tensor
    tokens: Tensor
    assignments: Tensor


def check(arguments: Arguments) -> None:
    dtypes = {arguments[name].dtype for name in ("x", "up_weight", "down_weight")}
    supported(
        len(dtypes) == 1 and not arguments["fp8"], "fusedk has no gradient for narrow experts"
    )
    supported(arguments["ids"].numel() > 0, "its tensors are empty")


def forward(call: FormulaCall) -> tuple[Tensor, ...]:
    routes = as_matrix(call["ids"]), call["up_weight"].shape[0], call["out_of_range"]
    padding = Padding(*call.run(ops.pad_routes, *routes))

    def layer(name: str, rows: Tensor) -> Any:
        weight, bias = call[f"{name}_weight"], call[f"{name}_bias"]
        return call.run(ops.expert_linear, rows, padding.offsets, weight, bias)

    x = call.run(ops.sum_picked_rows, as_matrix(call["x"]), padding.tokens)
    products = [layer(name, x) for name in ("up", "gate") if call[f"{name}_weight"] is not None]
    hidden = call.run(ops.apply_gate, *products, **{name: call[name] for name in GATE_OPTIONS})
    z = layer("down", hidden)
    residual = None if call["residual"] is None else as_matrix(call["residual"])
    weights = as_matrix(call["weights"])
    y = call.run(ops.sum_picked_rows, z, padding.rows, weights, residual, call["dtype"])
    return y.view(*call["x"].shape[:-1], y.shape[1]), x, hidden, z, *padding, *products


def backward(
    call: FormulaCall, incoming: Tensor, x: Tensor, hidden: Tensor, z: Tensor, *kept: Tensor
) -> dict[str, Tensor]:
    padding, products = Padding(*kept[:5]), kept[5:]
    lengths, weights, found = padding.lengths, call["weights"], {"residual": incoming}

    def parameter_gradients(name: str, rows: Tensor, of_result: Tensor) -> None:
        if f"{name}_weight" in call.wanted:  # Laid out as the weight is, or autograd would copy it.
            transposed = call[f"{name}_weight"].stride(-1) != 1
            pair = (rows, of_result) if transposed else (of_result, rows)
            product = call.run(ops.group_products, *pair, lengths)
            found[f"{name}_weight"] = product.mT if transposed else product
        if f"{name}_bias" in call.wanted:
            ones = rows.new_ones(rows.shape[0], 8)  # The narrowest that TMA reads.
            found[f"{name}_bias"] = call.run(ops.group_products, of_result, ones, lengths)[..., 0]

    def input_gradient(name: str, of_result: Tensor) -> Any:
        return call.run(ops.expert_linear, of_result, padding.offsets, call[f"{name}_weight"].mT)

    of_y = as_matrix(incoming)
    if "weights" in call.wanted:
        of_weights = (picked(z, padding.rows) * of_y.float()[:, None]).sum(-1)
        found["weights"] = of_weights.to(weights.dtype).view(weights.shape)
    shares = call.run(ops.sum_picked_rows, weights.reshape(-1, 1), padding.assignments)
    of_z = call.run(ops.sum_picked_rows, of_y, padding.tokens, shares, None, x.dtype)
    parameter_gradients("down", hidden, of_z)
    gate = {name: call[name] for name in GATE_OPTIONS}
    of_products = call.run(ops.gate_gradients, input_gradient("down", of_z), *products, **gate)
    layers = list(zip(("up", "gate"), of_products[: len(products)], strict=False))
    for name, of_product in layers:
        parameter_gradients(name, x, of_product)
    if "x" in call.wanted:
        of_x = None
        for layer in layers:
            of_x = call.run(ops.sum_picked_rows, input_gradient(*layer), padding.rows, None, of_x)
            found["x"] = of_x.view(call["x"].shape)
    return found
