"""Second and forward-mode derivatives are right, or are refused."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch.autograd import forward_ad

from fusedk import ops
from support.formulas import attention, gated_mlp, rmsnorm, rotary
from support.tables import each
from support.tensors import F64

SCORES = {
    "attention": lambda x, w: attention(x, w, x),
    "layers": lambda x, w: gated_mlp(rmsnorm(rotary(x, w, w), w[0, 0, 0]), *[w[0, 0]] * 3),
    "loss": lambda x, w: F.cross_entropy(F.linear(x[0, 0], w[0, 0]), x[0, 0].argmax(-1)),
}


@each(**SCORES)
def test_a_penalty_inside_the_graph(t, row):
    def f(x, w):
        (slope,) = torch.autograd.grad(row(x, w).square().sum(), x, create_graph=True)
        return torch.autograd.grad(slope.square().sum(), w)[0].detach()

    t.precise = F64
    with torch._dynamo.config.patch(trace_autograd_ops=True):
        t.run(f, *t.randns(2, 1, 2, 16, 16, grad=True))


@each(loss=SCORES["loss"], computed=lambda x, w: (x + w).exp() + 1)
def test_a_penalty_outside_the_graph_is_refused(t, row):
    """Neither backward pass reads a tensor that needs a gradient."""
    x, w = t.randns(2, 1, 2, 16, 16, grad=True)
    total = t.call(row, x, w).sum()
    (slope,) = torch.autograd.grad(total, x, create_graph=True)
    torch.testing.assert_close(slope, torch.autograd.grad(row(x, w).sum(), x)[0])
    with pytest.raises(RuntimeError, match="double backward"):
        torch.autograd.grad(total + slope.square().sum(), w)


def test_a_penalty_of_an_op_that_is_called_directly(t):
    def penalty_gradient(attend):
        (slope,) = torch.autograd.grad(attend(q, k, v).square().sum(), q, create_graph=True)
        return torch.autograd.grad(slope.square().sum(), k)

    q, k, v = t.randns(3, 1, 2, 16, 16, grad=True)
    got, wanted = map(penalty_gradient, (ops.attention, attention))
    torch.testing.assert_close(got, wanted, atol=1e-3, rtol=1e-3)


def test_forward_mode_through_a_function_that_was_compiled_without_it(t):
    def f(x):
        return F.linear(x, w).sin()

    x, direction, w = *t.randns(2, 2, 32), t.randn(32, 32)
    t.call(f, x, fullgraph=False)
    with forward_ad.dual_level():
        dual = forward_ad.make_dual(x, direction)
        results = t.call(f, dual), ops.linear(dual, w).sin(), f(dual)
        compiled, direct, eager = (forward_ad.unpack_dual(y).tangent for y in results)
    torch.testing.assert_close([compiled, direct], [eager, eager])


@pytest.mark.parametrize(
    "extreme",
    [
        lambda y: y.amax(-1),
        lambda y: y.amin(0, keepdim=True),
        lambda y: y.max(),
        lambda y: torch.linalg.vector_norm(y, torch.inf, -1),
    ],
    ids=["amax", "amin", "max", "norm"],
)
def test_the_gradient_of_a_rounded_extreme_finds_its_element(t, extreme):
    """Inductor would compare the rounded extreme with elements that it has not rounded."""

    def f(x, w, shift):
        y = (x @ w + shift) * shift
        return extreme(y), (y - extreme(y).sum()) @ w

    x, w, shift = (t.randn(*s, dtype=torch.bfloat16, grad=True) for s in [(6, 16), (16, 16), (16,)])
    found = [torch.autograd.grad(g(x, w, shift)[0].sum(), x) for g in (partial(t.call, f), f)]
    torch.testing.assert_close(*found, atol=0.1, rtol=0.05)


def test_a_rounded_maximum_equals_one_of_its_elements(t):
    def f(x, scale):
        y = x * scale
        return (y >= y.amax(-1, keepdim=True)).any(-1), (y == y.min()).any()

    found = t.call(f, *t.randns(2, 9, 33, dtype=torch.bfloat16))
    assert all(x.all() for x in found)


def test_a_descent_step_within_a_graph_that_is_differentiated(t):
    """Inductor's own passes leave a write with no example, beside the ops that are to be joined."""

    def model(x, weight, offset, last):
        torch._foreach_add_([weight], [F.linear(x, weight).tanh().T @ x], alpha=-0.05)
        return (F.linear(x, weight) + offset) @ last.T

    given = t.randn(2, 2), t.randn(24, 2), t.randn(2, 24, grad=True), t.randn(24, 24)
    t.run(model, *given, options={"kernels": "own"})
    assert t.fused["linear"]


def test_grad_mode_that_is_switched_off_stays_off_after_a_graph_break(t):
    def model(x, weight):
        torch.set_grad_enabled(False)
        y = F.linear(x, weight)
        torch._dynamo.graph_break()
        y = F.linear(y, weight)
        torch.set_grad_enabled(True)
        return y

    y = t.call(model, t.randn(4, 4), t.randn(4, 4, grad=True), fullgraph=False)
    assert not y.requires_grad and torch.is_grad_enabled()
