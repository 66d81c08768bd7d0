"""Each op against its formula, written another way and computed in float64."""

import itertools
import math

import pytest
import torch

from fusedk.lowering import ops
from support.tables import each
from support.tensors import BF16, F16, F32, INF

ERROR = {F32: 1e-5, F16: 4e-3, BF16: 3e-2}
in_each_dtype = pytest.mark.parametrize("dtype", ERROR, ids=str)


def assert_near(got, exact, dtype):
    assert got.dtype == dtype
    torch.testing.assert_close(
        got.double(), exact, atol=ERROR[dtype], rtol=ERROR[dtype], equal_nan=True
    )


def wide(*tensors):
    return [x.double() for x in tensors]


def logistic(y):
    return 1 / (1 + (-y).exp())


ACTIVATIONS = {
    None: lambda y: y,
    "relu": lambda y: (y + y.abs()) / 2,
    "relu_squared": lambda y: y * (y + y.abs()) / 2,
    "silu": lambda y: y * logistic(y),
    "gelu": lambda y: y * torch.special.ndtr(y),
    "gelu_tanh": lambda y: y * logistic(math.sqrt(8 / math.pi) * (y + 0.044715 * y**3)),
    "gelu_sigmoid": lambda y: y * logistic(1.702 * y),
    "sigmoid": logistic,
    "tanh": lambda y: 2 * logistic(2 * y) - 1,
}


def product(x, weight, bias):
    return (x.double()[..., None, :] * weight).sum(-1) + bias


@pytest.mark.parametrize(("name", "dtype"), list(zip(ACTIVATIONS, itertools.cycle(ERROR))))
def test_linear_and_gated_linear(t, name, dtype):
    x, residual = t.randn(2, 3, 16, dtype=dtype), t.randn(2, 3, 8, dtype=dtype)
    gate, up = t.randns(2, 8, 16, dtype=dtype, scale=0.25)
    gate_bias, up_bias = t.randns(2, 8, dtype=dtype)
    activated = ACTIVATIONS[name](product(x, gate, gate_bias))
    assert_near(ops.linear(x, gate, gate_bias, name, residual), activated + residual, dtype)
    if name is not None:
        got = ops.gated_linear(x, gate, up, gate_bias, up_bias, name)
        assert_near(got, activated * product(x, up, up_bias), dtype)


def unit_rows(x, eps):
    return x / (torch.linalg.vector_norm(x, dim=-1, keepdim=True) ** 2 / x.size(-1) + eps).sqrt()


@in_each_dtype
def test_norms(t, dtype):
    x, (weight, bias) = t.randn(3, 40, dtype=dtype) + 1, t.randns(2, 40, dtype=dtype)
    rows, gain = wide(x, weight)
    assert_near(ops.rms_norm(x, weight, 0.3, 1.0), unit_rows(rows, 0.3) * (gain + 1), dtype)
    assert_near(ops.rms_norm(x, dtype=F32), unit_rows(rows, 1e-6), F32)
    centred = rows - rows.sum(-1, keepdim=True) / 40
    assert_near(ops.layer_norm(x, weight, bias, 0.3), unit_rows(centred, 0.3) * gain + bias, dtype)


def test_rounding_comes_before_the_weight(t):
    rows = ops.rms_norm(t.randn(3, 40), t.tensor([3.0] * 40), rounding=BF16) / 3
    assert torch.equal(rows, rows.to(BF16).float())


@in_each_dtype
@each(
    halves=("halves", [0, 1, 2, 3, 4, 5], [0, 1, 2, 3, 4, 5]),
    adjacent=("adjacent", [0, 2, 4, 1, 3, 5], [0, 2, 4, 1, 3, 5]),
    adjacent_to_halves=("adjacent_to_halves", [0, 2, 4, 1, 3, 5], [0, 1, 2, 3, 4, 5]),
)
def test_rotary_multiplies_complex_numbers(t, row, dtype):
    pairing, taken, stored = row
    x, angles = t.randn(2, 5, 8, dtype=dtype), t.randn(5, 3)
    exact = x.double()
    turned = torch.complex(*exact[..., taken].chunk(2, -1)) * (1j * angles.double()).exp()
    exact[..., stored] = torch.cat((turned.real, turned.imag), -1)
    assert_near(ops.rotary(x, angles.cos(), angles.sin(), pairing, 6), exact, dtype)
    full = angles.new_empty(5, 6)
    full[:, taken] = angles.repeat(1, 2)
    assert_near(ops.rotary(x, full.cos(), full.sin(), pairing, 6), exact, dtype)


