import math

import einops
import pytest
import torch
import torch.nn.functional as F

from support.formulas import gated_mlp
from support.tables import each, in_both_settings
from support.tensors import BF16, F64


def flattened(x, w, b):
    return torch.addmm(b, x.view(-1, x.size(-1)), w.t()).view(*x.shape[:-1], w.size(0))


def bias_in_place(x, w, b):
    y = x @ w.T
    y += b
    return y


@in_both_settings
@each(
    stock=F.linear,
    operator=lambda x, w, b: b + x @ w.mT,
    keywords=lambda x, w, b: F.linear(input=x, weight=w).add(other=b[None, None]),
    overloads=lambda x, w, b: torch.ops.aten.linear.default(x, w, b),
    flattened=flattened,
    bias_in_place=bias_in_place,
)
def test_linear_with_bias_is_one_op(t, row, kind, dynamic):
    operands = t.randn(2, 3, 8, **kind), t.randn(6, 8, **kind), t.randn(6, **kind)
    t.run(row, *operands, dynamic=dynamic)
    assert (t.fused, t.others) == ({"linear": 1}, [])


def tanh_gelu(y, cubic=0.044715):
    return 0.5 * y * (1 + torch.tanh(math.sqrt(2 / math.pi) * (y + cubic * y.pow(3))))


@each(
    relu=(torch.relu, "relu"),
    relu_in_place=(torch.relu_, "relu"),
    relu_squared=(lambda y: F.relu(y) ** 2, "relu_squared"),
    silu=(F.silu, "silu"),
    silu_as_product=(lambda y: y * torch.sigmoid(y), "silu"),
    silu_as_quotient=(lambda y: y / (1 + torch.exp(-y)), "silu"),
    gelu=(F.gelu, "gelu"),
    gelu_from_erf=(lambda y: y * 0.5 * (1.0 + torch.erf(y / math.sqrt(2.0))), "gelu"),
    gelu_tanh=(lambda y: F.gelu(y, approximate="tanh"), "gelu_tanh"),
    gelu_from_tanh=(tanh_gelu, "gelu_tanh"),
    gelu_factored=(
        lambda y: y * 0.5 * (1 + torch.tanh(0.79788456 * y * (1 + 0.044715 * y * y))),
        "gelu_tanh",
    ),
    gelu_sigmoid=(lambda y: y * torch.sigmoid(1.702 * y), "gelu_sigmoid"),
    sigmoid=(torch.special.expit, "sigmoid"),
    tanh=(torch.tanh, "tanh"),
    after_idle_dropout=(lambda y: F.dropout(y, 0.1, False, inplace=True).relu(), "relu"),
)
def test_activation_and_residual_are_absorbed(t, row):
    activation, name = row
    x, w = t.randns(2, 8, 8, scale=0.6, grad=True)
    t.run(lambda x, w, b: x + activation(F.linear(x, w, b)), x, w, t.randn(8, grad=True))
    assert (t.ops, t.others, t.arguments[0]["activation"]) == (["linear"], [], name)


@each(
    other_cubic=lambda y: tanh_gelu(y, 0.05),
    other_slope=lambda y: y * torch.sigmoid(1.5 * y),
    leaky=F.leaky_relu,
    doubled=lambda y: y + y,
)
def test_other_functions_are_not_absorbed(t, row):
    t.run(lambda x, w: row(F.linear(x, w)), *t.randns(2, 8, 8))
    assert (t.ops, t.arguments[0]["activation"]) == (["linear"], None)


def test_an_activation_after_the_residual_stays(t):
    t.run(lambda x, w: (x + F.linear(x, w)).relu(), *t.randns(2, 8, 8))
    assert (t.fused, t.others) == ({"linear": 1}, ["relu"])


@pytest.mark.parametrize("narrowed", [True, False])
def test_an_activation_in_float32_is_absorbed_if_it_is_rounded_at_once(t, narrowed):
    def model(x, w):
        y = tanh_gelu(F.linear(x, w).float())
        return y.to(BF16) if narrowed else y

    t.run(model, *t.randns(2, 8, 8, dtype=BF16, scale=0.6, grad=True))
    assert t.arguments[0]["activation"] == ("gelu_tanh" if narrowed else None)


def test_flattened_rows_under_autocast(t):
    t.precise = F64
    with torch.autocast(t.device, BF16):
        t.run(lambda *xs: flattened(*xs).tanh(), t.randn(2, 3, 8), t.randn(6, 8), t.randn(6))
    assert (t.ops, set(t.others)) == (["linear"], {"to"})


def test_regrouped_rows_keep_their_views(t):
    t.run(lambda x, w: F.linear(x.view(6, 8), w).view(4, 3, 4), t.randn(4, 3, 4), t.randn(8, 8))
    assert t.arguments[0]["x"].shape == (6, 8)


