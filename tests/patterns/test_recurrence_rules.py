import inspect

import pytest
import torch
import torch.nn.functional as F
from transformers.models.nemotron_h import modeling_nemotron_h as nemotron

from support.decoding import check_steps
from support.hybrids import MODELS, hybrid
from support.tables import each, in_both_settings


@pytest.mark.inductor
@pytest.mark.parametrize("name", MODELS)
def test_a_step_of_each_family(t, name):
    check_steps(t, hybrid(name).to(t.device), batch=2)
    assert t.all_fused["linear_attention"] == t.all_fused["short_convolution"] == 1
    assert not {"conv1d", "bmm"} & set(t.others)


def causal(x, weight, padding=3, start=None, **options):
    whole = F.conv1d(x.mT, weight, padding=padding, groups=x.shape[2] // weight.shape[1], **options)
    return F.silu(whole[..., start : (start or 0) + x.shape[1]]).mT


@in_both_settings
def test_a_causal_convolution(t, kind, dynamic):
    def layer(x, weight):
        return causal(x, weight, padding=weight.shape[2] - 1)

    t.run(layer, t.randn(2, 9, 6, **kind), t.randn(6, 1, 4, **kind), dynamic=dynamic)
    assert t.ops == ["short_convolution"]


@each(
    centred=(1, {"start": 1}),
    padded_less=(1, {"padding": 2}),
    dilated=(1, {"dilation": 2}),
    in_pairs=(2, {}),
)
def test_other_convolutions_stay(t, row):
    t.run(lambda x, w: causal(x, w, **row[1]), t.randn(2, 9, 6), t.randn(6, row[0], 4))
    assert not t.ops


def convolve(history, x, weight, keep=slice(1, None), between=lambda history: 0):
    window = torch.cat((history, x), -1)
    history.copy_(window[..., keep])
    seen = between(history)
    return F.silu(F.conv1d(window, weight, groups=6)[..., -1:]) + seen


@each(
    plain=({}, ["convolution_step"]),
    keeps_the_oldest=({"keep": slice(4)}, []),
    read_between=({"between": lambda history: history.sum()}, []),
)
def test_a_step_of_a_convolution(t, row):
    history, weight = t.randn(2, 6, 4), t.randn(6, 1, 4)
    step = lambda *given: convolve(*given, **row[0])  # noqa: E731
    for _ in range(2):
        t.run(step, history, t.randn(2, 6, 1), weight)
    assert t.ops == row[1]


def delta_rule(state, q, k, v, g, beta, axis=-2, early=False, returns_state=False):
    decayed = state * g.exp()[..., None, None]
    written = (v - (decayed * k[..., None]).sum(axis)) * beta[..., None]
    updated = decayed + k[..., None] * written[..., None, :]
    state.copy_(decayed if early else updated)
    output = (updated * q[..., None]).sum(-2)
    return (output, updated) if returns_state else output


@each(
    plain=({}, ["linear_attention_step"]),
    sums_over_columns=({"axis": -1}, []),
    stores_another_state=({"early": True}, []),
    returns_its_state=({"returns_state": True}, []),
)
def test_the_delta_rule_by_hand(t, row):
    state, step = t.randn(2, 3, 8, 8), lambda *given: delta_rule(*given, **row[0])
    for _ in range(2):
        t.run(step, state, *t.randns(3, 2, 3, 8), *t.randns(2, 2, 3))
    assert [op for op in t.ops if op != "einsum"] == row[1]


def to_a_latent(query, latent, rotated, weight):
    heads = F.linear(latent, weight).view(2, -1, 4, 40).transpose(1, 2)
    key, value = heads.split([16, 24], -1)
    key = torch.cat((key, rotated.expand(-1, 4, -1, -1)), -1)
    return F.scaled_dot_product_attention(query, key, value)


@pytest.mark.parametrize(
    ("queries", "grad", "ops"),
    [
        (1, False, ["latent_attention"]),
        (3, False, ["latent_attention"]),
        (12, False, ["einsum", "einsum", "attention"]),
        (1, True, ["linear", "attention"]),
    ],
)
def test_few_queries_meet_a_latent_unexpanded(t, queries, grad, ops):
    given = t.randn(2, 4, queries, 24), t.randn(2, 1, 20, 32), t.randn(2, 1, 20, 8)
    t.run(to_a_latent, *given, t.randn(160, 32, scale=0.2, grad=grad))
    assert t.ops == ops and t.fused == {"linear": 1, "attention": 1}


def scan_of(t, tokens, grad=False, first=True):
    given = t.randn(2, tokens, 4, 3, grad=grad), t.randn(2, tokens, 4).abs(), -t.randn(4).abs()
    return *given, *t.randns(2, 2, tokens, 2, 5, grad=grad), t.randn(2, 4, 3, 5) if first else None


def scan(x, dt, a, b, c, state):
    stock = inspect.unwrap(nemotron.mamba2_chunk_scan)
    y, last = stock(x, dt, a, b, c, 8, initial_states=state, return_final_states=True)
    return y * 2, last * 2


@pytest.mark.parametrize(("tokens", "grad", "first"), [(21, True, True), (16, False, False)])
def test_the_scan_of_mamba(t, tokens, grad, first):
    t.run(scan, *scan_of(t, tokens, grad, first))
    assert t.ops == ["linear_attention"] and "cumsum" not in t.others


def test_a_scan_whose_decays_differ_stays(t, monkeypatch):
    stock = nemotron.segment_sum
    monkeypatch.setattr(nemotron, "segment_sum", lambda logs: stock(logs).mT)
    t.run(scan, *scan_of(t, 12))
    assert "linear_attention" not in t.ops
