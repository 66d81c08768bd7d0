"""What the gradient formulas of norms, gates and experts are written in."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fusedk.lowering.checks import expect, expect_rows, expect_tensor
from fusedk.lowering.ops.definition import op
from fusedk.lowering.ops.grouped import k_grouped_gemm
from fusedk.lowering.ops.mixture import activated, after_gate, unpacked
from fusedk.lowering.ops.products import ACTIVATIONS, gated_linear, linear

aten = torch.ops.aten
# From the result's gradient and the argument, to the argument's gradient.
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


def _gate_layout(h: Tensor, separate_gate: Tensor | None, **options: Any) -> Tensor:
    expect_rows("h", h)
    expect_tensor("separate_gate", separate_gate, h.shape, [h.dtype])
    width = after_gate(h.shape[-1], **options, separate=separate_gate is not None)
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
    """What follows the GEMM's result `h` in `expert_linear`. With no gate, only the activation."""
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
    g, up = unpacked(h, gate, -1) if gate else (separate_gate, h)
    if g is None:
        return _BACKWARD[activation](incoming, h.float()).to(h.dtype), nothing
    g, up, most = g.float(), up.float(), torch.inf if limit is None else limit
    of_g = _BACKWARD[activation](incoming * (up.clamp(-most, most) + up_offset), g.clamp(max=most))
    of_up = incoming * ACTIVATIONS[activation](g.clamp(max=most))
    if limit is not None:
        of_g, of_up = of_g.where(g <= limit, 0), of_up.where(up.abs() <= limit, 0)
    if not gate:
        return of_up.to(h.dtype), of_g.to(h.dtype)
    return torch.stack((of_g, of_up), -2 if gate == "halves" else -1).flatten(-2).to(
        h.dtype
    ), nothing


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
    """The gradients of `linear(y, weight)` for `up` and `gate`, and `y`, their `apply_gate`."""
    of_up, of_gate = gate_gradients.reference(incoming @ weight, up, gate, activation)
    return of_up, of_gate, apply_gate.reference(up, gate, activation)


def _norm_gradient_layout(
    incoming: Tensor, x: Tensor, weight: Tensor | None = None, **_: Any
) -> Tensor:
    expect_rows("x", x)
    expect_tensor("incoming", incoming, x.shape)
    expect_tensor("weight", weight, x.shape[-1:])
    return x.new_empty(x.shape)


def _normalised(x: Tensor, eps: float, centred: bool) -> tuple[Tensor, Tensor]:
    """The rows before any weight, and what they were scaled by."""
    rows = x.float()
    rows = rows - rows.mean(-1, keepdim=True) if centred else rows
    scale = torch.rsqrt(rows.square().mean(-1, keepdim=True) + eps)
    return rows * scale, scale


@op(_norm_gradient_layout)
def norm_gradient(
    incoming: Tensor,
    x: Tensor,
    eps: float,
    centred: bool,
    weight: Tensor | None = None,
    weight_offset: float = 0.0,
) -> Tensor:
    """The gradient of `rms_norm`, or if `centred` of `layer_norm`, for `x`."""
    (rows, scale), incoming = _normalised(x, eps, centred), incoming.float()
    weighted = incoming if weight is None else incoming * (weight.float() + weight_offset)
    of_x = weighted - rows * (weighted * rows).mean(-1, keepdim=True)
    of_x = of_x - weighted.mean(-1, keepdim=True) if centred else of_x
    return (of_x * scale).to(x.dtype)


def _weight_gradients_layout(
    incoming: Tensor, x: Tensor, of_bias: bool, dtype: torch.dtype, **_: Any
) -> tuple[Tensor, Tensor]:
    width = _norm_gradient_layout(incoming, x).shape[-1]
    return x.new_empty(width, dtype=dtype), x.new_empty(width if of_bias else 0, dtype=dtype)


@op(_weight_gradients_layout)
def norm_weight_gradients(
    incoming: Tensor, x: Tensor, eps: float, centred: bool, of_bias: bool, dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    """The gradients of a norm's weight and bias. Without `of_bias`, the second is empty."""
    terms = incoming.float() * _normalised(x, eps, centred)[0], incoming.float()
    of_weight, sums = (t.sum_to_size(x.shape[-1]).to(dtype, copy=True) for t in terms)
    return of_weight, sums if of_bias else sums.new_empty(0)


def _group_products_layout(a: Tensor, b: Tensor, lengths: Tensor) -> Tensor:
    expect_tensor("a", a, ["k", "m"])
    expect_tensor("b", b, [a.shape[0], "n"], [a.dtype])
    expect_tensor("lengths", lengths, ["groups"], [torch.int32])
    expect(lengths.shape[0] > 0, "there are no groups")
    return a.new_empty(lengths.shape[0], a.shape[1], b.shape[1])


@op(_group_products_layout, traceable=False)
def group_products(a: Tensor, b: Tensor, lengths: Tensor) -> Tensor:
    """`k_grouped_gemm`, in the operands' dtype: the gradient of the experts' weights."""
    out = _group_products_layout(a, b, lengths)
    k_grouped_gemm.reference(a, b, out, lengths)
    return out
