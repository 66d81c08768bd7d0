"""The launches of linear attention's layers, and of attention to a latent."""

import pytest
import torch
import transformers as hf

from support.decoding import check_steps
from support.hybrids import MODELS, hybrid
from support.tensors import BF16
from support.trial import Trial
from support.zoo import GROUPED, VOCABULARY


@pytest.mark.parametrize("name", MODELS)
def test_one_launch_convolves_and_updates_both_states(launches, hopper, name):
    check_steps(Trial(torch.empty(0).device), hybrid(name), batch=2, steps=3)
    steps = [x for x in launches if x.entry == "linear_attention_step"]
    assert len(steps) == 3
    if name != "KimiLinearConfig":  # Its gate is left to Inductor, between the two.
        assert all(x.constants["CONVOLVES"] and x.dependent for x in steps)


@torch.no_grad()
@pytest.mark.parametrize("static", [True, False])
def test_a_latent_cache_is_not_expanded(launches, hopper, static):
    widths = {"kv_lora_rank": 64, "qk_rope_head_dim": 16, "qk_nope_head_dim": 16, "v_head_dim": 16}
    sizes = GROUPED | {"num_hidden_layers": 1, "num_key_value_heads": 4, "q_lora_rank": None}
    config = hf.DeepseekV3Config(**sizes, **widths, initializer_range=0.1)
    model = hf.AutoModelForCausalLM.from_config(config, dtype=BF16).eval()
    compiled = torch.compile(model, backend="fusedk", options={"remainder": "aten"})
    kind, slots = (hf.StaticCache, {"max_cache_len": 48}) if static else (hf.DynamicCache, {})
    ours, theirs = (kind(config=config, **slots) for _ in "ab")
    ids = torch.randint(VOCABULARY, (2, 38))
    for token in ids.split([35, 1, 1, 1], 1):
        got = compiled(token.clone(), past_key_values=ours).logits
        wanted = model(token, past_key_values=theirs).logits
        assert (got - wanted).norm() < 0.02 * wanted.norm()
    assert sum(x.entry == "latent_attention" for x in launches) == 3
    if not static:  # In the prompt only the rotated part of the keys is copied.
        assert sum(x.steps[0].op.name == "concatenate" for x in launches) == 1
