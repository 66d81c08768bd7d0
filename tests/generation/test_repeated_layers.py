"""Under `optimize`, Dynamo traces equal layers once, and the result is still each layer's own."""

import copy
import gc
import weakref
from dataclasses import replace

import pytest
import torch
import transformers as hf

import fusedk
from fusedk import backend, repeats
from support.zoo import ZOO

QUICK = {"remainder": "aten"}


@pytest.fixture
def repeated(monkeypatch):
    """How many layers of each graph were not traced."""
    counts = []

    def counting(module):
        counts.append(sum(node.target is repeats.repeat_layer for node in module.graph.nodes))
        repeats.expand_repeats(module)

    monkeypatch.setattr(backend, "expand_repeats", counting)
    with torch.no_grad():
        yield counts


def deep(name, device, options=QUICK, **fields):
    depth = {"n_layer" if name == "gpt2" else "num_hidden_layers": 4}
    fields = ZOO[name].fields | depth | fields
    plain, inputs = replace(ZOO[name], fields=fields).build("sdpa", device)
    return plain, fusedk.optimize(copy.deepcopy(plain), options=options), inputs


def assert_agree(plain, fast, inputs, **given):
    got, wanted = fast(**inputs, **given), plain(**inputs, **given)
    real = inputs["attention_mask"].bool()
    torch.testing.assert_close(got[0][real], wanted[0][real], rtol=1e-4, atol=1e-4)
    return got, wanted


@pytest.mark.parametrize(
    ("name", "fields", "count"),
    [
        ("qwen3_moe", {}, 3),
        ("bert", {}, 3),
        ("gpt2", {}, 3),
        ("gpt2", {"scale_attn_by_inverse_layer_idx": True}, 0),
        ("gemma3", {"layer_types": ["sliding_attention", "full_attention"] * 2}, 2),
    ],
    ids=str,
)
def test_only_equal_layers_repeat(device, repeated, name, fields, count):
    assert_agree(*deep(name, device, **fields), use_cache=False)
    assert repeated == [count]


def test_each_layer_fills_its_own_growing_cache(device, repeated):
    plain, fast, inputs = deep("llama", device)
    got, wanted = assert_agree(plain, fast, inputs)
    step = {"input_ids": inputs["input_ids"][:, -1:]}
    logits = (
        m(**step, past_key_values=x.past_key_values).logits[0]
        for m, x in ((fast, got), (plain, wanted))
    )
    torch.testing.assert_close(*logits, rtol=1e-4, atol=1e-4)
    assert repeated == [3, 3] and got.past_key_values.get_seq_length(3) == 14


def test_a_static_cache_through_inductor_is_one_list(device, repeated, recorded):
    plain, fast, inputs = deep("llama", device, options={})
    caches = [hf.StaticCache(config=plain.config, max_cache_len=16) for _ in range(2)]
    for cache in caches:
        cache.early_initialization(2, 2, 32, torch.float32, torch.device(device))
    for tokens in inputs["input_ids"][:, -3:].T:
        pairs = zip((fast, plain), caches, strict=True)
        logits = (model(tokens[:, None].clone(), past_key_values=x).logits for model, x in pairs)
        torch.testing.assert_close(*logits, rtol=1e-4, atol=1e-4)
    assert repeated == [3]
    assert sum("attention" in launch.entry for launch in recorded) == 12


def test_generate(device, repeated):
    plain, fast, inputs = deep("llama", device)
    assert torch.equal(*(model.generate(**inputs, max_new_tokens=6) for model in (fast, plain)))
    assert sorted(repeated)[-2:] == [3, 3]


class Padding(torch.nn.Module):
    def forward(self, x):
        return torch.nn.functional.pad(x, (0, 0, 0, -x.shape[1] % 8))[:, : x.shape[1]].tanh()


def test_a_copy_is_made_of_an_op_that_needs_pythons_dispatcher(device, repeated, monkeypatch):
    """On a GPU, attention pads a mask of symbolic size like this."""
    monkeypatch.setattr(Padding, "__module__", "transformers.activations")
    plain, fast, inputs = deep("llama", device, num_hidden_layers=3)
    for layer in (*plain.model.layers, *fast.model.layers):
        layer.mlp.act_fn = Padding()
    torch._dynamo.mark_dynamic(inputs["input_ids"], 1)
    torch._dynamo.mark_dynamic(inputs["attention_mask"], 1)
    assert_agree(plain, fast, inputs, use_cache=False)
    assert repeated == [2]


def set_epsilon(layer):
    layer.input_layernorm.variance_epsilon = 3.0


def add_hook(layer):
    layer.mlp.register_forward_hook(lambda *given: given[-1] * 2)


