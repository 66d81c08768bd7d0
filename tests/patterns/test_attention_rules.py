import math

import einops
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from support.formulas import attention, scores
from support.tables import each, in_both_settings
from support.tensors import BF16, F16, F32, F64, INF

ONE = {"attention": 1}
LOWEST = torch.finfo(F32).min
sdpa = F.scaled_dot_product_attention


def by_hand(s):
    powers = (s - s.max(-1, keepdim=True).values).exp()
    return powers / powers.sum(-1, keepdim=True)


def with_einsums(q, k, v):
    weights = torch.einsum("bhid,bhjd->bhij", q, k).mul(0.3).softmax(dim=3)
    return torch.einsum("bhij,bhjd->bihd", weights, v)


def with_einops(q, k, v):
    q, k, v = (einops.rearrange(x, "b h n d -> (b h) n d") for x in (q, k, v))
    weights = einops.einsum(q * 0.3, k, "b i d, b j d -> b i j").softmax(-1)
    return einops.einsum(v, weights, "b j d, b i j -> b i d")


def with_merged_heads(q, k, v):
    s = torch.bmm(q.flatten(0, 1), k.flatten(0, 1).transpose(1, 2))
    return torch.bmm(F.softmax(s, -1), v.flatten(0, 1))


def with_unused_weights(q, k, v):
    weights = scores(q, k).softmax(-1)
    return (weights @ v, weights.mean(1))[0]


@in_both_settings
@each(
    divided=attention,
    scaled_queries=lambda q, k, v: torch.softmax((q * q.size(-1) ** -0.5) @ k.mT, -1) @ v,
    both_scaled=lambda q, k, v: ((q * 0.5) @ (k * 0.5).swapaxes(-1, -2)).softmax(-1) @ v,
    constant_scale=lambda q, k, v: (q @ k.mT / torch.tensor(8.0).sqrt()).softmax(-1) @ v,
    in_float32=lambda q, k, v: F.softmax(scores(q, k).float(), -1).type_as(q) @ v,
    upcast_operands=lambda q, k, v: attention(q.float(), k.float(), v.float()).to(q.dtype),
    idle_dropout=lambda q, k, v: F.dropout(scores(q, k).softmax(-1), 0.0) @ v,
    softmax_by_hand=lambda q, k, v: by_hand(scores(q, k)) @ v,
    one_head=lambda q, k, v: attention(q[:, 0], k[:, 0], v[:, 0]),
    matrices=lambda q, k, v: attention(q[0, 0], k[0, 0], v[0, 0]),
    with_einsums=with_einsums,
    with_einops=with_einops,
    with_merged_heads=with_merged_heads,
    with_unused_weights=with_unused_weights,
    stock=lambda q, k, v: sdpa(q, k, v, is_causal=True, scale=0.2),
    stock_with_three_axes=lambda q, k, v: sdpa(q[0], k[0], v[0]),
)
def test_attention_is_one_op(t, row, kind, dynamic):
    q, k, v = (t.randn(2, 3, *shape, **kind) for shape in ((5, 8), (7, 8), (7, 6)))
    t.run(row, q, k, v, dynamic=dynamic)
    assert (t.fused["attention"], t.ops, t.missed) == (1, ["attention"], [])
    assert set(t.others) <= {"relayout"}


