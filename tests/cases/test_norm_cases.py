"""RMS norms that a rewrite can get silently wrong."""

import torch.nn.functional as F

from support.formulas import rmsnorm
from support.tensors import BF16, F16, INF, NAN, column_major, embedded


def test_rmsnorm_forms(t):
    def f(x, y, z, w):
        divided = z / ((z * z).mean(-1, keepdim=True) + 1e-3).sqrt() * w
        return rmsnorm(x, w, 1e-5), F.rms_norm(y, (24,), w, 1e-4), divided

    t.run(f, *t.randns(3, 2, 3, 24, scale=0.01, grad=True), t.randn(24, grad=True))
    assert (t.fused, t.others) == ({"rmsnorm": 3}, [])


def test_rmsnorm_other_axis(t):
    def f(x, y, z, w):
        columns = x * (x.pow(2).mean(0, keepdim=True) + 1e-6).rsqrt() * w
        dropped = y * (y.pow(2).mean(-1) + 1e-6).rsqrt() * w
        return columns, dropped, rmsnorm(z, w[:, None])

    t.run(f, *t.randns(3, 8, 8), t.randn(8))
    assert t.fused == {"rmsnorm": 1}
    assert t.missed == [
        "it reduces over axis 0, not the last",
        "it drops the reduced axis; pass keepdim=True",
    ]
    assert t.arguments[0]["weight"] is None


def test_rmsnorm_lookalikes(t):
    def f(a, b, c, d, w):
        return (
            a / (a.pow(2).mean(-1, keepdim=True).sqrt() + 1e-3) * w,  # eps outside the root
            b * (b.pow(2).sum(-1, keepdim=True) + 1e-6).rsqrt() * w,
            c * (c.pow(4).mean(-1, keepdim=True) + 1e-6).rsqrt() * w,
            a * (d.pow(2).mean(-1, keepdim=True) + 1e-6).rsqrt() * w,
        )

    t.run(f, *t.randns(4, 4, 16, scale=0.02), t.randn(16))
    assert t.fused == {}
    assert t.missed == [
        "eps is added after the square root, not before",
        "it takes a sum, not a mean",
        "it averages the power 4, not the square",
        "it divides one tensor by the root mean square of another",
    ]


def test_rmsnorm_mixed_dtypes(t):
    def f(x, y, w, v):
        return rmsnorm(x, w), (rmsnorm(y.float(), 1 + v.float())).to(y.dtype)

    t.run(f, *t.randns(2, 4, 40, dtype=BF16), t.randn(40), t.randn(40, dtype=BF16))
    assert (t.fused, t.others) == ({"rmsnorm": 2}, [])


def test_rmsnorm_extreme_rows(t):
    """Squares that overflow or vanish in float16; zero, NaN and infinite rows."""
    x = t.randn(6, 32, dtype=F16)
    x[0] *= 4096
    x[1] /= 4096
    x[2], x[3, 5], x[4, 31] = 0, NAN, INF
    t.run(rmsnorm, x, t.randn(32, dtype=F16), 1e-8)
    assert (t.fused, t.others) == ({"rmsnorm": 1}, [])


def test_rmsnorm_strided_inputs(t):
    packed, w = t.randn(5, 3, 2, 16), t.randn(16)
    t.run(rmsnorm, packed[:, 1], w, dynamic=False)
    t.run(rmsnorm, embedded(t.randn(5, 16), step=2), embedded(w, step=3))
    t.run(rmsnorm, t.randn(16).as_strided((1, 16), (2**31 + 8, 1)), w)
    assert (t.fused, t.others) == ({"rmsnorm": 1}, [])


def test_rmsnorm_output_layout(t):
    """The view is legal only if the result keeps its input's layout."""

    def f(x, y, w):
        return rmsnorm(x.transpose(0, 1), w).transpose(0, 1).view(-1), rmsnorm(y, w)

    t.run(f, t.randn(3, 5, 8), column_major(t.randn(6, 8)), t.randn(8))
    assert (t.fused, t.others) == ({"rmsnorm": 2}, [])


def test_rmsnorm_input_mutated_midway(t):
    def f(x, w):
        inverse = (x.pow(2).mean(-1, keepdim=True) + 1e-6).rsqrt()
        x.view(-1)[::3].add_(1)
        return x * inverse * w

    t.run(f, t.randn(4, 16), t.randn(16))
    assert t.fused == {}
    assert t.missed == ["add_ may write to one of its tensors between its steps"]


def test_rmsnorm_residual_in_place(t):
    def f(x, residual, w):
        residual += x
        return rmsnorm(residual, w), residual, x + 1

    x, residual = t.randns(2, 4, 16)
    t.run(f, x, residual, t.randn(16))
    t.run(f, x, x, t.randn(16))
    assert (t.fused, t.others) == ({"rmsnorm": 1}, ["add_", "add"])


def test_rmsnorm_shared_and_expanded_gradients(t):
    def f(x, y, w, v):
        h = x + rmsnorm(x, w)
        return h + rmsnorm(rmsnorm(h, v), w), rmsnorm(y, w).sum(-1)

    t.run(f, *t.randns(2, 5, 16, grad=True), t.randn(16, grad=True), t.randn(16))
    assert t.fused == {"rmsnorm": 4}
    assert t.missed == []


def test_rmsnorm_dynamic_shapes(t):
    for rows, width in [(4, 16), (3, 33), (2, 8209), (66000, 2), (1, 7), (0, 16)]:
        t.run(rmsnorm, t.randn(rows, width), t.randn(width), dynamic=True)
        assert (t.fused, t.others) == ({"rmsnorm": 1}, [])
