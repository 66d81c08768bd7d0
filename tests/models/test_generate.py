"""transformers' `generate` chooses eager's tokens, with either kind of cache."""

import pytest
import torch
import transformers
from torch._dynamo.utils import counters

from support.zoo import GROUPED, Architecture

LLAMA = Architecture("LlamaForCausalLM", GROUPED, {})
SEARCHES = [{}, {"do_sample": True, "top_k": 5}, {"num_beams": 3}]


def generated(model, inputs, searches, **settings):
    def once(search):
        torch.manual_seed(1)
        return model.generate(**inputs, min_new_tokens=8, max_new_tokens=8, **search, **settings)

    return [once(search).tolist() for search in searches]


def ops_in(launches):
    return {step.op.name for launch in launches for step in launch.steps}


@pytest.fixture
def llama(device):
    counters.clear()
    return LLAMA.build("sdpa", device)


def test_a_static_cache(llama, recorded):
    config = transformers.CompileConfig(backend="fusedk", mode=None)
    config._compile_all_devices = True
    ours = generated(*llama, SEARCHES[:2], cache_implementation="static", compile_config=config)
    assert ours == generated(*llama, SEARCHES[:2])
    assert ops_in(recorded) >= {"attention", "cache_write", "gated_linear"}
    assert counters["stats"]["unique_graphs"] == 1


def test_a_growing_cache(llama, recorded):
    model, _ = llama
    eager = generated(*llama, SEARCHES)
    model.forward = torch.compile(model.forward, backend="fusedk", dynamic=True)
    assert generated(*llama, SEARCHES) == eager
    assert ops_in(recorded) >= {"attention", "cache_append", "gated_linear"}
    assert counters["stats"]["unique_graphs"] == 3  # As with `backend="eager"`.
