"""Products that a rewrite can get silently wrong.

Here and in the other cases, axes are often of equal length on purpose: a wrong axis then gives
wrong numbers, not a shape error.
"""

import torch
import torch.nn.functional as F
from torch import nn

from support.formulas import affine, gated_mlp, rmsnorm
from support.tensors import BF16, F16, F64, INF, NAN, assert_agrees, column_major, embedded


def test_linear_forms(t):
    def f(x, y, z, w, b):
        return F.linear(x, w, b), b + y @ w, affine(z, w, b)

    t.run(f, t.randn(2, 3, 8), t.randn(8, 8), t.randn(8), t.randn(8, 8), t.randn(8))
    assert (t.fused, t.others) == ({"linear": 3}, [])


def test_linear_alpha_beta(t):
    def f(x, y, z, w, b):
        scaled = torch.addmm(b, x, w, beta=0.25, alpha=-3).relu()
        return scaled, torch.add(y @ w, b, alpha=2), b - z @ w

    t.run(f, *t.randns(4, 8, 8), t.randn(8))
    assert t.fused == {"linear": 2}
    assert t.missed == ["addmm has an alpha or a beta other than 1"]


def test_linear_beta_zero_ignores_nan(t):
    def f(x, w, b):
        return torch.addmm(b, x, w, beta=0).tanh()

    t.run(f, *t.randns(2, 4, 4, scale=0.5), t.tensor([NAN, 1.0, INF, 2.0]))
    assert t.fused == {}
    assert t.missed == ["addmm has an alpha or a beta other than 1"]


def test_linear_bias_broadcasts(t):
    for shape in [(6, 1), (1, 1, 6), (3, 1, 6), (6, 6), ()]:
        t.run(affine, *t.randns(2, 6, 6), t.randn(*shape), dynamic=False)
        assert (t.fused, t.others) == ({"linear": 1}, [] if shape == (6, 6) else ["add"])


def test_linear_bias_promotes(t):
    """A float32 vector promotes the sum; a float32 scalar tensor does not."""
    for bias in (t.randn(8), t.randn()):
        t.run(affine, *t.randns(2, 8, 8, dtype=BF16), bias)
        assert (t.fused, t.others) == ({"linear": 1}, ["add"])


def test_linear_product_also_returned(t):
    def f(x, w, b):
        product = x @ w
        return product + b, product

    t.run(f, *t.randns(2, 8, 8), t.randn(8))
    assert (t.fused, t.others) == ({"linear": 1}, ["add"])


def test_linear_input_mutated_midway(t):
    def f(x, w, b):
        product = x @ w
        x[1].zero_()
        b.mul_(2)
        return product + b

    t.run(f, *t.randns(2, 8, 8), t.randn(8))
    assert (t.fused, t.others) == ({"linear": 1}, ["zero_", "mul_", "add"])


def test_linear_strided_operands(t):
    x, w, b = t.randn(8, 16), t.randn(8, 16), t.randn(8)
    t.run(affine, x, w, b, dynamic=False)
    t.run(affine, embedded(x), embedded(w), embedded(b))  # No guard sees an offset.
    t.run(affine, column_major(x), embedded(w, gap=3), embedded(b, step=2))
    t.run(affine, x[:1].expand(8, 16), column_major(w), b[:1].expand(8))
    assert (t.fused, t.others) == ({"linear": 1}, [])


def test_linear_empty_and_unit_dims(t):
    for m, k, n in [(0, 8, 4), (3, 0, 4), (3, 8, 0), (1, 1, 1), (1, 8, 4)]:
        t.run(affine, t.randn(m, k), t.randn(n, k), t.randn(n), dynamic=False)
        assert (t.fused, t.others) == ({"linear": 1}, [])


def test_linear_odd_sizes_16_bit(t):
    """The long positive sum drifts if it is accumulated in 16 bits."""
    for dtype in (F16, BF16):
        x, w = t.randn(7, 2051, dtype=dtype).abs(), t.randn(13, 2051, dtype=dtype).abs()
        t.run(affine, x, w, t.randn(13, dtype=dtype))
        assert (t.fused, t.others) == ({"linear": 1}, [])


def test_linear_float64_and_integers(t):
    t.run(affine, *t.randns(2, 5, 9, dtype=F64), t.randn(5, dtype=F64))
    assert t.fused == {}
    assert t.missed == ["it computes in float64, not float32, float16 or bfloat16"]
    if t.device == "cpu":  # Eager has no integer matmul on CUDA.
        t.run(affine, t.ints(2**28, 5, 9), t.ints(2**28, 5, 9), t.ints(9, 5))
        assert t.missed == ["it computes in int64, not float32, float16 or bfloat16"]


