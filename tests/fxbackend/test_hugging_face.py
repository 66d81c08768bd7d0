"""`fusedk report` on Hugging Face configs, which are written here: nothing is downloaded."""

import json
import sys
from pathlib import Path

import pytest
import torch

from fusedk.cli import targets
from fusedk.cli.known_values import KnownValues
from fusedk.cli.workload import Request
from fusedk.lowering.torch_internals import DataDependentOutputException, FakeTensorMode

STACK = {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
TEXT = STACK | {"intermediate_size": 128, "vocab_size": 50, "max_position_embeddings": 32}
LLAMA = TEXT | {"model_type": "llama", "architectures": ["LlamaForCausalLM"]}
MIXTRAL = TEXT | {
    "model_type": "mixtral",
    "architectures": ["MixtralForCausalLM"],
    "num_key_value_heads": 2,
}
BERT = TEXT | {"model_type": "bert", "architectures": ["BertForMaskedLM"]}
VIT = STACK | {"model_type": "vit", "intermediate_size": 128, "image_size": 32}
T5 = {"model_type": "t5", "architectures": ["T5ForConditionalGeneration"], "num_layers": 1}
WHISPER = {"model_type": "whisper", "encoder_layers": 1, "decoder_layers": 1, "d_model": 48}
REMOTE_CODE = """
import pathlib, transformers
pathlib.Path("ran").touch()
class Config(transformers.LlamaConfig):
    model_type = "custom"
class Model(transformers.LlamaModel):
    config_class = Config
"""
AUTO_MAP = {"auto_map": {"AutoConfig": "own.Config", "AutoModel": "own.Model"}}


def folder(config):
    Path("model").mkdir()
    Path("model/config.json").write_text(config if isinstance(config, str) else json.dumps(config))
    return "model"


def fused(outcome):
    assert outcome.status == 0, outcome.err
    patterns = json.loads(outcome.out)["patterns"]
    return {name: counts["fused"] for name, counts in patterns.items() if counts["fused"]}


@pytest.mark.parametrize(
    ("config", "flags", "expected"),
    [
        (LLAMA, ["--attention", "eager"], {"rmsnorm": 5, "rotary": 4, "attention": 2}),
        (LLAMA, ["--train", "--batch", 3], {"rmsnorm": 5, "rotary": 4, "attention": 2}),
        (BERT, [], {"layernorm": 6, "attention": 2}),
        (VIT, [], {"layernorm": 5, "attention": 2}),
        (T5, ["--decode"], {"rmsnorm": 4, "attention": 2, "kv_write": 2}),
        (WHISPER, [], {"layernorm": 7, "attention": 3}),
    ],
)
def test_text_vision_and_speech_need_only_a_config(cli, config, flags, expected):
    assert fused(cli("report", folder(config), "--json", *flags)).items() >= expected.items()


def test_a_decode_step_too_large_for_memory_is_planned_for_an_absent_gpu(cli):
    huge = folder(LLAMA | {"vocab_size": 2**27, "hidden_size": 4096, "num_attention_heads": 32})
    flags = ["--decode", "--device", "cuda", "--dtype", "bfloat16"]
    data = json.loads(cli("report", huge, *flags, "--json").out)
    assert data["patterns"]["attention"] == {"fused": 2, "native": 2, "missed": 0}
    assert data["flops"]["total"] == pytest.approx(2 * 2**27 * 4096, rel=1e-3)
    assert "GiB, and this machine has" in cli("report", huge, "--verify").refusal


def test_a_decode_step_is_verified_with_saved_weights_and_can_be_repeated(cli):
    request = Request(needs_values=True, decode=True, length=4)
    workload = targets.load(folder(LLAMA), request)
    with workload.running():
        first = workload.model(**workload.kwargs).logits
        workload.rewind()
        assert workload.model(**workload.kwargs).logits.equal(first)
    assert "pretrained weights" in cli("report", "model", "--weights", "pretrained").refusal
    workload.model.save_pretrained("model")
    outcome = cli("report", "model", "--decode", "--verify", "--weights", "pretrained")
    assert outcome.status == 0 and "Verified: 32 sites" in outcome.out


@pytest.mark.parametrize("flags", [[], ["--decode"], ["--train"]], ids=str)
def test_a_mixture_is_fused_and_each_site_is_named_by_its_layer(cli, flags):
    outcome = cli("report", folder(MIXTRAL), "--dtype", "bfloat16", "--json", *flags)
    assert fused(outcome).items() >= {"router": 2, "moe": 2}.items()
    sites = json.loads(outcome.out)["sites"]
    rotating = {site["module"] for site in sites if site["pattern"] == "rotary"}
    assert rotating == {"model.layers.0.self_attn", "model.layers.1.self_attn"}


def test_a_small_model_that_reads_values_is_given_random_weights(cli):
    assert fused(cli("report", folder(WHISPER), "--train", "--length", 4, "--json"))["layernorm"]


@pytest.mark.parametrize(
    ("config", "flags", "message"),
    [
        ("{bad", [], "line 1 column 2"),
        ("[1]", [], "is not a JSON object"),
        ({}, [], "has no model_type"),
        ({"model_type": "unheard_of"}, [], "has no model type 'unheard_of'"),
        (LLAMA | {"hidden_size": "wide"}, [], "hidden_size"),
        (LLAMA | {"hidden_act": "unheard_of"}, [], "cannot build a model from the config"),
        (LLAMA | {"num_hidden_layers": 10**9}, [], "a report takes 0 to 512"),
        (LLAMA, ["--length", 33], "the model has 32 positions"),
        (LLAMA, ["--verify", "--weights", "none"], "need --weights random or pretrained"),
        (BERT, ["--decode"], "BertForMaskedLM is not a decoder"),
        (VIT, ["--length", 4], "ViTModel takes no tokens"),
    ],
)
def test_a_bad_config_or_flag_gets_one_line(cli, config, flags, message):
    assert message in cli("report", folder(config), *flags).refusal


def test_an_unknown_model_gets_one_line(cli, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    assert "Hub has no such model" in cli("report", "nobody/nothing").refusal
    Path("empty").mkdir()
    assert "empty has no config.json" in cli("report", "empty").refusal


def test_without_transformers_the_line_says_how_to_get_it(cli, monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    assert "pip install 'transformers>=5'" in cli("report", folder(LLAMA)).refusal


def test_a_models_own_code_runs_only_with_the_flag(cli, monkeypatch, tmp_path):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "hf"))
    Path(folder(TEXT | AUTO_MAP | {"model_type": "custom"}), "own.py").write_text(REMOTE_CODE)
    assert "--trust-remote-code" in cli("report", "model").refusal
    assert not Path("ran").exists()
    assert fused(cli("report", "model", "--trust-remote-code", "--json"))["rmsnorm"] == 5
    assert Path("ran").exists()


def test_a_known_architecture_ignores_the_code_and_kernels_that_its_config_names(cli):
    config = LLAMA | AUTO_MAP | {"attn_implementation": "nobody/kernel"}
    Path(folder(config), "own.py").write_text(REMOTE_CODE)
    assert fused(cli("report", "model", "--json"))["attention"] == 2
    assert not Path("ran").exists()


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_as_an_editor_saved_it(cli, encoding):
    clean = cli("report", folder(VIT), "--json")
    Path("model/config.json").write_text(json.dumps(VIT, indent=1), encoding, newline="\r\n")
    assert cli("report", "model", "--json").out == clean.out and fused(clean)


def test_a_checkpoint_whose_config_has_a_byte_order_mark_loads(cli):
    targets.load(folder(VIT), Request(weights="random")).model.save_pretrained("model")
    path = Path("model/config.json")
    path.write_text(path.read_text(), "utf-8-sig")
    assert fused(cli("report", "model", "--weights", "pretrained", "--json"))["attention"] == 2


@pytest.mark.parametrize("kind", ["dynamic", "longrope"])
def test_rope_that_reads_its_positions_needs_no_weights(cli, kind):
    rope = {"rope_type": kind, "factor": 2.0, "rope_theta": 1e4}
    if kind == "longrope":
        rope |= {"short_factor": [1.0] * 16, "long_factor": [2.0] * 16}
        rope |= {"original_max_position_embeddings": 16}
    huge = folder(LLAMA | {"vocab_size": 2**27, "rope_parameters": rope})
    assert fused(cli("report", huge, "--decode", "--json"))["attention"] == 2


def test_only_values_that_no_weight_affects_are_known():
    with FakeTensorMode():
        weight = torch.empty(4)
        with KnownValues():
            positions = torch.arange(4.0)
            positions[2:].add_(torch.tensor(10))
            assert positions.max().item() == 13 and (positions * 2).tolist() == [0, 2, 24, 26]
            positions[:1] = weight[:1]
            for unknown in (positions, weight + 1, torch.empty(4)):
                with pytest.raises(DataDependentOutputException):
                    unknown.sum().item()
