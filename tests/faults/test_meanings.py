"""A rewrite, of fusedk's or of torch's, changes the mathematics."""

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

from support.formulas import rmsnorm
from support.tables import each
from support.tensors import BF16, F16, F32, F64, INF, NAN, assert_agrees

LOWEST = torch.finfo(F32).min


def widened(x):
    return x.to(torch.promote_types(x.dtype, F32))


@pytest.mark.parametrize("classes", [10, 1031])
def test_the_loss_of_a_row_masked_whole(t, classes):
    def f(x, mask, labels):
        return F.cross_entropy(x + mask, labels, reduction="none")

    mask = t.tensor([[0.0], [-1e9], [LOWEST]])
    t.run(f, t.randn(3, classes, grad=True), mask, t.ints(classes, 3))
    assert t.fused == {"cross_entropy": 1}


def test_the_loss_of_a_layer_whose_bias_masks_every_class(t):
    def f(x, w, bias, labels):
        return F.cross_entropy(F.linear(x, w, bias), labels)

    x, w = t.randn(5, 8, grad=True), t.randn(1031, 8, grad=True)
    t.run(f, x, w, t.tensor([LOWEST] * 1031), t.ints(1031, 5))
    assert t.ops == ["linear_cross_entropy"]


@each(
    padding=lambda s, padding, causal: s.masked_fill(~padding, -INF),
    causal=lambda s, padding, causal: s.masked_fill(~causal, -INF),
    two_fills=lambda s, padding, causal: s.where(causal, -INF).where(padding[:1], LOWEST),
)
@pytest.mark.parametrize("grad", [False, True])
def test_a_fill_hides_keys_of_nan(t, row, grad):
    def attend(q, k, v, *masks):
        return row(q @ k.mT, *masks).softmax(-1) @ v

    q, k, v = t.randns(3, 1, 2, 24, 16)
    k[:, :, 18:] = NAN
    masks = t.tensor(torch.arange(24) < 18), t.tensor(torch.ones(18, 24).tril() > 0)
    t.run(attend, q[:, :, :18], k, v.requires_grad_(grad), *masks)
    assert t.fused == {"attention": 1}


def test_a_fill_hides_keys_of_nan_under_a_later_bias(t):
    def attend(q, k, v, causal, bias):
        return ((q @ k.mT).where(causal, LOWEST) + bias).softmax(-1) @ v

    q, k, v = t.randns(3, 2, 2, 24, 16)
    bias = t.tensor(torch.zeros(2, 1, 1, 24))
    k[0, :, 18:], bias[0, ..., 18:], bias[1, ..., :5] = NAN, LOWEST, LOWEST
    t.run(attend, q[:, :, :18], k, v, t.tensor(torch.ones(18, 24).tril() > 0), bias)
    assert t.fused == {"attention": 1}


@each(
    everything=lambda q, k, v: ((widened(q) @ widened(k).mT * 0.125).softmax(-1) @ widened(v)).to(
        v.dtype
    ),
    scores=lambda q, k, v: (widened(q) @ widened(k).mT * 0.125).softmax(-1).to(v.dtype) @ v,
    softmax=lambda q, k, v: widened(q @ k.mT * 0.125).softmax(-1).to(v.dtype) @ v,
)
def test_attention_widened_to_float32_keeps_its_gradients(t, row):
    """One key scores 12 above the others, as a sink token does."""
    q, k, v = t.randns(3, 1, 4, 64, 64, dtype=BF16)
    q[..., 0], k[..., 0] = 8, 0
    k[..., 0, 0] = 12
    t.precise = F64
    t.run(row, *(x.requires_grad_() for x in (q, k, v)))
    assert t.fused == {"attention": 1}


def test_biases_are_added_in_the_dtype_of_the_scores(t):
    """In float16 the two would add up to -inf, and the row to NaN."""

    def attend(q, k, v, bias):
        return ((q @ k.mT).float() + bias + bias).softmax(-1).to(v.dtype) @ v

    bias = t.tensor([[0.0], [-6e4]], F16).expand(2, 8)
    q = t.randn(1, 1, 2, 16, dtype=F16) * (bias[:, :1] == 0)
    t.run(attend, q, *t.randns(2, 1, 1, 8, 16, dtype=F16), bias)
    assert t.fused == {"attention": 1}


def test_a_scaled_float16_loss_with_large_weights(t, always_chunks):
    """A token's gradient fits float16, but not with the gain that keeps small probabilities."""

    def gradients(run, x, w, autocast=True):
        with torch.autocast(t.device, F16, enabled=autocast):
            loss = run(x, w)
        return torch.autograd.grad(loss * 1024, (x, w))

    def loss(x, w):
        return F.cross_entropy(widened(F.linear(x, w)), labels)

    labels = t.ints(1031, 512)
    x, w = t.randn(512, 64, scale=0.01, grad=True), t.randn(1031, 64, scale=80, grad=True)
    got = gradients(lambda *args: t.call(loss, *args), x, w)
    assert t.ops == ["linear_cross_entropy"]
    for results in zip(got, gradients(loss, x, w), gradients(loss, x, w, False), strict=True):
        assert_agrees(*results)


