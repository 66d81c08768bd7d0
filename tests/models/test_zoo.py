"""Architectures from transformers: every site is fused, and the results are eager's."""

import pytest
import torch

from support.cuts import lists_cut_at_random
from support.decoding import check_steps
from support.tensors import BF16
from support.zoo import ZOO

# The others spell sdpa as one of these does.
WITH_SDPA = ("gemma3", "deepseek_v3", "gpt2", "bert", "t5")


def forward(model, inputs):
    return model(**inputs)


@pytest.fixture(autouse=True)
def exact_convolutions(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)


@pytest.mark.parametrize(
    ("name", "attention"), [*((name, "eager") for name in ZOO), *((n, "sdpa") for n in WITH_SDPA)]
)
@torch.no_grad()
def test_every_site_is_fused(t, name, attention):
    t.run(forward, *ZOO[name].build(attention, t.device), fullgraph=False)
    assert (t.all_fused, t.missed) == (ZOO[name].sites, [])


@pytest.mark.parametrize(
    ("name", "attention"), [("gemma2", "eager"), ("gptj", "eager"), ("olmo2", "sdpa")]
)
@torch.no_grad()
def test_bfloat16(t, name, attention):
    t.run(forward, *ZOO[name].build(attention, t.device, BF16))
    assert (t.fused, t.missed) == (ZOO[name].sites, [])


@torch.no_grad()
def test_one_graph_serves_every_length(t):
    model, inputs = ZOO["phi3"].build("eager", t.device)
    for length in (13, 9, 6):
        t.run(forward, model, {n: x[:, :length].clone() for n, x in inputs.items()}, dynamic=True)
    assert (t.fused, t.graphs) == (ZOO["phi3"].sites, 1)


@torch.no_grad()
def test_checkpointing_that_is_enabled_costs_evaluation_nothing(t):
    model, inputs = ZOO["llama"].build("sdpa", t.device)
    model.gradient_checkpointing_enable()
    t.run(forward, model, inputs, fullgraph=False)  # Torch 2.11 stops at `requires_grad_`.
    assert (t.all_fused, t.missed) == (ZOO["llama"].sites, [])


@pytest.mark.parametrize(
    ("name", "cache", "writes", "cuts"),
    [
        ("gpt2", "dynamic", {"cache_append"}, 0),
        ("llama", "static", {"cache_write", "claim_slots"}, 0),
        ("llama", "static", {"cache_write", "claim_slots"}, 0.2),
        ("qwen3", "static", {"cache_write", "claim_slots"}, 0.3),
        ("mistral", "static", {"cache_roll"}, 0.1),
    ],
)
def test_decoding(t, name, cache, writes, cuts):
    model, _ = ZOO[name].build("sdpa", t.device)
    with lists_cut_at_random(cuts, seed=0):
        check_steps(t, model, batch=2, static=cache == "static")
    assert (t.fused, t.missed) == (ZOO[name].sites, [])
    assert {op for op in t.ops if op.startswith(("cache", "claim"))} == writes
