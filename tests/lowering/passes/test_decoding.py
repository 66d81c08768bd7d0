"""Whole decode steps, from the model's code to the launches."""

import copy

import pytest
import torch
import transformers as hf

from support.accuracy import assert_accurate

SIZES = {
    "vocab_size": 48,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
}
GROUPED = SIZES | {"num_key_value_heads": 1, "head_dim": 32}
LAYER = ["few_rows", "decode_attention", "few_rows", "few_rows", "few_rows"]


def decode(config, dtype, launches, batch=1, attention="sdpa", static=True, new=1, **options):
    """Assert that two compiled steps give eager's logits and cache. Returns the last's kernels."""
    model = hf.AutoModelForCausalLM.from_config(config, dtype=dtype, attn_implementation=attention)
    with torch.no_grad():
        for parameter in model.eval().parameters():
            parameter.normal_(float(parameter.ndim == 1), 0.15)
        cache = (
            hf.StaticCache(config, max_cache_len=40 * new)
            if static
            else hf.DynamicCache(config=config)
        )
        model(torch.randint(48, (batch, 17)), past_key_values=cache)
        eager_cache = copy.deepcopy(cache)
        compiled = torch.compile(model, backend="fusedk", options={"remainder": "aten"} | options)
        for token in torch.randint(48, (2, batch, new)):
            launches.clear()
            got = compiled(token, past_key_values=cache).logits
            assert_accurate(got, model(token, past_key_values=eager_cache).logits.double(), slack=4)
    for ours, eager in zip(cache.layers, eager_cache.layers, strict=True):
        assert_accurate(ours.keys, eager.keys.double(), slack=4)
        assert_accurate(ours.values, eager.values.double(), slack=4)
    assert sum(launch.kernel == "portable/claim_slots" for launch in launches) <= 1
    return [launch.entry for launch in launches if launch.entry != "claim_slots"]


@pytest.mark.parametrize(
    ("config", "dtype", "batch"),
    [
        (hf.LlamaConfig, torch.bfloat16, 1),
        (hf.LlamaConfig, torch.float16, 11),
        (hf.Qwen3Config, torch.float32, 2),
    ],
)
def test_a_layer_is_five_dependent_launches(launches, config, dtype, batch):
    assert decode(config(**GROUPED), dtype, launches, batch) == [*LAYER, *LAYER, "few_rows"]
    assert all(launch.dependent for launch in launches[-10:])


@pytest.mark.parametrize(
    ("config", "batch", "new"),
    [(hf.LlamaConfig, 17, 1), (hf.Qwen3Config, 60, 1), (hf.Qwen2Config, 5, 4)],
)
def test_a_layer_of_more_rows_is_five_launches_too(launches, hopper, config, batch, new):
    sizes = GROUPED | {"num_hidden_layers": 1}
    kernels = decode(
        config(**sizes), torch.bfloat16, launches, batch, new=new, remainder="inductor"
    )
    # One launch reports the bad cache positions of many layers.
    assert kernels == ["gemm", "report_slots", "decode_attention", *["gemm"] * 4]
    assert all(launch.dependent for launch in launches[1:])


@pytest.mark.parametrize(
    ("batch", "kernel"), [(1, "few_columns"), (3, "few_columns"), (20, "gemm")]
)
def test_weights_that_are_stored_transposed(launches, hopper, batch, kernel):
    config = hf.GPT2Config(vocab_size=48, n_embd=64, n_layer=1, n_head=2)
    kernels = decode(config, torch.bfloat16, launches, batch)
    kernels = [name for name in kernels if name != "report_slots"]
    assert kernels[:-1] == [kernel, "decode_attention", *[kernel] * 3]


@pytest.mark.parametrize("batch", [1, 3])
def test_norms_after_the_products_join_the_next_ones(launches, batch):
    config = hf.Gemma3TextConfig(**GROUPED, sliding_window=8, sliding_window_pattern=2)
    kernels = decode(config, torch.bfloat16, launches, batch)
    assert kernels == [LAYER[0], "roll_slots", *LAYER[1:], *LAYER, "few_rows"]


