"""Checkpoints that compressed-tensors has packed itself, through `optimize`."""

import pytest
import torch
import transformers as hf
from compressed_tensors.compressors import ModelCompressor
from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config
from safetensors.torch import load_file

import fusedk
from support.tables import each
from support.zoo import GROUPED

QUICK = {"remainder": "aten"}
INT4 = {"num_bits": 4, "strategy": "group", "group_size": 64}
NVFP4 = {
    "num_bits": 4,
    "type": "float",
    "strategy": "tensor_group",
    "group_size": 16,
    "scale_dtype": torch.float8_e4m3fn,
}
IDS = torch.arange(3, 9)[None]


def saved(folder, weights, **scheme):
    """A Llama whose scales and zero points are drawn, and so all differ."""
    model = hf.LlamaForCausalLM(hf.LlamaConfig(**GROUPED, attention_bias=True))
    groups = {"layers": {"targets": ["Linear"], "weights": weights, **scheme}}
    apply_quantization_config(model, QuantizationConfig(config_groups=groups, ignore=["lm_head"]))
    levels = 448 if weights.get("type") == "float" else 2 ** (weights["num_bits"] - 1)
    for name, x in model.named_parameters():
        if name.endswith("_global_scale"):
            x.data.uniform_(2000, 4000)
        elif name.endswith("_scale") and weights is NVFP4:
            x.data = torch.empty(x.shape).uniform_(20, 40).to(torch.float8_e4m3fn).to(x.dtype)
        elif name.endswith("_scale"):
            x.data.uniform_(0.04 / levels, 0.08 / levels)
        elif name.endswith("_zero_point") and not weights.get("symmetric", True):
            x.data.random_(-3, 4)
        elif name.endswith("bias"):
            x.data.normal_(0, 0.02)
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(folder)
    compressor.update_config(folder)
    return folder


def loaded(folder, device):
    return hf.AutoModelForCausalLM.from_pretrained(folder).to(device)


def layer_bytes(model):
    return sum(x.nbytes for x in (*model.model.layers.parameters(), *model.model.layers.buffers()))


@torch.no_grad()
@each(
    int4=INT4,
    int4_with_zeros=INT4 | {"symmetric": False},
    int8_by_row={"num_bits": 8, "strategy": "channel", "symmetric": False},
    int4_by_tensor={"num_bits": 4, "strategy": "tensor", "symmetric": False},
    fp8={"num_bits": 8, "type": "float", "strategy": "channel"},
)
def test_it_stays_packed_and_agrees_with_the_library(tmp_path, device, row):
    folder, ids = saved(tmp_path, row), IDS.to(device)
    fast, stock = fusedk.optimize(loaded(folder, device), options=QUICK), loaded(folder, device)
    torch.testing.assert_close(fast(ids).logits, stock(ids).logits, atol=1e-5, rtol=1e-4)
    assert layer_bytes(fast) < layer_bytes(stock) * (row["num_bits"] + 1.3) / 32
    report = fusedk.explain(fast, ids).to_dict()
    assert report["patterns"]["dequantise"]["fused"] == 7 and not report["remarks"]
    assert report["patterns"]["dequantise"]["native"] == 7 or row.get("type") == "float"


@torch.no_grad()
def test_nvfp4_stays_packed(tmp_path, device):
    """The library expands it to bfloat16, whatever the model's dtype."""
    folder, ids = saved(tmp_path, NVFP4), IDS.to(device)
    load = hf.AutoModelForCausalLM.from_pretrained
    fast, stock = (load(folder, dtype=torch.bfloat16).to(device) for _ in range(2))
    got, wanted = fusedk.optimize(fast, options=QUICK)(ids).logits, stock(ids).logits
    assert (got - wanted).norm() < 0.01 * wanted.norm()
    assert layer_bytes(fast) < layer_bytes(stock) / 3
    report = fusedk.explain_with(device="cuda")(fast, ids).to_dict()
    assert report["patterns"]["dequantise"]["native"] == 7 and not report["remarks"]


def test_generating_saving_and_loading_other_weights(tmp_path, device):
    first, second = (saved(tmp_path / name, INT4 | {"symmetric": False}) for name in "ab")
    fast, ids = fusedk.optimize(loaded(first, device)), IDS.to(device)
    settings = {"max_new_tokens": 4, "output_logits": True, "return_dict_in_generate": True}
    for folder in (first, second):
        fast.load_state_dict(load_file(folder / "model.safetensors"))
        got, wanted = (m.generate(ids, **settings).logits for m in (fast, loaded(folder, device)))
        torch.testing.assert_close(got, wanted, atol=1e-5, rtol=1e-4)
    fast.save_pretrained(tmp_path / "again")
    tensors = (load_file(folder / "model.safetensors") for folder in (tmp_path / "again", second))
    torch.testing.assert_close(*tensors, atol=0, rtol=0)
    torch.testing.assert_close(loaded(tmp_path / "again", device)(ids).logits, fast(ids).logits)


@torch.no_grad()
@each(
    three_bits=("3 bits", INT4 | {"num_bits": 3}, {}),
    activations=(
        "rounds activations",
        {"num_bits": 8, "strategy": "channel"},
        {"input_activations": {"num_bits": 8, "strategy": "token", "dynamic": True}},
    ),
)
def test_another_scheme_runs_as_the_library_runs_it(tmp_path, device, row):
    reason, weights, scheme = row
    folder, ids = saved(tmp_path, weights, **scheme), IDS.to(device)
    fast = fusedk.optimize(loaded(folder, device), options=QUICK)
    got, wanted = fast(ids).logits, loaded(folder, device)(ids).logits
    assert (got - wanted).norm() < 1e-2 * wanted.norm()
    assert reason in fusedk.explain(fast, ids).to_dict()["remarks"][0]


def test_a_shape_that_contradicts_the_config_changes_nothing(tmp_path):
    model = loaded(saved(tmp_path, INT4), "cpu")
    last = model.model.layers[0].mlp.down_proj
    last.weight_scale.data = last.weight_scale.data[:, :1]
    before = [dict(vars(module)) for module in model.modules()]
    with pytest.raises(ValueError, match=r"layers\.0\.mlp\.down_proj\.weight_scale has the shape"):
        fusedk.optimize(model)
    assert [vars(module) for module in model.modules()] == before
