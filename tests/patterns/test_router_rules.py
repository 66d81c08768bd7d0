import pytest
import torch

from support.tables import each
from support.tensors import BF16, INF, NAN, assert_agrees


def route(logits, k):
    weights, experts = logits.softmax(-1).topk(k, -1)
    return weights / weights.sum(-1, keepdim=True), experts


@pytest.mark.inductor
def test_topk_forms(t):
    def f(a, b, c, d):
        top, experts = c.topk(2)
        return *route(a, 2), *b.softmax(-1).topk(3), top.softmax(-1), experts, *d.softmax(0).topk(2)

    t.run(f, *t.randns(4, 7, 7, grad=True))
    assert [arguments["normalise"] for arguments in t.arguments] == [True, True, False]
    assert t.fused == {"router": 3}
    assert t.missed == []


@pytest.mark.inductor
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
    assert t.fused == {"router": 1}
    assert t.missed == []


def test_casts_and_a_division_in_place_are_absorbed(t):
    def router(logits):
        weights, experts = logits.softmax(-1, dtype=torch.float32).topk(2)
        chosen = experts + 1  # Used before the weights are finished.
        weights /= weights.sum(-1, keepdim=True)
        return weights.to(logits.dtype), chosen

    t.run(router, t.randn(3, 8).argsort().to(BF16))
    assert (t.ops, t.others) == (["top_k_routing"], ["add"])


def test_probabilities_that_a_loss_also_needs_stay(t):
    def router(logits):
        probabilities = logits.softmax(-1)
        return *probabilities.topk(2), probabilities.mean(0)

    t.run(router, t.randn(3, 8, grad=True))
    assert (t.ops, t.others) == (["top_k_routing"], ["softmax", "mean"])


def test_weights_that_are_used_before_normalising_keep_their_values(t):
    def router(logits):
        weights, _ = logits.softmax(-1).topk(2)
        return weights + 0.5, weights / weights.sum(-1, keepdim=True)

    t.run(router, t.randn(3, 8))
    assert not t.arguments[0]["normalise"]


@each(
    smallest=(8, lambda x: x.softmax(-1).topk(2, largest=False)),
    softmax_over_tokens=(8, lambda x: x.topk(2)[0].softmax(0)),
    top_tokens=(8, lambda x: x.softmax(-1).topk(2, 0)),
    scores_also_returned=(8, lambda x: ((top := x.topk(2)[0]).softmax(-1), top)),
    vocabulary=(2000, lambda x: x.softmax(-1).topk(2)),
)
def test_near_misses_stay(t, row):
    width, function = row
    t.run(function, t.randn(4, width))
    assert t.ops == []
