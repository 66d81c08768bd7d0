"""Attention that a rewrite can get silently wrong."""

import torch
import torch.nn.functional as F

from support.formulas import attention, scores
from support.tensors import BF16, F16, F32, F64, INF, embedded


def test_attention_scales(t):
    def f(q, k, v):
        return attention(q, k, v), (k @ q.mT * 0.9).softmax(-1) @ v, (v @ k.mT).softmax(-1) @ q

    t.run(f, *t.randns(3, 2, 2, 8, 8))
    assert (t.fused, t.missed) == ({"attention": 3}, [])


def test_attention_softmax_other_axis(t):
    def f(q, k, v):
        return scores(q, k).softmax(-2) @ v, scores(k, q).softmax(1) @ v

    t.run(f, *t.randns(3, 2, 4, 4, 4))
    assert t.fused == {}
    assert t.missed == [
        "softmax is over axis -2, not the last",
        "softmax is over axis 1, not the last",
    ]


def test_attention_key_permuted(t):
    def split_heads(q, k, v):
        s = q.transpose(1, 2) @ k.permute(0, 2, 3, 1) * 0.5
        return s.softmax(-1) @ v.transpose(1, 2)

    def keys_only(q, k, v):
        return (q @ k.permute(0, 2, 3, 1) * 0.5).softmax(-1) @ v, (v @ k / 2.0).softmax(-1) @ q

    for f, sites in ((split_heads, 1), (keys_only, 2)):
        t.run(f, *t.randns(3, 2, 4, 4, 4))
        assert (t.fused, t.missed) == ({"attention": sites}, [])


def test_attention_tensor_scale(t):
    def f(q, k, v, scale, bias):
        return (q @ k.mT / scale + bias).softmax(-1) @ v

    for scale in (t.tensor(2.0), t.tensor(5.0), t.tensor([[[1.5]], [[4.0]]])):
        t.run(f, *t.randns(3, 2, 2, 6, 8), scale, t.randn(6, 6))
        assert (t.fused, t.missed) == ({"attention": 1}, [])


def test_attention_probabilities_reused(t):
    def f(q, k, v):
        p = scores(q, k).softmax(-1)
        return p @ v, p.mean(1)

    t.run(f, *t.randns(3, 2, 2, 6, 8, grad=True))
    assert t.fused == {}
    assert t.missed == ["the result of softmax is also used elsewhere"]


def test_attention_mask_kinds(t):
    """A boolean mask that is added counts as 0 or 1 and hides nothing."""

    def f(q, k, v, keep, bias):
        hidden = scores(k, q).masked_fill(~keep, -INF).softmax(-1) @ v
        return attention(q, k, v, keep), hidden, attention(v, k, q, bias)

    t.run(f, *t.randns(3, 2, 2, 6, 8), t.keep_mask(2, 1, 6, 6), t.randn(2, 1, 1, 6))
    assert (t.fused, t.missed) == ({"attention": 3}, [])


def test_attention_masked_row_infinity(t):
    """Softmax gives NaN for a row of -inf; the built-in attention gives zeros."""

    def f(q, k, v, bias):
        return attention(q, k, v, bias), F.scaled_dot_product_attention(k, q, v, bias)

    bias = t.randn(8, 8)
    bias[2], bias[4, :5] = -INF, -INF
    t.run(f, *t.randns(3, 1, 2, 8, 8), bias)
    assert (t.fused, t.missed) == ({"attention": 2}, [])


def test_attention_masked_row_finfo_min(t):
    """A row of finfo.min averages all values: neither NaN nor zeros."""

    def f(q, k, v, hide, bias):
        filled = scores(k, q).masked_fill(hide, torch.finfo(F32).min)
        return attention(q, k, v, bias), filled.softmax(-1) @ v

    hide = ~t.keep_mask(6, 6)
    hide[3] = True
    t.run(f, *t.randns(3, 1, 2, 6, 8), hide, hide * torch.finfo(F32).min)
    assert (t.fused, t.missed) == ({"attention": 2}, [])


def test_attention_causal_unequal_lengths(t):
    def f(q, k, v):
        ones = torch.ones(q.shape[-2], k.shape[-2], dtype=torch.bool, device=q.device)
        top_left = scores(q, k).masked_fill(~ones.tril(), -INF)
        bottom_right = scores(q, v).masked_fill(~ones.tril(k.shape[-2] - q.shape[-2]), -INF)
        built_in = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        return top_left.softmax(-1) @ v, bottom_right.softmax(-1) @ k, built_in

    for queries, keys in [(3, 7), (7, 3)]:
        t.run(f, t.randn(1, 2, queries, 8), *t.randns(2, 1, 2, keys, 8), dynamic=False)
        assert (t.fused, t.missed) == ({"attention": 3}, [])


def test_attention_strided_16_bit(t):
    def f(packed, bias):
        q, k, v = packed.permute(2, 0, 3, 1, 4)
        return attention(q.contiguous(), k, v, bias).view(6, 9, 20)

    bias = t.randn(2, 1, 9, 9, dtype=F16).mT.expand(2, 3, 9, 9)
    t.run(f, embedded(t.randn(2, 9, 3, 3, 20, dtype=F16)), bias)
    assert (t.fused, t.missed) == ({"attention": 1}, [])


def test_attention_16_bit_gradients(t):
    def f(q, k, v):
        return scores(q, k).softmax(-1, dtype=F32).to(q.dtype) @ v

    q, v = t.randns(2, 2, 2, 19, 16, dtype=BF16, grad=True)
    t.run(f, q, t.randn(2, 2, 19, 16, dtype=BF16), v)
    assert (t.fused, t.missed) == ({"attention": 1}, [])


def test_attention_large_logits(t):
    t.precise = F64
    t.run(attention, t.randn(1, 2, 5, 16, scale=9), *t.randns(2, 1, 2, 131, 16, scale=9))
    assert (t.fused, t.missed) == ({"attention": 1}, [])


def test_attention_dynamic_shapes(t):
    """The scale depends on the head size, which changes too."""
    for queries, keys, size in [(5, 6, 8), (3, 17, 12), (9, 65, 20), (1, 66, 20)]:
        t.run(attention, t.randn(2, 3, queries, size), *t.randns(2, 2, 3, keys, size))
        assert (t.fused, t.missed) == ({"attention": 1}, [])


def test_attention_dropout(t):
    """Any random stream will do. With identity values the output shows the mask."""

    def f(q, k, v, training):
        return F.dropout(scores(q, k).softmax(-1), 0.25, training) @ v

    q, k = t.randns(2, 1, 2, 32, 32)
    v = t.tensor(torch.eye(32).repeat(1, 2, 1, 1)).requires_grad_()
    p = t.run(f, q, k, v.detach(), False)
    assert (t.fused, t.missed) == ({"attention": 1}, [])
    first, second = t.call(f, q, k, v, True), t.call(f, q, k, v, True)
    kept = first != 0
    assert 0.68 < kept.float().mean() < 0.82, "wrong dropout rate"
    assert not torch.equal(kept, second != 0), "the mask repeats"
    assert torch.allclose(first, p * kept / 0.75, rtol=1e-3), "wrong rescaling"
    first.backward(q)
    assert torch.allclose(v.grad, first.mT @ q, atol=1e-4), "backward uses another mask"
    assert (t.fused, t.missed) == ({"attention": 1}, [])
