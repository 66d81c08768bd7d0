import pytest
import torch
import torch.nn.functional as F

from support.formulas import rmsnorm
from support.tables import each, in_both_settings
from support.tensors import BF16, F32

EPS = 1e-2


def mean(x):
    return x.mean(-1, keepdim=True)


def total(x):
    return x.sum(-1, keepdim=True)


def unit(x):
    return x * torch.rsqrt(mean(x.pow(2)) + EPS)


def centred(x):
    return x - mean(x)


def variance(x):
    return x.var(-1, keepdim=True, unbiased=False)


@in_both_settings
@each(
    cast_before_weight=lambda x, w: w * unit(x.float()).to(x.dtype),
    cast_after_weight=lambda x, w: (w * unit(x.float())).to(x.dtype),
    offset_weight=lambda x, w: (unit(x.float()) * (1.0 + w.float())).type_as(x),
    uncast_rows=lambda x, w: w * (x * torch.rsqrt(mean(x.float() ** 2) + EPS)).to(w.dtype),
    divided=lambda x, w: x / torch.sqrt(EPS + mean(x * x)) * w,
    weight_first=lambda x, w: w * x / (mean(x.square()) + EPS) ** 0.5,
    weighted_factor=lambda x, w: w * (mean(x**2) + EPS) ** -0.5 * x,
    one_over_root=lambda x, w: x * (1 / (mean(x**2) + EPS).sqrt()) * w,
    sum_over_width=lambda x, w: x * (total(x * x) / x.shape[-1] + EPS).rsqrt() * w,
    axis_put_back=lambda x, w: x * (x.pow(2).mean(2)[..., None] + EPS).rsqrt() * w,
    in_place=lambda x, w: (x * x.pow(2).mean(-1, True).add_(EPS).rsqrt()).mul_(w),
    synonyms=lambda x, w: torch.multiply(torch.divide(x, mean(x**2).add(EPS).sqrt()), w),
    stock=lambda x, w: F.rms_norm(x, x.shape[-1:], w, EPS),
    stock_with_default_eps=lambda x, w: F.rms_norm(x, x.shape[-1:]) * w[None, None],
)
def test_rms_norm_is_one_op(t, row, kind, dynamic):
    t.run(row, t.randn(2, 3, 24, scale=0.05, **kind), t.randn(24, **kind), dynamic=dynamic)
    assert (t.fused, t.missed, t.others) == ({"rmsnorm": 1}, [], [])


def from_both_moments(x, w, b):
    var, centre = torch.var_mean(x, -1, keepdim=True, correction=0)
    return (x - centre) * (var + EPS).rsqrt() * w + b


@in_both_settings
@each(
    stock=lambda x, w, b: F.layer_norm(x, w.shape, w, b, EPS),
    stock_in_float32=lambda x, w, b: F.layer_norm(x.float(), w.shape).to(x.dtype) * w + b,
    variance=lambda x, w, b: w * (centred(x) / (variance(x) + EPS).sqrt()) + b,
    weight_first=lambda x, w, b: w * centred(x) / (variance(x) + EPS).sqrt() + b,
    mean_square=lambda x, w, b: centred(x) * (mean(centred(x) ** 2) + EPS).rsqrt() * w + b,
    raw_moments=lambda x, w, b: centred(x) * (mean(x**2) - mean(x) ** 2 + EPS).rsqrt() * w + b,
    deviation=lambda x, w, b: centred(x) / x.std(-1, keepdim=True, correction=0) * w + b,
    both_moments=from_both_moments,
)
def test_layer_norm_is_one_op(t, row, kind, dynamic):
    t.run(row, t.randn(2, 3, 24, scale=0.2, **kind), *t.randns(2, 24, **kind), dynamic=dynamic)
    assert (t.fused, t.missed, t.others) == ({"layernorm": 1}, [], [])


def test_stock_norms_over_several_axes(t):
    def f(x, w, b):
        return F.layer_norm(x, (4, 6), w, b), F.rms_norm(x.transpose(0, 1), (3, 6))

    t.run(f, t.randn(3, 4, 6, grad=True), *t.randns(2, 4, 6, grad=True))
    assert t.fused == {"layernorm": 1, "rmsnorm": 1}


@each(
    before_weight=(lambda x, w: w * unit(x.float()).to(x.dtype), BF16),
    after_weight=(lambda x, w: (w * unit(x.float())).to(x.dtype), None),
)
def test_rounding_stays_where_the_model_has_it(t, row):
    t.run(row[0], t.randn(4, 16, dtype=BF16), t.randn(16, dtype=BF16))
    assert [call["rounding"] for call in t.arguments] == [row[1]]


@each(
    unbiased=(lambda x: centred(x) / (x.var(-1, keepdim=True) + EPS).sqrt(), "pass correction=0"),
    eps_outside=(lambda x: centred(x) / (x.std(-1, False, True) + EPS), "after the square root"),
    centre_of_columns=(lambda x: (x - x.mean(0, True)) / (variance(x) + EPS).sqrt(), "axis 0"),
    two_axes=(lambda x: x * (x.pow(2).mean((0, 1), True) + EPS).rsqrt(), "the axes [0, 1]"),
    eps_tensor=(lambda x: x * (mean(x * x) + x[0].abs()).rsqrt(), "eps is a tensor"),
    float64=(lambda x: unit(x.double()), "float64"),
    mean_then_sum=(
        lambda x: (c := x - total(x) / 8) * (total(c * c) + EPS).rsqrt(),
        "a sum, not a mean",
    ),
)
def test_near_misses_say_why(t, row):
    t.run(row[0], t.randn(8, 8))
    assert t.fused == {}
    assert [row[1] in reason for reason in t.missed] == [True]


@each(
    other_divisor=lambda x: x * (total(x * x) / 7 + EPS).rsqrt(),
    no_axes=lambda x: x[0, 0].sum(-1) / 2,
    axis_put_elsewhere=lambda x: x * (x.pow(2).mean(-1)[None] + EPS).rsqrt(),
)
def test_other_averages_are_not_fused(t, row):
    t.run(row, t.randn(8, 8))
    assert t.fused == {}


def test_a_norm_is_not_its_own_weight(t):
    t.run(lambda x: (y := unit(x)) * y, t.randn(8))
    assert (t.fused, t.others) == ({"rmsnorm": 1}, ["mul"])


@pytest.mark.parametrize("remainder", ["aten", "inductor"])
def test_eps_that_changes_between_calls(t, remainder):
    t.remainder = remainder
    for eps in (1e-2, 0.5):
        t.run(rmsnorm, t.randn(3, 8, scale=0.1), t.randn(8), eps, dynamic=True)
        assert (t.fused, t.arguments[0]["eps"]) == ({"rmsnorm": 1}, eps)


def test_default_eps_is_that_of_stock(t):
    for dtype in (F32, BF16):
        t.run(lambda x: F.rms_norm(x, (8,)), t.randn(3, 8, scale=1e-4, dtype=dtype))
        assert t.fused == {"rmsnorm": 1}