@each(
    filled=lambda s, keep, bias: s.masked_fill(keep == 0, float("-inf")),
    filled_in_place=lambda s, keep, bias: s.masked_fill_(~keep, -1e9),
    filled_with_tensor=lambda s, keep, bias: s.masked_fill(~keep, torch.tensor(LOWEST)),
    small_fill=lambda s, keep, bias: s.masked_fill(~keep, -1.0),
    chosen=lambda s, keep, bias: torch.where(keep, s, LOWEST),
    chosen_the_other_way=lambda s, keep, bias: torch.where(~keep, -INF, s),
    scaled_after_masking=lambda s, keep, bias: (s.masked_fill(~keep, -3.0) + 0) * 0.5,
    two_masks=lambda s, keep, bias: s.masked_fill(~keep, -INF).masked_fill(bias > 1, -INF),
    two_fills=lambda s, keep, bias: s.masked_fill(~keep, -INF).masked_fill(bias > 1, LOWEST),
    bias_then_mask=lambda s, keep, bias: (s + bias).masked_fill(~keep, LOWEST),
    mask_then_bias=lambda s, keep, bias: s.masked_fill(~keep, LOWEST) - bias,
    mask_between_biases=lambda s, keep, bias: (
        (s + ~keep * LOWEST).masked_fill(~keep, LOWEST) + bias
    ),
    scaled_bias=lambda s, keep, bias: (s + bias) / 3,
    capped=lambda s, keep, bias: torch.tanh(s / 1.5) * 1.5 + bias,
    floored=lambda s, keep, bias: torch.max(
        s + torch.where(keep, bias, -INF), torch.tensor(LOWEST)
    ),
    clamped=lambda s, keep, bias: s.masked_fill(~keep, -INF).clamp(min=LOWEST),
)
def test_steps_on_the_scores(t, row):
    """One row has no visible key, which each spelling treats in its own way."""
    keep = t.keep_mask(2, 1, 6, 6)
    keep[0, 0, 2] = False

    def f(q, k, v, keep, bias):
        return row(scores(q, k), keep, bias).softmax(-1) @ v

    t.run(f, *t.randns(3, 2, 3, 6, 8), keep, t.randn(3, 6, 6))
    assert (t.fused, t.missed) == (ONE, [])


@each(
    lowest=(attention, lambda keep: torch.where(keep, torch.tensor(0.0), LOWEST), False, True),
    infinite=(attention, lambda keep: torch.where(keep, 0.0, -INF), False, True),
    stock=(sdpa, lambda keep: torch.where(keep, 0.0, -INF), False, True),
    stock_and_finite=(sdpa, lambda keep: torch.where(keep, 0.0, -1e31), False, False),
    small=(attention, lambda keep: torch.where(keep, 0.0, -4.0), False, False),
    not_from_zero=(attention, lambda keep: torch.where(keep, 0.5, LOWEST), False, False),
    in_training=(attention, lambda keep: torch.where(keep, 0.0, LOWEST), True, False),
)
def test_a_bias_that_only_hides_becomes_a_mask(t, row):
    """One row has no visible key. Its gradient passes through a bias, and not through a mask."""
    attend, additive, grad, absorbed = row
    keep = t.keep_mask(2, 1, 6, 6)
    keep[0, 0, 2] = False

    def f(q, k, v, keep):
        bias = additive(keep)
        return attend(attend(q, k, v, bias).nan_to_num(), k, v, bias)

    t.run(f, *t.randns(3, 2, 3, 6, 8, grad=grad), keep)
    forms = [(x["mask"] is not None, x["bias"] is None) for x in t.arguments]
    assert forms == [(absorbed, absorbed)] * 2


def test_a_mask_that_changes_after_its_bias_is_made(t):
    def f(q, k, v, keep):
        keep = keep.clone()
        bias = torch.where(keep, 0.0, LOWEST)
        keep.logical_not_()
        return attention(q, k, v, bias), keep

    t.run(f, *t.randns(3, 2, 3, 6, 8), t.keep_mask(6, 6))
    assert (t.fused, t.arguments[0]["mask"]) == (ONE, None)


@in_both_settings
def test_learned_bias_and_sinks(t, kind, dynamic):
    def f(q, k, v, bias, sinks):
        column = sinks.reshape(1, -1, 1, 1).expand(q.shape[0], -1, q.shape[2], -1)
        return torch.cat([scores(q, k) + bias, column], -1).softmax(-1)[..., :-1] @ v

    extras = t.randn(3, 6, 6, **kind), t.randn(3, **kind)
    t.run(f, *t.randns(3, 2, 3, 6, 8, **kind), *extras, dynamic=dynamic)
    assert (t.fused, t.arguments[0]["sinks"].ndim) == (ONE, 1)


