"""A quantised config is reported as its checkpoint would run, or says that it cannot be."""

import json
from pathlib import Path

import pytest
import transformers as hf
from generation.test_packed_checkpoints import saved as save_packed
from torchao import quantization as ao

from support.tables import each

LLAMA = {
    "model_type": "llama",
    "architectures": ["LlamaForCausalLM"],
    "dtype": "bfloat16",
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "vocab_size": 64,
}
GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 32}
NF4 = {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_compute_dtype": "bfloat16"}
INT4 = {"num_bits": 4, "strategy": "group", "group_size": 64}
FP8 = {"num_bits": 8, "type": "float", "strategy": "channel"}
BY_TOKEN = FP8 | {"strategy": "token", "dynamic": True}


def compressed(form, **scheme):
    return {
        "quant_method": "compressed-tensors",
        "format": form,
        "quantization_status": "compressed",
        "config_groups": {"layers": {"targets": ["Linear"], **scheme}},
        "ignore": ["lm_head"],
    }


def torchao(config):
    return hf.TorchAoConfig(config).to_dict()


@pytest.fixture
def report(cli):
    def run(settings, *flags, model=LLAMA):
        Path("config.json").write_text(json.dumps(model | {"quantization_config": settings}))
        return cli("report", "config.json", "--length", 4, *flags)

    return run


def data_of(outcome):
    assert outcome.status == 0, outcome.err
    return json.loads(outcome.out)


def products(data):
    return [op for launch in data["layer"]["launches"] for op in launch["ops"] if "linear" in op]


@each(
    gptq=GPTQ,
    awq=GPTQ | {"quant_method": "awq"},
    compressed=compressed("pack-quantized", weights=INT4),
    compressed_with_zeros=compressed("pack-quantized", weights=INT4 | {"symmetric": False}),
    compressed_fp8=compressed("float-quantized", weights=FP8),
    nf4=NF4,
    nf4_twice=NF4 | {"quant_method": "bitsandbytes", "bnb_4bit_use_double_quant": True},
    torchao_int8=torchao(ao.Int8WeightOnlyConfig()),
    torchao_int4=torchao(ao.Int4WeightOnlyConfig(int4_packing_format="tile_packed_to_4d")),
    torchao_float8=torchao(ao.Float8DynamicActivationFloat8WeightConfig(granularity=ao.PerRow())),
)
def test_the_layers_are_planned_as_they_are_stored(report, row):
    data = data_of(report(row, "--gpu", "h100", "--decode", "--json", "--min-native", 0.9))
    assert data["quantisation"]["planned"]
    assert products(data) and "linear" not in products(data)


def planned_alike(cli, folder):
    flags = ["report", folder, "--gpu", "h100", "--length", 4, "--json"]
    found = [
        data_of(cli(*flags, "--weights", weights)) for weights in ("pretrained", "none", "random")
    ]
    for key in ("patterns", "kernels", "layer", "cuts", "flops"):
        assert found[0][key] == found[1][key] == found[2][key], key
    assert all(data["quantisation"]["planned"] for data in found)
    return found[1]


@each(gptq=GPTQ | {"sym": False}, scattered=GPTQ | {"sym": True, "desc_act": True})
def test_a_packed_config_is_planned_as_its_checkpoint_is(cli, tmp_path, row):
    save_packed(tmp_path, row)
    config = json.loads((path := tmp_path / "config.json").read_text())
    path.write_text(json.dumps(config | {"architectures": ["LlamaForCausalLM"]}))
    cuts = {cut["op"] for cut in planned_alike(cli, tmp_path)["cuts"]}
    assert ("index_select" in cuts) == ("desc_act" in row)


def test_a_compressed_config_is_planned_as_its_checkpoint_is(cli, tmp_path):
    pytest.importorskip("compressed_tensors")
    from generation.test_checkpoints import saved

    data = planned_alike(cli, saved(tmp_path, INT4))
    assert data["patterns"]["dequantise"]["native"] == 7


def test_with_weights_the_librarys_own_layers_are_seen(report):
    rounding = compressed("float-quantized", weights=FP8, input_activations=BY_TOKEN)
    data = data_of(report(rounding, "--weights", "random", "--json"))
    assert (
        data["quantisation"]["planned"] and "rounds activations" in data["quantisation"]["detail"]
    )
    assert data["graph_breaks"] and not data["patterns"]["dequantise"]["fused"]


@each(nf4=NF4 | {"bnb_4bit_use_double_quant": True}, int8=torchao(ao.Int8WeightOnlyConfig()))
def test_without_weights_a_librarys_layers_are_planned_as_with_them(report, row):
    flags = ["--gpu", "h100", "--json"]
    fake, real = (data_of(report(row, *flags, "--weights", x)) for x in ("none", "random"))
    assert fake["quantisation"] == real["quantisation"] and real["quantisation"]["planned"]
    assert (fake["kernels"], fake["layer"]) == (real["kernels"], real["layer"])


def test_packed_layers_with_random_weights_can_be_verified(report):
    outcome = report(GPTQ, "--verify")
    assert outcome.status == 0 and "with its layers packed" in outcome.out.splitlines()[1]


@each(
    fp8_without_the_hardware=({"quant_method": "fp8"}, "a100", "for this device"),
    fp8_on_request=({"quant_method": "fp8", "dequantize": True}, "h100", "as its config asks"),
    mxfp4=({"quant_method": "mxfp4"}, "m3-max", "for this device"),
)
def test_it_says_when_transformers_dequantises(report, row):
    settings, gpu, why = row
    outcome = report(settings, "--gpu", gpu, "--min-coverage", 0.9)
    assert outcome.status == 0 and "dequantises it on loading" in outcome.out and why in outcome.out


@each(
    fp8=({"quant_method": "fp8"}, "kernels from the Hub"),
    three_bits=(GPTQ | {"bits": 3}, "does not read gptq of 3 bits"),
    rounding=(compressed("float-quantized", weights=FP8, input_activations=BY_TOKEN), "rounds"),
    llm_int8=({"load_in_8bit": True}, "8-bit layers"),
    unknown=({"quant_method": "hqq"}, "does not read this method"),
    damaged=(compressed("pack-quantized", weights={"num_bits": "four"}), "cannot be made here"),
)
def test_what_cannot_be_planned_says_so_first_and_passes_no_gate(report, row):
    settings, why = row
    outcome = report(settings, "--gpu", "h100", "--min-coverage", 0)
    line = outcome.out.splitlines()[1]
    assert "cannot be planned" in line and why in " ".join(outcome.out.split())
    assert outcome.status == 1 and "could not be planned" in outcome.err


def test_packed_experts_cannot_be_planned(report):
    mixtral = LLAMA | {"model_type": "mixtral", "architectures": None, "num_key_value_heads": 2}
    found = data_of(report(GPTQ, "--json", model=mixtral))["quantisation"]
    assert not found["planned"] and "experts is no linear layer" in found["detail"]
