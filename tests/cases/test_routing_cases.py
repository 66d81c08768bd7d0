"""Expert routing has no rule, and must come through untouched."""

import torch

from support.tensors import INF, NAN, assert_agrees


def route(logits, k):
    weights, experts = logits.softmax(-1).topk(k, -1)
    return weights / weights.sum(-1, keepdim=True), experts


def test_topk_forms(t):
    def f(a, b, c, d):
        top, experts = c.topk(2)
        return *route(a, 2), *b.softmax(-1).topk(3), top.softmax(-1), experts, *d.softmax(0).topk(2)

    t.run(f, *t.randns(4, 7, 7, grad=True))
    assert t.fused == {}
    assert t.missed == []


def test_topk_ties_and_nan(t):
    """Tied experts may come in any order, but must be distinct and the best."""
    logits = t.ints(2, 6, 8).float()
    logits[0], logits[1], logits[2, 1:] = 0, NAN, -INF
    weights, experts = t.call(route, logits, 3)
    assert experts.dtype == torch.int64, "expert indices are not int64"
    assert ((experts >= 0) & (experts < 8)).all(), "an expert is out of range"
    assert experts.sort().values.diff().all(), "an expert is chosen twice"
    eager_weights, eager_experts = route(logits, 3)
    assert_agrees(weights, eager_weights)
    assert_agrees(logits.gather(1, experts), logits.gather(1, eager_experts))
    assert t.fused == {}
    assert t.missed == []