@in_both_settings
@each(
    silu=lambda x, g, u: F.silu(F.linear(x, g)) * F.linear(x, u),
    up_first=lambda x, g, u: (x @ u.T) * F.gelu(x @ g.T),
    three_factors=lambda x, g, u: (x @ u.T) * (y := x @ g.T) * y.sigmoid(),
)
def test_gated_pair_is_one_op(t, row, kind, dynamic):
    t.run(row, t.randn(2, 3, 8, **kind), *t.randns(2, 6, 8, **kind), dynamic=dynamic)
    assert (t.fused, t.ops, t.others) == ({"linear": 2, "gated_mlp": 1}, ["gated_linear"], [])


@in_both_settings
@each(
    chunks=lambda y: F.silu((parts := y.chunk(2, -1))[0]) * parts[1],
    gate_last=lambda y: F.gelu(y[..., y.size(-1) // 2 :]) * y[..., : y.size(-1) // 2],
    interleaved=lambda y: F.silu(y[..., ::2]) * y[..., 1::2],
    stock_glu=F.glu,
)
def test_packed_gated_pair_is_one_op(t, row, kind, dynamic):
    operands = t.randn(2, 3, 8, **kind), t.randn(12, 8, **kind), t.randn(12, **kind)
    t.run(lambda *operands: row(F.linear(*operands)), *operands, dynamic=dynamic)
    assert (t.fused, t.ops, t.others) == ({"linear": 1, "gated_mlp": 1}, ["gated_linear"], [])


def test_gated_pair_under_autocast(t):
    t.precise = F64
    with torch.autocast(t.device, BF16):
        t.run(gated_mlp, *t.randns(4, 8, 8, grad=True))
    assert t.fused == {"linear": 3, "gated_mlp": 1}


def test_the_down_projection_joins_the_pair_only_for_a_gradient(t):
    t.run(gated_mlp, *t.randns(4, 8, 8, grad=True))
    assert (t.fused, t.ops) == ({"linear": 3, "gated_mlp": 1}, ["gated_mlp"])
    t.run(gated_mlp, *t.randns(4, 8, 8))
    assert t.ops == ["gated_linear", "linear"]


def test_gate_and_up_of_different_inputs(t):
    t.run(lambda x, y, w: F.silu(x @ w) * (y @ w), *t.randns(3, 8, 8))
    assert t.fused == {"linear": 2}
    assert t.missed == ["the gate and the up projection read different tensors"]


def test_halves_of_rows_are_no_gated_pair(t):
    t.run(lambda x, w: F.silu((y := x @ w)[:4]) * y[4:], *t.randns(2, 8, 8))
    assert t.fused == {"linear": 1}


@in_both_settings
@each(
    projection=(lambda x, w: torch.einsum("btd,de->bte", x, w), "linear"),
    weight_first=(lambda x, w: torch.einsum("ed,...d->...e", w, x), "linear"),
    from_einops=(lambda x, w: einops.einsum(x, w, "b t d, d out -> b t out"), "linear"),
    permuted_rows=(lambda x, w: torch.einsum("btd,de->tbe", x, w), "einsum"),
    three_operands=(lambda x, w: torch.einsum("btd,de,bse->bts", [x, w, x]), "einsum"),
)
def test_einsum(t, row, kind, dynamic):
    t.run(row[0], t.randn(4, 4, 4, **kind), t.randn(4, 4, **kind), dynamic=dynamic)
    assert (t.fused, t.ops) == ({"einsum": 1}, [row[1]])


def test_einsum_of_one_operand_is_no_site(t):
    t.run(lambda x: torch.einsum("ii->i", x), t.randn(4, 4))
    assert (t.fused, t.missed) == ({}, [])


def test_a_constant_that_changes_between_calls(t):
    def f(x, w, slope):
        return (y := x @ w) * torch.sigmoid(y * slope)

    for slope, name in ((1.702, "gelu_sigmoid"), (3.0, None)):
        t.run(f, *t.randns(2, 8, 8), slope, dynamic=True)
        assert t.arguments[0]["activation"] == name


@each(
    of_tokens=(lambda x: x[:, 2:], False, []),
    of_channels=(lambda x: x[..., :8], False, ["contiguous"]),
    in_training=(lambda x: x[:, 2:], True, ["contiguous"]),
)
def test_the_copy_of_a_slice(t, row):
    part, grad, others = row
    x = t.randn(3, 6, 16)
    weight = t.randn(4, part(x).shape[-1], grad=grad)
    t.run(lambda x, w: F.linear(part(x).contiguous(), w), x, weight)
    assert (t.fused, t.others) == ({"linear": 1}, others)