def test_bias_in_baddbmm(t):
    def f(q, k, v, bias):
        return torch.baddbmm(bias, q, k.mT, beta=0.5, alpha=0.25).softmax(-1) @ v

    t.run(f, *t.randns(3, 4, 6, 8, grad=True), t.randn(4, 1, 6, grad=True))
    assert t.fused == ONE


def expanded(x):
    batch, heads, tokens, width = x.shape
    return x[:, :, None].expand(batch, heads, 2, tokens, width).reshape(batch, -1, tokens, width)


def expanded_in_tokens(x):
    x = x.transpose(1, 2)
    return x[:, :, :, None].expand(-1, -1, -1, 2, -1).flatten(2, 3).transpose(1, 2)


@in_both_settings
@each(
    expanded=(expanded, 3),
    interleaved=(lambda x: x.repeat_interleave(2, dim=1), 3),
    expanded_in_tokens=(expanded_in_tokens, 3),
    one_shared_head=(lambda x: x[:, :1].expand(-1, 6, -1, -1), 1),
    broadcast=(lambda x: x[:, :1], 1),
    tiled=(lambda x: x.repeat(1, 2, 1, 1), 6),  # Heads 0 1 2 0 1 2 are not groups.
)
def test_grouped_heads_are_not_copied(t, row, kind, dynamic):
    repeat, heads = row
    q, (k, v) = t.randn(2, 6, 5, 8, **kind), t.randns(2, 2, 3, 7, 8, **kind)
    t.run(lambda q, k, v: attention(q, repeat(k), repeat(v)), q, k, v, dynamic=dynamic)
    assert (t.fused, int(t.arguments[0]["key"].shape[1])) == (ONE, heads)


def test_groups_as_an_axis_of_their_own(t):
    def f(q, k, v):
        return attention(q.unflatten(1, (3, 2)), k[:, :, None], v[:, :, None])

    t.run(f, t.randn(2, 6, 5, 8), *t.randns(2, 2, 3, 7, 8))
    assert (t.fused, t.arguments[0]["key"].shape[1]) == (ONE, 1)


def test_stock_grouped_heads_with_a_mask(t):
    def f(q, k, v, keep):
        return sdpa(q, k, v, keep, enable_gqa=True)

    t.run(f, t.randn(2, 6, 5, 8, grad=True), *t.randns(2, 2, 3, 7, 8, grad=True), t.keep_mask(5, 7))
    assert (t.fused, t.arguments[0]["key"].shape[1]) == (ONE, 3)


@each(
    mask_before_cap=(lambda s, x: (s + x).tanh().softmax(-1), "tanh comes after"),
    scale_for_each_key=(lambda s, x: (s * x).softmax(-1), "each key has a scale"),
    negated_mask=(lambda s, x: (s.masked_fill(x > 1, -9.0) * -2).softmax(-1), "change their sign"),
    small_floor=(lambda s, x: s.clamp(min=-0.5).softmax(-1), "clamped"),
    bias_on_fill=(lambda s, x: (s.masked_fill(x > 0, -2.0) + x).softmax(-1), "finite fill"),
    other_function=(lambda s, x: s.relu().softmax(-1), "not queries times keys"),
    unshifted=(lambda s, x: (e := s.exp()) / e.sum(-1, True), "subtract each row's maximum"),
    other_maximum=(lambda s, x: (s - s.amax(0, True)).softmax(-1), "the maximum is over axis 0"),
    weights_scaled=(lambda s, x: s.softmax(-1) * x, "the softmax's result is changed"),
    weights_masked=(lambda s, x: s.softmax(-1).masked_fill(x > 0, 0), "result is changed"),
    larger_bias=(lambda s, x: (s + x.expand(3, 1, 1, 6, 6)).softmax(-1), "enlarges"),
)
def test_near_misses_say_why(t, row):
    t.run(lambda q, k, v, x: row[0](scores(q, k), x) @ v, *t.randns(3, 2, 2, 6, 8), t.randn(6, 6))
    assert t.fused == {}
    assert [row[1] in reason for reason in t.missed] == [True]