def swap_activation(layer):
    layer.mlp.act_fn = torch.nn.Tanh()


def add_bias(layer):
    layer.mlp.up_proj.bias = torch.nn.Parameter(layer.mlp.up_proj.weight[:, 0].clone())


@pytest.mark.parametrize("change", [set_epsilon, add_hook, swap_activation, add_bias])
@pytest.mark.parametrize("is_late", [False, True])
def test_a_change_to_a_later_layer_is_seen(device, repeated, change, is_late):
    plain, fast, inputs = deep("llama", device, num_hidden_layers=3)
    if is_late:
        assert_agree(plain, fast, inputs, use_cache=False)
    for model in (plain, fast):
        change(model.model.layers[2])
    assert_agree(plain, fast, inputs, use_cache=False)
    assert repeated[-1] < 2


def test_training_and_the_report_trace_every_layer(device, repeated):
    plain, fast, inputs = deep("llama", device)
    assert_agree(plain, fast, inputs, use_cache=False)
    with torch.enable_grad():
        assert_agree(plain, fast, inputs, use_cache=False)
    report = fusedk.explain(fast, **inputs, use_cache=False).to_dict()
    assert repeated == [3, 0, 0] and report["patterns"]["attention"]["fused"] == 4


def test_layers_that_change_alike_become_a_kind_of_their_own(device, repeated):
    plain, fast, inputs = deep("llama", device)
    assert_agree(plain, fast, inputs, use_cache=False)
    for layer in (*plain.model.layers[2:], *fast.model.layers[2:]):
        set_epsilon(layer)
    assert_agree(plain, fast, inputs, use_cache=False)
    assert repeated == [3, 2]


def test_rewriting_the_same_settings_or_undoing_a_change_traces_nothing(device, repeated):
    plain, fast, inputs = deep("llama", device)
    assert_agree(plain, fast, inputs, use_cache=False)
    assert_agree(plain, fast.eval().to(device), inputs, use_cache=False)
    with fast.model.layers[2].mlp.register_forward_hook(lambda *_: None):
        assert_agree(plain, fast, inputs, use_cache=False)
    assert_agree(plain, fast, inputs, use_cache=False)
    assert repeated == [3, 0]


def test_a_weight_that_is_replaced_is_read_and_the_old_one_freed(device, repeated):
    plain, fast, inputs = deep("llama", device)
    assert_agree(plain, fast, inputs, use_cache=False)
    layer = fast.model.layers[2].mlp.up_proj
    old = weakref.ref(layer.weight)
    plain.model.layers[2].mlp.up_proj.weight = layer.weight = torch.nn.Parameter(-layer.weight)
    gc.collect()
    assert old() is None
    assert_agree(plain, fast, inputs, use_cache=False)
    assert repeated == [3]


def adapted(device):
    peft = pytest.importorskip("peft")
    plain, _, inputs = deep("llama", device, num_hidden_layers=3)
    config = peft.LoraConfig(r=4, init_lora_weights=False, target_modules=["up_proj"])
    plain = peft.get_peft_model(plain, config)
    plain.add_adapter("other", config)
    return plain.eval(), fusedk.optimize(copy.deepcopy(plain), options=QUICK), inputs


def test_adapted_layers_repeat_and_each_change_of_an_adapter_is_seen(device, repeated):
    plain, fast, inputs = adapted(device)
    changes = [
        lambda model, last: None,
        lambda model, last: model.set_adapter("other"),
        lambda model, last: model.set_adapter("default"),
        lambda model, last: last.set_adapter(["default"]),
        lambda model, last: last.scaling.update(default=7.0),
        lambda model, last: last.active_adapters.append("other"),
    ]
    for change in changes:
        for model in (plain, fast):
            change(model, model.get_base_model().model.layers[2].mlp.up_proj)
        assert_agree(plain, fast, inputs, use_cache=False)
    assert repeated == [2, 2, 1, 1]


def test_an_adapter_for_each_row(device, repeated):
    plain, fast, inputs = adapted(device)
    assert_agree(plain, fast, inputs, use_cache=False)
    assert_agree(plain, fast, inputs, use_cache=False, adapter_names=["other", "__base__"])


def test_layers_that_torchao_has_quantised_repeat(device, repeated):
    ao = pytest.importorskip("torchao.quantization")
    plain, fast, inputs = deep("llama", device, num_hidden_layers=3)
    for model in (plain, fast):
        ao.quantize_(model.model, ao.Int8WeightOnlyConfig(set_inductor_config=False))
    assert_agree(plain, fast, inputs, use_cache=False)
    assert repeated == [2]
