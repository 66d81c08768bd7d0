"""Gated activations such as SwiGLU, and the ops in which their gradients are written."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fusedk.lowering.checks import expect, expect_choice, expect_rows, expect_tensor
from fusedk.lowering.ops.definition import op
from fusedk.lowering.ops.products import ACTIVATIONS, gated_linear, linear

# Where one weight has its gate's rows: in the first half, or at the even places.
GATES = (None, "halves", "interleaved")
GATE_OPTIONS = ("gate", "activation", "limit", "up_offset")

aten = torch.ops.aten
# Each activation's backward pass, as a function of its result's gradient and its input.
_BACKWARD: dict[str | None, Callable[[Tensor, Tensor], Tensor]] = {
    None: lambda incoming, _: incoming,
    "relu": lambda incoming, x: incoming.where(~(x <= 0), 0),
    "relu_squared": lambda incoming, x: incoming * 2 * x.relu(),
    "silu": aten.silu_backward,
    "gelu": aten.gelu_backward,
    "gelu_tanh": lambda incoming, x: aten.gelu_backward(incoming, x, approximate="tanh"),
    "gelu_sigmoid": lambda incoming, x: aten.silu_backward(incoming, 1.702 * x),
    "sigmoid": lambda incoming, x: aten.sigmoid_backward(incoming, x.sigmoid()),
    "tanh": lambda incoming, x: aten.tanh_backward(incoming, x.tanh()),
}


def gated_width(
    rows: Any,
    gate: str | None,
    activation: str | None,
    limit: float | None,
    up_offset: float,
    separate: bool = False,
) -> Any:
    """Check a gate's options, and return the number of channels that it leaves."""
    expect_choice("gate", gate, GATES)
    expect_choice("activation", activation, ACTIVATIONS)
    expect(not (gate and separate), "gate says that one weight is packed, but gate_weight is given")
    expect(not gate or rows % 2 == 0, f"a packed gate needs an even number of rows, not {rows}")
    expect(gate or separate or (limit is None and not up_offset), "a limit or offset needs a gate")
    expect(limit is None or limit >= 0, f"limit is {limit}, expected 0 or more")
    return rows // 2 if gate else rows


def split_gate(packed: Tensor, gate: str, axis: int) -> tuple[Tensor, ...]:
    """Split a packed weight or result into the gate's part and the up projection's."""
    axis %= packed.ndim
    half = packed.shape[axis] // 2
    if gate == "halves":
        return packed.narrow(axis, 0, half), packed.narrow(axis, half, half)
    return torch.unflatten(packed, axis, (half, 2)).unbind(axis + 1)


def activated(
    h: Tensor,
    gate: str | None,
    activation: str | None,
    limit: float | None,
    up_offset: float,
    separate_gate: Tensor | None = None,
) -> Tensor:
    """Compute `activation(gate) * up`, or only the activation where there is no gate."""
    g, up = split_gate(h, gate, -1) if gate else (separate_gate, h)
    if g is None:
        return ACTIVATIONS[activation](h)
    if limit is not None:
        g, up = g.clamp(max=limit), up.clamp(-limit, limit)
    return ACTIVATIONS[activation](g) * (up + up_offset if up_offset else up)


def _gate_layout(h: Tensor, separate_gate: Tensor | None, **options: Any) -> Tensor:
    expect_rows("h", h)
    expect_tensor("separate_gate", separate_gate, h.shape, [h.dtype])
    width = gated_width(h.shape[-1], **options, separate=separate_gate is not None)
    return h.new_empty(*h.shape[:-1], width)


@op(_gate_layout)
def apply_gate(
    h: Tensor,
    separate_gate: Tensor | None = None,
    activation: str | None = None,
    gate: str | None = None,
    limit: float | None = None,
    up_offset: float = 0.0,
) -> Tensor:
    """Apply the gate of `expert_linear`, or only its activation, to a GEMM's result `h`."""
    g = None if separate_gate is None else separate_gate.float()
    return activated(h.float(), gate, activation, limit, up_offset, g).to(h.dtype)


def _gate_gradients_layout(incoming: Tensor, h: Tensor, **given: Any) -> tuple[Tensor, Tensor]:
    expect_tensor("incoming", incoming, _gate_layout(h, **given).shape, [h.dtype])
    return h.new_empty(h.shape), h.new_empty(0 if given["separate_gate"] is None else h.shape)


@op(_gate_gradients_layout)
def gate_gradients(
    incoming: Tensor,
    h: Tensor,
    separate_gate: Tensor | None = None,
    activation: str | None = None,
    gate: str | None = None,
    limit: float | None = None,
    up_offset: float = 0.0,
) -> tuple[Tensor, Tensor]:
    """The gradients of `apply_gate`, for `h` and for the separate gate if there is one."""
    incoming, nothing = incoming.float(), h.new_empty(0)
    g, up = split_gate(h, gate, -1) if gate else (separate_gate, h)
    if g is None:
        return _BACKWARD[activation](incoming, h.float()).to(h.dtype), nothing
    g, up, most = g.float(), up.float(), torch.inf if limit is None else limit
    of_g = _BACKWARD[activation](incoming * (up.clamp(-most, most) + up_offset), g.clamp(max=most))
    of_up = incoming * ACTIVATIONS[activation](g.clamp(max=most))
    if limit is not None:
        of_g, of_up = of_g.where(g <= limit, 0), of_up.where(up.abs() <= limit, 0)
    if not gate:
        return of_up.to(h.dtype), of_g.to(h.dtype)
    packed = torch.stack((of_g, of_up), -2 if gate == "halves" else -1).flatten(-2)
    return packed.to(h.dtype), nothing


def _kept_layout(**given: Any) -> tuple[Tensor, ...]:
    y = gated_linear.layout(given)
    return y, torch.empty_like(y), torch.empty_like(y)


@op(_kept_layout)
def gated_linear_for_backward(
    x: Tensor,
    gate_weight: Tensor,
    up_weight: Tensor,
    gate_bias: Tensor | None = None,
    up_bias: Tensor | None = None,
    activation: str = "silu",
) -> tuple[Tensor, Tensor, Tensor]:
    """`gated_linear`, and the results of its up projection and its gate."""
    up, gate = linear.reference(x, up_weight, up_bias), linear.reference(x, gate_weight, gate_bias)
    return apply_gate.reference(up, gate, activation), up, gate


def _through_layout(
    incoming: Tensor, weight: Tensor, up: Tensor, gate: Tensor, activation: str
) -> tuple[Tensor, ...]:
    expect_tensor("weight", weight, ["outputs", up.shape[-1]], [up.dtype])
    expect_tensor("incoming", incoming, [*up.shape[:-1], weight.shape[0]], [up.dtype])
    y = apply_gate.layout(apply_gate.bind(up, gate, activation))
    return torch.empty_like(y), torch.empty_like(y), y


@op(_through_layout)
def gradients_through_gate(
    incoming: Tensor, weight: Tensor, up: Tensor, gate: Tensor, activation: str
) -> tuple[Tensor, Tensor, Tensor]:
    """Backpropagate through a down projection and its gate. Also recompute the gate's result."""
    of_up, of_gate = gate_gradients.reference(incoming @ weight, up, gate, activation)
    return of_up, of_gate, apply_gate.reference(up, gate, activation)
