"""Whole forward passes over many tokens, from the model's code to the launches."""

import pytest
import torch
import transformers as hf

from fusedk import tuning
from fusedk.lowering.passes import rotary_tables
from fusedk.patterns.rules import precision
from support.accuracy import assert_accurate, distance
from support.tables import each

pytestmark = pytest.mark.usefixtures("many_rows")
SIZES = {"vocab_size": 48, "hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2}
GROUPED = SIZES | {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 32}
BLOCK = ["gemm", "flash_attention", "gemm", "norm_rows", "gemm", "gemm", "norm_rows"]


def prefill(config, launches, attention="sdpa", cached=False):
    """Assert that the compiled model gives eager's result. Returns its kernels."""
    model = hf.AutoModel.from_config(config, dtype=torch.bfloat16, attn_implementation=attention)
    mask = (torch.arange(20) < torch.tensor([[20], [13]])).long()
    inputs = {"input_ids": torch.randint(48, (2, 20)), "attention_mask": mask, "use_cache": cached}
    compiled = torch.compile(model.eval(), backend="fusedk", options={"remainder": "aten"})

    def run(forward):
        cache = {"past_key_values": hf.StaticCache(config, max_cache_len=32)} if cached else {}
        if cached:
            model(**inputs, **cache)  # This allocates it.
            cache["past_key_values"].reset()
        return forward(**inputs, **cache).last_hidden_state

    with torch.no_grad():
        for parameter in model.parameters():
            parameter.normal_(float(parameter.ndim == 1), 0.1)
        assert_accurate(run(compiled), run(model).double(), slack=4)
    kernels = [launch.entry for launch in launches]
    assert kernels.count("summarise_mask") == 1
    return [kernel for kernel in kernels if kernel not in ("summarise_mask", "claim_slots")]


@pytest.mark.parametrize("config", [hf.LlamaConfig, hf.Qwen2Config])
def test_a_decoder_layer_is_seven_launches(launches, config):
    assert prefill(config(**GROUPED), launches) == ["norm_rows", *BLOCK * 2]


@each(
    narrow=(32, {}),
    three_in_a_tile=(64, {"rows": 128, "columns": 192, "alternating": True}),
    wide=(128, {}),
)
def test_heads_are_normalised_and_rotated_in_the_product(launches, runtime, row):
    width, tile = row[0], row[1] if runtime.device.architecture.wgmma else {}
    config = hf.Qwen3Config(**GROUPED | {"head_dim": width}, attention_bias=width == 64)
    with tuning.force("gemm", **tile):
        assert prefill(config, launches) == ["norm_rows", *BLOCK * 2]


def test_a_norm_that_spans_the_heads_is_a_pass_of_its_own(launches):
    prefill(hf.Olmo2Config(**GROUPED | {"num_key_value_heads": 2}, eos_token_id=0), launches)
    assert not any(launch.constants.get("HEAD_NORM") for launch in launches)


def test_heads_that_fit_no_tile_are_normalised_and_rotated_in_one_more_launch(launches):
    kernels = prefill(hf.Qwen3Config(**GROUPED | {"head_dim": 24}), launches)
    assert kernels == ["norm_rows", *["gemm", "rotary", *BLOCK[1:]] * 2]


def test_the_rotation_stores_keys_and_values_in_the_cache(launches):
    kernels = prefill(hf.Qwen3Config(**GROUPED | {"head_dim": 24}), launches, cached=True)
    assert kernels.count("rotary") == 2 and "copy_rows" not in kernels


def test_heads_that_the_product_rotates_reach_the_cache(launches):
    kernels = prefill(hf.Qwen3Config(**GROUPED), launches, cached=True)
    assert kernels == ["norm_rows", *["gemm", "rotary", *BLOCK[1:]] * 2]


def test_two_norms_and_the_add_between_them_are_one_pass(launches):
    config = hf.Gemma2Config(**GROUPED, layer_types=["full_attention"] * 2)
    assert prefill(config, launches, "eager") == ["norm_rows", *BLOCK * 2]


def test_an_encoder_layer_is_seven_launches(launches):
    kernels = prefill(hf.BertConfig(**SIZES, num_attention_heads=2), launches)
    assert kernels[:15] == ["norm_rows", *BLOCK * 2]


def test_gpt_oss_turns_its_heads_in_the_product_and_sorts_its_tokens(launches, monkeypatch):
    monkeypatch.setattr(rotary_tables, "_LEAST_ELEMENTS", 0)  # Its tables are stored transposed.
    sizes = {"num_local_experts": 4, "num_experts_per_tok": 4, "num_hidden_layers": 1}
    kernels = prefill(hf.GptOssConfig(**GROUPED | sizes), launches, "eager")
    sorting = ["top_k", "sort_tokens"]
    experts = [*sorting, "gemm", "gemm", "gather_rows"]
    assert kernels == ["norm_rows", *BLOCK[:5], *experts, "norm_rows"]


def test_in_fp8_the_norms_and_the_gate_quantise_their_own_results(launches, monkeypatch):
    monkeypatch.setattr(precision, "LEAST_SIZE", 32)
    sizes = {"hidden_size": 256, "intermediate_size": 256, "head_dim": 64}
    sizes |= {"num_attention_heads": 4, "num_key_value_heads": 4}
    model = hf.AutoModel.from_config(hf.LlamaConfig(**GROUPED | sizes), dtype=torch.bfloat16)
    options = {"remainder": "aten", "precision": "fp8"}
    inputs = {"input_ids": torch.randint(48, (2, 20)), "use_cache": False}
    with torch.no_grad():
        got = torch.compile(model.eval(), backend="fusedk", options=options)(**inputs)
        assert distance(got.last_hidden_state, model(**inputs).last_hidden_state) < 0.005
    kernels = [launch.entry for launch in launches if launch.entry != "summarise_mask"]
    assert kernels.count("quantise_tiles") == 2 * 7
    others = [kernel for kernel in kernels if kernel != "quantise_tiles"]
    assert others == ["norm_rows", *[*BLOCK[:2], "quantise_rows", *BLOCK[2:]] * 2]


def test_on_mma_sync_a_decoder_layer_is_seven_launches_too(launches, ampere):
    assert prefill(hf.Qwen3Config(**GROUPED), launches) == ["norm_rows", *BLOCK * 2]
    assert {x.kernel for x in launches if x.entry == "gemm"} == {"ampere/gemm"}
