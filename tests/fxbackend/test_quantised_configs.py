"""A quantised config is reported as its checkpoint would run, or says that it cannot be."""

import json
from pathlib import Path

import pytest
import torch
import transformers as hf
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
