import torch
import torch.nn.functional as F

from support.indexer import FP8, small_integers
from support.tables import each, in_both_settings
from support.tensors import BF16, F32, INF


def inputs(t, *batch, dtype=FP8, queries=5):
    """Queries, keys, and scales and weights of both signs."""
    shapes = (*batch, queries, 4, 8), (*batch, 7, 8)
    q, k = (t.tensor(small_integers(*shape, dtype=dtype)) for shape in shapes)
    return q, k, t.randn(*batch, 7), t.randn(*batch, queries, 4)


def scores_of(q, k):
    return torch.einsum("shd,td->sht", q.float(), k.float())


def heads_first(q, k, scales, weights):
    scores = torch.einsum("mhd,nd->hmn", q.float(), k.float() * scales[:, None])
    return (scores.relu() * weights.unsqueeze(-1).transpose(0, 1)).sum(dim=0)


def scaled_last(q, k, scales, weights):
    return (scores_of(q, k).relu() * weights[..., None]).sum(1) * scales


def flattened(q, k, scales, weights):
    scores = (q.float().flatten(0, 1) @ k.float().T).view(len(q), -1, len(k))
    return (weights[..., None] * (scores * scales).clamp(min=0)).sum(-2)


@each(
    heads_first=heads_first,
    scaled_last=scaled_last,
    flattened=flattened,
    two_einsums=lambda q, k, s, w: torch.einsum("abc,ab->ca", F.relu(scores_of(q, k)) * s, w).T,
    keys_first=lambda q, k, s, w: ((k.float() @ q.float().mT).relu() @ w[..., None])[..., 0] * s,
)
def test_widened_fp8_operands_are_read_in_16_bits_and_scaled_last(t, row):
    t.run(row, *inputs(t))
    (arguments,) = t.arguments
    assert t.fused["indexer"] == 1 and set(t.others) <= {"relayout", "to"}
    assert arguments["query"].dtype == arguments["keys"].dtype == BF16
    assert arguments["key_scales"] is not None


def test_no_queries(t):
    t.run(scaled_last, *inputs(t, queries=0))
    assert t.fused["indexer"] == 1


@in_both_settings
def test_as_transformers_writes_it(t, kind, dynamic):
    def indexer(q, k, weights):
        scores = torch.matmul(q.float(), k.transpose(-1, -2).float().unsqueeze(1))
        first = F.relu(scores * 0.25)
        return torch.matmul(weights.float().unsqueeze(-2), first).squeeze(-2)

    given = t.randn(2, 5, 4, 8, **kind), t.randn(2, 7, 8, **kind), t.randn(2, 5, 4, **kind)
    t.run(indexer, *given, dynamic=dynamic)
    assert t.ops == ["indexer_logits"] and t.arguments[0]["keys"].dtype == kind["dtype"]


def test_one_query_with_dequantised_heads_and_both_kinds_of_key_scale(t):
    def indexer(q, k, scales, weights, q_scales):
        keys = k.to(F32) * scales[..., None]
        scores = torch.einsum("bshd,btd->bsht", q.to(F32) * q_scales, keys) / 4
        return (scores.relu() * scales[:, None, None] * weights[..., None] * -2).sum(2, True)

    t.run(indexer, *inputs(t, 1, queries=1), t.randn(1, 1, 4, 1))
    assert t.ops == ["indexer_logits"] and t.arguments[0]["query"].dtype == BF16


def test_a_16_bit_product_stays_one_where_the_op_dissolves(t):
    def indexer(q, k, _, weights):
        return ((q @ k.T).relu() * weights.to(BF16)[..., None]).sum(1)

    t.run(indexer, *inputs(t, dtype=BF16))
    assert t.ops == ["indexer_logits"] and t.arguments[0]["score_dtype"] == BF16


@each(
    shuffled=lambda q: q.float().transpose(0, 1).reshape(20, 8).view(5, 4, 8),
    truncated=lambda q: q.int() * q.new_full([4, 1], 0.3, dtype=F32),
)
def test_an_operand_is_not_taken_from_before_a_step_that_changes_it(t, row):
    def indexer(q, k, scales, weights):
        return scaled_last(row(q), k, scales, weights)

    t.run(indexer, *inputs(t))
    assert t.ops == ["indexer_logits"] and t.arguments[0]["query"].dtype == F32


