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


def gathered(shares, scores, k=2):
    ids = scores.topk(k).indices
    return shares.gather(-1, ids), ids


def renormalised(weights, ids, total=lambda x: x):
    return weights / total(weights.sum(-1, keepdim=True)), ids


def as_transformers_does(logits, bias, fill=-INF):
    shares = logits.sigmoid()
    scores = shares + bias
    totals = scores.view(-1, 4, 4).topk(2, dim=-1)[0].sum(dim=-1)
    kept = torch.zeros_like(totals)
    kept.scatter_(1, totals.topk(2, sorted=False)[1], 1)
    kept = kept.unsqueeze(-1).expand(-1, 4, 4).reshape(-1, 16)
    ids = scores.masked_fill(~kept.bool(), fill).topk(3)[1]
    weights = shares.gather(1, ids)
    weights /= weights.sum(dim=-1, keepdim=True) + 1e-2
    return weights * 2.5, ids


def with_groups_shut(shares, scores, reduce, shut=True, fill=-INF):
    groups = scores.unflatten(-1, (4, 4))
    best = reduce(groups).topk(2).indices
    blank = (torch.ones_like if shut else torch.zeros_like)(groups[..., 0], dtype=torch.bool)
    masked = groups.masked_fill(blank.scatter(-1, best, not shut)[..., None], fill).flatten(-2)
    return tuple(masked.topk(3)) if shares is None else gathered(shares, masked, 3)


def by_peak(groups):
    return groups.max(-1).values


@each(
    sigmoid=lambda x, b: tuple(x.sigmoid().topk(2)),
    gathered_sigmoid=lambda x, b: renormalised(*gathered(s := x.sigmoid(), s)),
    biased_softmax=lambda x, b: gathered(s := x.softmax(-1), s + b[None]),
    clamped_sum=lambda x, b: renormalised(
        *gathered(s := x.sigmoid(), b + s), lambda total: total.clamp(min=1.4)
    ),
    other_shares=lambda x, b: gathered(s := x.exp().log1p().sqrt(), s + b),
    best_two_of_each_group=as_transformers_does,
    filled_with_zero=lambda x, b: as_transformers_does(x, b, fill=0.0),
    whole_groups=lambda x, b: with_groups_shut(s := x.sigmoid(), s + b, lambda g: g.sum(-1)),
    peaks=lambda x, b: with_groups_shut(s := x.softmax(-1), s, lambda g: g.amax(-1)),
    masked_values=lambda x, b: with_groups_shut(None, x.softmax(-1), by_peak, fill=0.0),
)
def test_choosing_by_shares(t, row):
    t.run(row, t.randn(9, 16, grad=True), t.randn(16, scale=0.1))
    assert (t.ops, t.fused, t.missed) == (["choose_experts"], {"router": 1}, [])
    assert set(t.others) <= {"sigmoid", "softmax", "exp", "log1p", "sqrt"}


@pytest.mark.inductor
def test_a_router_with_its_layer_and_dynamic_tokens(t):
    def router(x, weight, bias):
        return as_transformers_does(torch.nn.functional.linear(x, weight), bias)

    for tokens in (3, 5):
        t.run(router, t.randn(tokens, 32), t.randn(16, 32, scale=0.2), t.randn(16, scale=0.1))
    assert (t.ops, t.others) == (["linear", "choose_experts"], [])


def test_probabilities_that_are_gathered(t):
    t.run(lambda x: gathered(s := x.softmax(-1), s), t.randn(5, 8, grad=True))
    assert (t.ops, t.others) == (["top_k_routing"], [])


def with_a_bias_for_the_groups_alone(x, bias):
    shares = x.sigmoid()
    best = (shares + bias).view(-1, 4, 4).amax(-1).topk(2).indices
    kept = torch.zeros(len(x), 4, device=x.device).scatter(1, best, 1)[..., None].expand(-1, 4, 4)
    return gathered(shares, shares.masked_fill(~kept.reshape(-1, 16).bool(), -INF))


@each(
    bias_for_groups=with_a_bias_for_the_groups_alone,
    noise=lambda x, b: gathered(s := x.sigmoid(), s + x.flip(0)),
    other_weights=lambda x, b: gathered(x.tanh(), x.sigmoid() + b),
    best_groups_shut=lambda x, b: with_groups_shut(s := x.sigmoid(), s, by_peak, shut=False),
    fill_that_wins=lambda x, b: with_groups_shut(None, x.sigmoid(), by_peak, fill=2.0)[0],
)
def test_other_choices_stay(t, row):
    t.run(row, t.randn(5, 16), t.randn(16))
    assert t.ops == []
