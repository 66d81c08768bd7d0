"""`generate_batch` of an optimised model gives the plain model's tokens."""

import copy
import logging

import pytest
import torch
import transformers as hf
from torch._dynamo.utils import counters

import fusedk
from fusedk.generation import packed
from support.zoo import GROUPED, VOCABULARY, ZOO, Architecture

LLAMA = Architecture("LlamaForCausalLM", GROUPED | {"num_hidden_layers": 2}, {})
QUICK = {"remainder": "aten"}


def tokens_of(model, prompts, blocks=48, **settings):
    search = hf.GenerationConfig(max_new_tokens=7, do_sample=False, eos_token_id=5)
    sizes = {"num_blocks": blocks, "block_size": 8, "max_batch_tokens": 24}
    outputs = model.generate_batch(
        prompts, search, hf.ContinuousBatchingConfig(**sizes, **settings)
    )
    assert len(outputs) == len(prompts) and not any(x.error for x in outputs.values())
    return [x.generated_tokens for x in outputs.values()]


def prompts_of(*lengths):
    return [torch.randint(6, VOCABULARY, (n,)).tolist() for n in lengths]


@pytest.fixture
def remarks(caplog):
    caplog.set_level(logging.INFO, "fusedk")
    return lambda: [x for x in caplog.messages if "stock attention" in x]


def test_prompts_that_are_cut_shared_and_mixed_with_steps(device, remarks):
    plain, _ = LLAMA.build("sdpa", device)
    fast = fusedk.optimize(copy.deepcopy(plain))
    prompts = prompts_of(1, 30, 9, 2, 17, 5, 1, 11, 3, 26, 4)
    prompts.append(prompts[1][:20] + prompts[2])
    counters.clear()
    assert tokens_of(fast, prompts) == tokens_of(plain, prompts)
    graphs = counters["stats"]["unique_graphs"]
    assert tokens_of(fast, prompts[2:3], blocks=20) == tokens_of(plain, prompts[2:3])
    assert counters["stats"]["unique_graphs"] == graphs == 2
    assert not remarks() and fast.config._attn_implementation == "sdpa"


def test_a_window_stays_with_the_stock_attention(device, remarks):
    plain, _ = ZOO["mistral"].build("sdpa", device)
    fast, prompts = fusedk.optimize(copy.deepcopy(plain), options=QUICK), prompts_of(3)
    with torch.compiler.set_stance("force_eager"):
        assert tokens_of(fast, prompts) == tokens_of(plain, prompts)
    assert "have a window" in remarks()[-1]


def test_the_trial_finds_a_wrong_attention(device, remarks, monkeypatch):
    right = packed.paged_attention
    monkeypatch.setattr(packed, "paged_attention", lambda *x, **k: right(*x[:4], x[4] - 1, **k))
    plain, _ = LLAMA.build("sdpa", device)
    fast, prompts = fusedk.optimize(copy.deepcopy(plain), options=QUICK), prompts_of(4)
    with torch.compiler.set_stance("force_eager"):
        assert tokens_of(fast, prompts) == tokens_of(plain, prompts)
    assert "its logits differ" in remarks()[-1]