def test_stock_dropout_outside_training_is_left_to_torch(t):
    result = t.call(lambda *xs: sdpa(*xs, dropout_p=0.5), *t.randns(3, 1, 2, 6, 8))
    assert (result.shape, t.fused, t.missed) == ((1, 2, 6, 8), ONE, [])
    assert t.ops == ["attention_with_dropout"]


def test_float16_queries_are_scaled_before_the_product(t):
    """The unscaled scores would overflow."""
    q = t.randn(1, 2, 4, 64, dtype=F16).sign() * 40
    t.run(lambda q, v: ((q * 0.01) @ q.mT).softmax(-1) @ v, q, t.randn(1, 2, 4, 8, dtype=F16))
    assert t.fused == ONE


@each(
    in_a_tensor=lambda s, keep: torch.where(keep, s, torch.tensor(LOWEST)),
    after_scaling=lambda s, keep: s.masked_fill(~keep, -3e38) * 2,
    after_a_cast=lambda s, keep: s.float().masked_fill(~keep, LOWEST).to(s.dtype),
)
def test_a_fill_that_overflows_hides_a_row_whole(t, row):
    def f(q, k, v, keep):
        return row(scores(q, k), keep).softmax(-1) @ v

    keep = t.keep_mask(6, 6)
    keep[2] = False
    result = t.run(f, *t.randns(3, 1, 2, 6, 8, dtype=BF16), keep)
    assert (t.fused, bool(result[:, :, 2].isnan().all())) == (ONE, True)


def test_a_result_that_is_written_before_its_gradient_is_taken(t):
    def attention(q, k, v):
        y = (q @ k.mT).softmax(-1) @ v
        y[..., :1] = 0
        return y

    t.run(attention, *t.randns(3, 2, 1, 5, 8, grad=True))
    assert t.fused == ONE


def test_softmax_in_place(t):
    def f(q, k, v):
        s = q @ k.mT
        s -= s.amax(-1, keepdim=True)
        s.exp_()
        return s.div_(s.sum(-1, keepdim=True)) @ v

    t.run(f, *t.randns(3, 2, 3, 6, 8))
    assert t.fused == ONE


def test_no_keys_give_zeros(t):
    def f(q, k, v, hide):
        return scores(q, k).masked_fill(hide, -INF).softmax(-1) @ v

    t.run(f, t.randn(1, 2, 3, 8), *t.randns(2, 1, 2, 0, 8), t.ints(2, 3, 0).bool())
    assert t.fused == ONE


def in_autocast(q, *rest):
    with torch.autocast(q.device.type, BF16):
        return sdpa(q, *rest)


@each(around_the_call=sdpa, inside_the_graph=in_autocast)
def test_autocast_rounds_the_stock_mask(t, row):
    """That turns the lowest float32 into -inf, and a row of it from an average into zeros."""
    bias = t.randn(8, 8)
    bias[2] = LOWEST
    operands = (*t.randns(3, 1, 2, 8, 8, dtype=BF16), bias)
    t.precise = F64
    with torch.autocast(t.device, BF16, enabled=row is sdpa):
        t.run(lambda *xs: row(*xs), *operands)
    assert (t.fused, t.arguments[0]["bias"].dtype) == (ONE, BF16)


@pytest.mark.inductor
def test_scale_that_changes_between_calls(t):
    def f(q, k, v, scale):
        return (q @ k.mT * scale / math.sqrt(q.size(-1))).softmax(-1) @ v

    for scale in (0.5, 2.0):
        t.run(f, *t.randns(3, 2, 3, 5, 4), scale, dynamic=True)
        assert (t.fused, t.arguments[0]["scale"]) == (ONE, scale / 2)