def test_a_float16_einsum_keeps_its_order(t, monkeypatch):
    """The last two operands would be cheaper to contract first, and overflow."""
    monkeypatch.setattr(torch.backends.opt_einsum, "enabled", False)
    a = t.randn(256, 256, dtype=F16, scale=1e-3)
    b, c = t.randn(256, 256, dtype=F16, scale=100), t.randn(256, dtype=F16, scale=100)
    assert t.run(lambda *x: torch.einsum("ij,jk,k->i", *x), a, b, c).isfinite().all()


@each(
    in_place=lambda w, slope, x: w.add_(slope.T @ x, alpha=-0.01),
    subtracted=lambda w, slope, x: w.sub_(slope.T @ x, alpha=0.01),
    product_first=lambda w, slope, x: (slope.T @ x).add_(w, alpha=0.9),
    under_vmap=lambda w, slope, x: torch.vmap(lambda row: row.add(slope[0] @ w, alpha=3))(x),
)
def test_an_update_scaled_by_alpha(t, row):
    t.run(row, t.randn(32, 32), *t.randns(2, 2, 32))


def test_a_write_through_inactive_dropout(t):
    """Inactive dropout and a cast to the same type return their input, so the sum writes to it."""

    def to_an_input(x, y, w):
        h = F.dropout(x, 0.1, training=False)
        h += F.linear(y, w)
        return rmsnorm(x, w[0])

    def to_a_product(x, w):
        product = F.linear(x, w)
        same = F.dropout(product, 0.1, training=False).to(x.dtype)
        same += x
        return product.relu()

    def through_a_view(x, w):
        product = F.linear(x, w)
        torch.dropout(product, 0.0, True).mT[0].mul_(2)
        return product.relu(), F.dropout(x, 0.5, False)

    t.run(to_a_product, t.randn(4, 64), t.randn(64, 64))
    t.run(through_a_view, t.randn(4, 64), t.randn(64, 64))
    t.run(to_an_input, *t.randns(2, 4, 64), t.randn(64, 64))


@pytest.mark.skipif(torch.__version__ >= (2, 14), reason="Dynamo itself refuses such a branch")
def test_a_branch_that_is_only_inactive_dropout(t):
    def f(x):
        return torch.cond(x.sum() < 1e9, lambda x: F.dropout(x, 0.1, False), torch.neg, (x,)) + 1

    x = t.randn(4, 8)
    torch.testing.assert_close(t.call(f, x), x + 1)


@each(
    pointwise=(lambda x, w: x * 2, True),
    linear=(lambda x, w: F.linear(x[1:], w).relu(), True),
    weight=(lambda x, w: F.linear(w, x) + (w @ x.T).sin(), True),
    returned=(lambda x, w: (x[0], x + 1), False),
    written=(lambda x, w: x.add_(1) * 2, False),
)
def test_an_input_that_is_a_negated_view(t, row):
    f, is_compiled = row
    z, w = torch.complex(*t.randns(2, 4, 16)), t.randn(16, 16)
    ours, eager = z.clone(), z.clone()
    torch.testing.assert_close(t.call(f, ours.conj().imag, w), f(eager.conj().imag, w))
    torch.testing.assert_close(ours, eager)
    assert t.graphs == is_compiled


@each(
    linear=lambda x, other, at: F.linear(x, other[0]),
    bias=lambda x, other, at: F.linear(x[0], x[1], other[0, 0]),
    product=lambda x, other, at: x[0, :1] @ other[0],
    cache_write=lambda x, other, at: x.index_copy_(1, at, other[:, :1]),
    assignment=lambda x, other, at: x.index_put_((at,), other[:1]),
)
def test_dtypes_that_eager_refuses(t, row):
    x, other, at = t.randn(2, 32, 32), t.randn(2, 32, 32), t.tensor([1])
    t.run(row, x, other, at)
    with pytest.raises(RuntimeError, match=r"(?i)type"):
        t.call(row, x, other.bfloat16(), at)


def test_dtypes_that_autocast_joins_inside_a_checkpoint(t):
    def f(x, w):
        with torch.autocast(x.device.type, BF16):
            return checkpoint(F.linear, x, w, use_reentrant=False)

    t.run(f, t.randn(4, 32, dtype=BF16), t.randn(32, 32, grad=True))
    assert t.fused == {"linear": 1}


def test_modulated_norms_that_share_one_table(t):
    """On a GPU, the sums for the table's gradient share a kernel with those of the norms."""

    def f(x, table):
        a, b, c, d = table.chunk(4)
        x = x + F.layer_norm(x, (256,)) * (1 + a) + b
        return x + F.layer_norm(x, (256,)) * (1 + c) + d

    t.precise = F64
    rows = 32768 if t.device == "cuda" else 512
    t.run(f, t.randn(rows, 256, grad=True), t.randn(4, 256, scale=0.3, grad=True))


def test_the_gradients_of_inputs_with_lazy_signs(t):
    def f(x, z, w):
        return (F.linear(x, w).sin() * x + (z * z + z).imag).sum()

    z, w = torch.complex(*t.randns(2, 4, 16)).requires_grad_(), t.randn(16, 16, grad=True)
    losses = t.call(f, z.conj().imag, z.conj(), w), f(z.conj().imag, z.conj(), w)
    got, wanted = (torch.autograd.grad(loss, (z, w)) for loss in losses)
    torch.testing.assert_close(got, wanted, atol=1e-4, rtol=1e-4)
    assert t.graphs == 1