def attention_by_heads(query, key, value, options):
    query, key, value = wide(query, key, value)
    results = []
    for head in range(query.size(1)):
        group = head * key.size(1) // query.size(1)
        s = (query[:, head, :, None] * key[:, group, None]).sum(-1)
        s *= options.get("scale", query.size(-1) ** -0.5)
        if cap := options.get("soft_cap"):
            s = cap * (s / cap).tanh()
        s += options["bias"][head] if "bias" in options else 0
        keep = options.get("mask", torch.ones_like(s, dtype=torch.bool))
        s[~(keep.tril() if options.get("causal") else keep).expand_as(s)] = options.get(
            "masked_score", -INF
        )
        total = s.exp().sum(-1, keepdim=True)
        total += options["sinks"][head].double().exp() if "sinks" in options else 0
        weights = s.exp() / total
        results.append(
            (weights if options.get("nan_if_empty") else weights.nan_to_num()) @ value[:, group]
        )
    return torch.stack(results, 1)


@pytest.mark.parametrize("dtype", [F32, BF16], ids=str)
@pytest.mark.parametrize(
    "names",
    [
        "",
        "scale causal",
        "mask",
        "mask causal",
        "mask nan_if_empty",
        "mask masked_score",
        "mask bias",
        "bias soft_cap round_scores",
        "mask sinks",
    ],
)
def test_attention(t, names, dtype):
    query = t.randn(2, 4, 3, 16, dtype=dtype)
    key, value = t.randn(2, 2, 7, 16, dtype=dtype), t.randn(2, 2, 7, 8, dtype=dtype)
    mask = t.keep_mask(3, 7)
    mask[1] = False
    tensors = {"mask": mask, "bias": t.randn(4, 3, 7, dtype=dtype), "sinks": t.randn(4)}
    known = tensors | {"scale": 0.4, "soft_cap": 0.8, "masked_score": -2.0}
    options = {name: known.get(name, True) for name in names.split()}
    exact = attention_by_heads(query, key, value, options)
    assert_near(ops.attention(query, key, value, **options), exact, dtype)
    assert_near(ops.attention.reference(query, key, value, **options), exact, dtype)


@in_each_dtype
def test_einsum(t, dtype):
    a, b = t.randn(2, 3, 4, dtype=dtype), t.randn(5, 4, 2, dtype=dtype)
    exact = (a.double()[None] * b.permute(0, 2, 1)[:, :, None]).sum((1, 3))
    assert_near(ops.einsum("bik,jkb->ji", [a, b]), exact, dtype)


def test_cache_ops(t):
    cache, new = t.randn(2, 5, 4), t.randn(2, 2, 4)
    slots, (first, second) = list(cache.clone().unbind(1)), new.unbind(1)
    assert torch.equal(ops.cache_append(cache, 1, new), torch.stack([*slots, first, second], 1))
    ops.cache_write(cache, 1, t.tensor([3, 0], torch.int32), new)
    slots[3], slots[0] = first, second
    assert torch.equal(cache, torch.stack(slots, 1))
    ops.cache_write(cache, -2, t.tensor([-1, -4]), new, wrap=True)
    slots[-1], slots[-4] = first, second
    assert torch.equal(cache, torch.stack(slots, 1))
    ops.cache_roll(cache, 1, new[:, 1:])
    assert torch.equal(cache, torch.stack([*slots[1:], second], 1))


def test_claim_slots(t):
    length = t.tensor(4)
    assert [ops.claim_slots(length, n).tolist() for n in (2, 1)] == [[4, 5], [6]]
    assert length == 7