def test_through_inductor_with_written_out_attention(launches):
    options = {"attention": "eager", "remainder": "inductor"}
    kernels = decode(hf.Qwen3Config(**GROUPED), torch.float32, launches, **options)
    assert kernels == [*LAYER, *LAYER, "few_rows"]


def test_portable_kernels_do_the_same_without_dependent_launch(launches):
    kernels = decode(hf.LlamaConfig(**GROUPED), torch.bfloat16, launches, kernels="portable")
    assert kernels == [*LAYER, *LAYER, "few_rows"]
    assert not any(launch.dependent for launch in launches)


def test_layer_norm_and_one_packed_projection(launches):
    kernels = decode(hf.GPTNeoXConfig(**SIZES), torch.float32, launches)
    assert kernels.count("decode_attention") == 2
    assert not {"rotary", "copy_rows"} & set(kernels)


def test_scaled_residuals_take_no_launch(launches):
    config = hf.GraniteConfig(**GROUPED | {"num_hidden_layers": 1}, residual_multiplier=0.22)
    kernels = decode(config, torch.bfloat16, launches)
    assert kernels == [*LAYER, "few_rows"]
    assert all(launch.dependent for launch in launches[-5:])


def test_a_growing_cache(launches):
    kernels = decode(hf.LlamaConfig(**GROUPED), torch.float32, launches, static=False)
    assert kernels.count("decode_attention") == 2


def test_a_head_norm_too_large_for_one_block_gets_its_own_launch(launches):
    config = hf.Qwen3Config(**GROUPED | {"head_dim": 64, "num_hidden_layers": 1})
    kernels = decode(config, torch.float32, launches, batch=9, kernels="portable")
    assert kernels[:2] == ["few_rows", "rotary"]


@pytest.mark.parametrize(
    ("config", "attention", "mixture"),
    [
        (hf.LlamaConfig(**GROUPED), "sdpa", False),
        (hf.GptOssConfig(**GROUPED, num_local_experts=8, sliding_window=32), "eager", True),
    ],
)
def test_on_the_cpus_own_kernels(recorded, config, attention, mixture):
    experts = ["top_k", "expert_rows", "expert_rows", "combine_rows"]
    heads = ["rotary", "rotary", "copy_slots", "copy_slots", "attention"]
    mlp = ["norm_rows", "few_rows", *experts] if mixture else ["few_rows"] * 2
    layer = ["few_rows", *heads, "few_rows", *mlp]
    assert decode(config, torch.float32, recorded, 2, attention) == [*layer, *layer, "few_rows"]


def mixture_layer(product):
    return [*LAYER[:3], "few_rows", "top_k", product, product, "gather_rows"]


@pytest.mark.parametrize("spelling", ["batched_mm", "grouped_mm"])
def test_a_mixture_reads_its_chosen_experts_in_dependent_launches(launches, spelling):
    sizes = {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
    config = hf.Qwen3MoeConfig(**GROUPED, **sizes, experts_implementation=spelling)
    kernels = decode(config, torch.float32, launches)
    assert kernels == [*mixture_layer("few_rows") * 2, "few_rows"]
    assert all(launch.dependent for launch in launches[1:])


def test_gpt_oss_with_a_window_that_rolls(launches):
    sizes = {"num_local_experts": 8, "num_experts_per_tok": 2, "sliding_window": 8}
    config = hf.GptOssConfig(**GROUPED, **sizes, experts_implementation="batched_mm")
    kernels = decode(config, torch.float32, launches, attention="eager")
    assert kernels.count("roll_slots") == 1
    others = [kernel for kernel in kernels if kernel != "roll_slots"]
    assert others == [*mixture_layer("few_columns") * 2, "few_rows"]