def test_detached_scores_pass_no_gradient(t):
    def indexer(q, k, weights):
        return (scores_of(q, k).detach().relu() * weights).sum(1) + q.sum()

    t.run(indexer, t.randn(5, 4, 8, grad=True), t.randn(7, 8), t.randn(5, 4, 1, grad=True))
    assert "indexer" not in t.fused


def masked(t, mask):
    def indexer(*operands):
        *operands, starts, ends = operands
        keys = torch.arange(0, 7, device=starts.device)
        return mask(scaled_last(*operands), keys, starts[:, None], ends[:, None])

    bounds = t.tensor([0, -3, 2, 6, 4], torch.int32), t.tensor([7, 2**40, 2, 1, 5])
    t.run(indexer, *inputs(t), *bounds)
    assert t.ops == ["indexer_logits"]
    return [t.arguments[0][name] is not None for name in ("starts", "ends")]


@each(
    inverted=lambda y, j, a, b: y.masked_fill(~((j[None] >= a) & (j[None] < b)), -INF),
    hidden=lambda y, j, a, b: torch.where((a >= j) | (j > b), -INF, y),
    twice=lambda y, j, a, b: y.where(b >= j, -INF).masked_fill(j < a, -INF),
)
def test_a_range_is_absorbed(t, row):
    assert masked(t, row) == [True, True]


@each(
    finite_fill=lambda y, j, a, b: y.masked_fill(j < a, -1e9),
    hides_the_middle=lambda y, j, a, b: y.masked_fill((j >= a) & (j < b), -INF),
    two_starts=lambda y, j, a, b: y.masked_fill((j < a) | (j < b), -INF),
    other_positions=lambda y, j, a, b: y.masked_fill(j.add_(2) < a, -INF),
    bound_for_each_key=lambda y, j, a, b: y.masked_fill(j < j.flip(0), -INF),
)
def test_other_masks_stay(t, row):
    assert masked(t, row) == [False, False]


@each(
    negative_scale=lambda scores, w: ((scores * -2).relu() * w).sum(1),
    factor_for_each_pair=lambda scores, w: (scores.relu() * (w + w.new_ones(7).cumsum(0))).sum(1),
    scores_returned=lambda scores, w: ((scores.relu() * w).sum(1), scores),
)
def test_near_misses(t, row):
    t.run(lambda q, k, _, weights: row(scores_of(q, k), weights[..., None]), *inputs(t))
    assert "indexer" not in t.fused and len(t.missed) == 1


@each(
    other_floor=lambda scores, w: (scores.clamp(min=1) * w).sum(1),
    two_axes=lambda scores, w: (scores.relu() * w).sum((0, 1)),
    over_keys=lambda scores, w: (scores.relu() * w).sum(2),
    regrouped=lambda scores, w: (scores.reshape(4, 5, 7).relu() * w.view(4, 5, 1)).sum(1),
    perceptron=lambda scores, w: (scores[0] @ scores[1].T).relu() @ w[0],
)
def test_other_formulas_stay(t, row):
    t.run(lambda q, k, _, weights: row(scores_of(q, k), weights[..., None]), *inputs(t))
    assert "indexer" not in t.fused and t.missed == []


def test_the_written_out_form_is_one_launch(t, launches):
    def indexer(q, k, scales, weights, starts, ends):
        keys = torch.arange(len(k), device=k.device)
        visible = (keys >= starts[:, None]) & (keys < ends[:, None])
        return heads_first(q, k, scales, weights).masked_fill(~visible, -INF)

    operands = small_integers(9, 64, 128), small_integers(70, 128), torch.randn(70)
    bounds = torch.randint(70, (2, 9), dtype=torch.int32)
    with torch.no_grad():
        t.run(indexer, *operands, torch.randn(9, 64), *bounds)
    assert [launch.entry for launch in launches] == ["indexer_logits"] and t.others == ["to"] * 2