@pytest.mark.parametrize("need_weights", [True, False])
@in_both_settings
def test_multi_head_attention_module(t, kind, dynamic, need_weights):
    def f(layer, x, hide):
        return layer(x, x, x, attn_mask=hide, need_weights=need_weights)[0]

    layer = nn.MultiheadAttention(16, 2, batch_first=True, device=t.device, dtype=kind["dtype"])
    t.run(f, layer, t.randn(3, 5, 16, **kind), ~t.keep_mask(5, 5), dynamic=dynamic)
    assert t.fused == {"linear": 2, "attention": 1}


@in_both_settings
def test_scores_with_heads_after_queries(t, kind, dynamic):
    def attend(q, k, v, bias, keep):
        scores = torch.einsum("nqhc,nkhc->nqhk", q, k) * 0.2 + bias
        weights = scores.masked_fill(~keep[:, None], -torch.inf).softmax(-1)
        return torch.einsum("nqhk,nkhc->nqhc", weights, v)

    # With as many heads as queries, only the values tell if the axes are mistaken.
    q, (k, v) = t.randn(2, 4, 4, 16, **kind), t.randns(2, 2, 7, 4, 16, **kind)
    t.run(attend, q, k, v, t.randn(4, 7, **kind), t.keep_mask(4, 7), dynamic=dynamic)
    assert t.fused["attention"] == 1 and t.ops == ["attention"]


@in_both_settings
@pytest.mark.parametrize("sinks", [(2, 3), (2, 1), (3,), ()])
def test_sinks_along_any_axes(t, sinks, kind, dynamic):
    def attend(q, k, v, bias, sinks):
        scores = q @ k.expand_as(q).mT + bias
        column = sinks[..., None, None].expand(*scores.shape[:-1], 1)
        return torch.cat((scores, column), -1).softmax(-1)[..., :-1] @ v

    q, (k, v) = t.randn(4, 2, 3, 6, 16, scale=0.3, **kind), t.randns(2, 4, 2, 1, 6, 16, **kind)
    t.run(attend, q, k, v, t.randn(2, 1, 6, 6, **kind), t.randn(*sinks, **kind), dynamic=dynamic)
    assert t.fused == ONE


def test_queries_are_scaled_where_they_lie_in_a_packed_projection(t):
    def attend(packed):
        q, k, v = packed.permute(2, 0, 3, 1, 4).unbind(0)
        return ((q * 0.3) @ k.mT).softmax(-1) @ v

    t.run(attend, t.randn(2, 6, 3, 2, 16))
    assert (t.fused, t.arguments[0]["scale"]) == (ONE, 0.3) and "mul" not in t.others


def test_a_wider_mask_added_in_place(t):
    def attend(q, k, v, mask):
        scores = q @ k.mT
        scores += mask
        return scores.softmax(-1) @ v

    t.run(attend, *t.randns(3, 2, 3, 6, 16, dtype=BF16, scale=0.5), t.randn(6, 6))
    assert t.fused == ONE and set(t.others) <= {"relayout"}


def heads_first(x):
    return x.transpose(1, 2).contiguous()


@each(
    copied=(heads_first, 0),
    merged_and_parted=(lambda x: heads_first(x).flatten(0, 1).unflatten(0, (2, 3)), 0),
    scaled_first=(lambda x: heads_first(x * 0.5), 0),
    regrouped=(lambda x: heads_first(x).view(3, 2, 5, 16), 3),
    channels_apart=(lambda x: heads_first(x[..., ::2]), 3),
    not_aligned=(lambda x: heads_first(x[..., 2:10]), 3),
)
def test_copies_of_split_heads(t, row):
    split, copies = row
    t.run(lambda *xs: sdpa(*map(split, xs)), *t.randns(3, 2, 5, 3, 16, grad=True))
    assert (t.fused, t.others.count("contiguous")) == (ONE, copies)


def test_a_copy_of_heads_stays_if_their_source_is_then_written(t):
    def f(q, k, v):
        keys = heads_first(k)
        k.zero_()
        return sdpa(heads_first(q), keys, heads_first(v))

    t.run(f, *t.randns(3, 2, 5, 3, 16))
    assert t.others.count("contiguous") == 1
