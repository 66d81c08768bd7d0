"""Models with linear attention, through `optimize`."""

import copy
import inspect
import pickle
import sys

import pytest
import torch
import transformers as hf
from torch._dynamo.utils import counters

import fusedk
from support.hybrids import MODELS, hybrid
from support.tensors import assert_agrees
from support.zoo import VOCABULARY

QUICK = {"remainder": "aten"}


def pair_of(name, device, **options):
    plain = hybrid(name).to(device)
    return fusedk.optimize(copy.deepcopy(plain), options=options), plain


def prompt(device, length):
    ids = torch.randint(3, VOCABULARY, (2, length), device=device)
    mask = torch.ones_like(ids)
    mask[1, :3] = 0
    return {"input_ids": ids, "attention_mask": mask}


each_model = pytest.mark.parametrize("name", MODELS)
each_remainder = pytest.mark.parametrize("remainder", ["inductor", "aten"])


@each_model
@each_remainder
def test_generating_from_prompts_of_any_length(device, recorded, remainder, name):
    fast, plain = pair_of(name, device, remainder=remainder)
    settings = {"max_new_tokens": 3, "output_logits": True, "return_dict_in_generate": True}
    graphs = []
    for length in (21, 70, 130):
        given = prompt(device, length)
        got, wanted = (model.generate(**given, **settings).logits for model in (fast, plain))
        torch.testing.assert_close(got, wanted, atol=2e-4, rtol=1e-4)
        graphs.append(counters["stats"]["unique_graphs"])
    assert graphs[0] == graphs[-1]
    assert sum(launch.entry == "linear_attention" for launch in recorded) == 3


@each_model
@each_remainder
def test_gradients(device, remainder, name):
    models, given = pair_of(name, device, remainder=remainder), prompt(device, 70)
    for model in models:
        model.train()(**given, labels=given["input_ids"], use_cache=False).loss.backward()
    for ours, theirs in zip(*(model.parameters() for model in models), strict=True):
        assert (ours.grad - theirs.grad).norm() <= 1e-3 * theirs.grad.norm()


@torch.no_grad()
def test_the_report_has_the_site_or_names_the_loop(device):
    (fast, plain), given = pair_of("Qwen3_5TextConfig", device, **QUICK), prompt(device, 9)
    report = fusedk.explain(fast, **given).to_dict()
    assert report["patterns"]["linear_attention"]["native"] == 1 and not report["remarks"]
    (remark,) = fusedk.explain(plain, **given).to_dict()["remarks"]
    assert "torch_chunk_gated_delta_rule" in remark and "fusedk.optimize(model)" in remark
    assert not any("forward" in vars(x) for x in plain.modules())
    assert_agrees(pickle.loads(pickle.dumps(fast))(**given).logits, plain(**given).logits)


@torch.no_grad()
def test_a_function_that_computes_something_else_stays(device, monkeypatch):
    module = sys.modules[hf.Qwen3_5ForCausalLM.__module__]
    stock = module.torch_chunk_gated_delta_rule

    def halved(query, key, value, *args, **kwargs):
        return stock(query, key, value / 2, *args, **kwargs)

    halved.__signature__ = inspect.signature(stock)
    monkeypatch.setattr(module, "torch_chunk_gated_delta_rule", halved)
    (fast, plain), given = pair_of("Qwen3_5TextConfig", device, **QUICK), prompt(device, 9)
    torch.testing.assert_close(fast(**given).logits, plain(**given).logits, atol=2e-4, rtol=1e-4)
    assert "a trial gave AssertionError" in fusedk.explain(fast, **given).to_dict()["remarks"][0]


@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this torch has no TorchScript")
def test_a_scripted_layer_is_passed_over():
    layer = torch.jit.script(torch.nn.ReLU())
    assert fusedk.optimize(torch.nn.Sequential(layer))[0] is layer
