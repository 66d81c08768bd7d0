"""The gradients of linear layers, which save their GEMMs' results before the activation or gate."""

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true

from fusedk.lowering import ops
from fusedk.lowering.expression.derivative import gradient
from fusedk.lowering.expression.ir import IDENTITY, Expression
from fusedk.lowering.kernels.epilogue import activation_of
from fusedk.lowering.kernels.records import supported
from fusedk.lowering.ops.definition import Arguments
from fusedk.lowering.shapes import as_matrix
from fusedk.lowering.training.formula import FormulaCall


def check(arguments: Arguments) -> None:
    dtypes = {x.dtype for x in arguments.values() if isinstance(x, Tensor)}
    dtypes |= {x for x in arguments.values() if isinstance(x, torch.dtype)}
    supported(len(dtypes) == 1, "fusedk has no gradient for a layer of several dtypes")


def _parameter_gradients(
    call: FormulaCall, prefix: str, x: Tensor, incoming: Tensor, found: dict[str, Tensor]
) -> None:
    """Add to `found` the gradients of the weight and bias of the layer whose input is `x`."""
    x, incoming = as_matrix(x), as_matrix(incoming)
    if prefix + "weight" in call.wanted:  # Laid out as the weight is, or autograd would copy it.
        if statically_known_true(call[prefix + "weight"].stride(1) == 1):
            found[prefix + "weight"] = call.run(ops.linear, incoming.T, x.T)
        else:
            found[prefix + "weight"] = call.run(ops.linear, x.T, incoming.T).T
    if prefix + "bias" in call.wanted:
        found[prefix + "bias"] = sum_of_rows(call, incoming)


def sum_of_rows(call: FormulaCall, x: Tensor) -> Tensor:
    total = (IDENTITY.serialised(), [as_matrix(x)], x.dtype, "sum", [0], False)
    return call.run(ops.reduce_expression, *total)  # type: ignore[no-any-return]


def _mapped(call: FormulaCall, expression: Expression, *operands: Tensor) -> Tensor:
    """Apply a pointwise expression. In a launch list it becomes an operand's GEMM's epilogue."""
    h, text = operands[0], expression.serialised()
    y: Tensor = call.run(ops.map_expression, text, list(operands), h.dtype, list(range(h.ndim)))
    return y


def _of_first_layers(call: FormulaCall, incoming: dict[str, Tensor]) -> dict[str, Tensor]:
    """The gradients of the layers that read `x`, from those of their results by prefix."""
    found: dict[str, Tensor] = {}
    for prefix, of_result in incoming.items():
        _parameter_gradients(call, prefix, call["x"], of_result, found)
        if "x" in call.wanted:
            weight = call[prefix + "weight"].T
            found["x"] = call.run(ops.linear, of_result, weight, residual=found.get("x"))
    return found


def forward(call: FormulaCall) -> tuple[Tensor, ...]:
    if call["activation"] is None:
        return (call.run(ops.linear, **call.arguments),)
    h = call.run(ops.linear, call["x"], call["weight"], call["bias"])
    y = _mapped(call, activation_of(call["activation"], h.dtype), h)
    return y if call["residual"] is None else y + call["residual"], h


def backward(call: FormulaCall, incoming: Tensor, h: Tensor | None = None) -> dict[str, Tensor]:
    of_h = incoming
    if h is not None:
        of_h = _mapped(call, gradient(activation_of(call["activation"], h.dtype), 0), h, incoming)
    return {"residual": incoming, **_of_first_layers(call, {"": of_h})}


def gated_forward(call: FormulaCall) -> tuple[Tensor, ...]:
    given = (call[name] for name in ops.gated_linear.__signature__.parameters)
    return tuple(call.run(ops.gated_linear_for_backward, *given))


def gated_backward(
    call: FormulaCall, incoming: Tensor, up: Tensor, gate: Tensor
) -> dict[str, Tensor]:
    of_up, of_gate = call.run(ops.gate_gradients, incoming, up, gate, call["activation"])
    return _of_first_layers(call, {"up_": of_up, "gate_": of_gate})


def mlp_forward(call: FormulaCall) -> tuple[Tensor, ...]:
    """Run the MLP and save both GEMMs' results, from which backward recomputes the gate's."""
    hidden, *products = gated_forward(call)
    down = (call["down_weight"], call["down_bias"], None, call["residual"])
    return call.run(ops.linear, hidden, *down), *products


def mlp_backward(
    call: FormulaCall, incoming: Tensor, up: Tensor, gate: Tensor
) -> dict[str, Tensor]:
    of_up, of_gate, hidden = call.run(
        ops.gradients_through_gate, incoming, call["down_weight"], up, gate, call["activation"]
    )
    found = {"residual": incoming}
    _parameter_gradients(call, "down_", hidden, incoming, found)
    return found | _of_first_layers(call, {"up_": of_up, "gate_": of_gate})