def test_linear_autocast(t):
    def f(x, y, w, b):
        return F.linear(x, w, b), F.linear(y, w) + b

    t.precise = F64
    args = (*t.randns(3, 8, 16), t.randn(8))
    with torch.autocast(t.device, BF16):
        t.run(f, *args)
    assert (t.fused, t.others) == ({"linear": 2}, [*["to"] * 5, "add"])
    t.run(f, *args)
    assert (t.fused, t.others) == ({"linear": 2}, [])


def test_linear_weights_change_between_calls(t):
    layer, x = nn.Linear(8, 8, device=t.device), t.randn(4, 8)

    def f(x):
        return layer(x)

    with torch.no_grad():
        t.run(f, x)
        layer.weight.mul_(-2)
        t.run(f, x)
        layer.weight.data.add_(1)  # Leaves the version counter as it was.
        t.run(f, x)
        layer.bias = nn.Parameter(t.randn(8))
        t.run(f, x)
    assert (t.fused, t.graphs) == ({"linear": 1}, 1)


def test_linear_frozen_weight_gradients(t):
    for gx, gw, gb in [(True, True, True), (True, False, False), (False, False, True)]:
        t.run(affine, t.randn(2, 5, 8, grad=gx), t.randn(8, 8, grad=gw), t.randn(8, grad=gb))
        assert (t.fused, t.others) == ({"linear": 1}, [])


def test_einsum_repeated_and_implicit_indices(t):
    def f(a, b):
        equations = ["ii,ij->j", "ij,jj->ij", "ij,kl->ik", "kj,ji", "aB,BA", "ij,ij->"]
        return [torch.einsum(equation, a, b) for equation in equations]

    t.run(f, *t.randns(2, 5, 5))
    assert (t.fused, t.ops) == ({"einsum": 6}, ["einsum"] * 6)


def test_einsum_ellipsis_and_broadcast(t):
    def f(a, b, c):
        return (
            torch.einsum("...ij,...jk->...ik", a, b),
            torch.einsum("...ij,...jk->ik", a, b),
            torch.einsum("bij,bjk->bki", b, c),  # Both b and j broadcast.
        )

    t.run(f, t.randn(2, 1, 4, 4), t.randn(3, 4, 4), t.randn(1, 1, 4))
    assert (t.fused, t.ops) == ({"einsum": 3}, ["einsum"] * 3)


def test_gated_mlp_gradients(t):
    x, gate, up = t.randn(2, 3, 8, grad=True), t.randn(12, 8, grad=True), t.randn(12, 8)
    t.run(gated_mlp, x, gate, up, t.randn(8, 12, grad=True))
    assert (t.fused, t.others) == ({"linear": 3, "gated_mlp": 1}, [])


def test_gated_mlp_gate_reused(t):
    def f(x, w, v):
        gate = x @ w
        hidden = F.silu(gate, inplace=True) * (x @ v)
        return hidden @ w, gate

    t.run(f, *t.randns(3, 8, 8))
    assert t.fused == {"linear": 3}
    assert t.missed == ["the result of linear is also used elsewhere"]


def test_gated_mlp_lookalikes(t):
    def f(a, b, c, d, e):
        return (
            a[:, :8] * F.silu(a[:, 8:]),
            F.gelu(b[:, :8]) * b[:, 8:],
            F.gelu(c[:, :8], approximate="tanh") * c[:, 8:],
            d[:, :8] * d[:, 8:].sigmoid() * d[:, 8:].relu(),
            F.silu(e[:, ::2]) * e[:, 1::2],
        )

    t.run(f, *t.randns(5, 6, 16, scale=2))
    assert t.fused == {}
    assert t.missed == ["its two halves are not the output of a linear layer in the same graph"] * 5


def test_gated_mlp_odd_width_and_no_tokens(t):
    def f(x, w):
        gate, up = F.linear(x, w).chunk(2, -1)
        return F.silu(gate) * up

    for tokens, width in [(3, 12), (5, 37), (0, 12)]:
        t.run(f, t.randn(tokens, 8, dtype=F16), t.randn(2 * width, 8, dtype=F16), dynamic=False)
        assert (t.fused, t.others) == ({"linear": 1, "gated_mlp": 1}, [])


def test_results_survive_later_calls(t):
    def f(x, w, v):
        return rmsnorm(x @ w, v)

    w, v = t.randn(8, 8, grad=True), t.randn(8, grad=True)
    with torch.no_grad():
        for x in t.randns(3, 4, 8):
            t.run(f, x, w, v)
    inputs, seeds = t.randns(3, 4, 8), t.randns(3, 4, 8)
    pending = [t.call(f, x, w, v) for x in inputs]
    got = torch.autograd.grad(pending, (w, v), seeds)
    wanted = torch.autograd.grad([f(x, w, v) for x in inputs], (w, v), seeds)
    for pair in zip(got, wanted, strict=True):
        assert_agrees(*pair)
    assert (t.fused, t.others) == ({"linear": 1, "rmsnorm": 1}, [])
