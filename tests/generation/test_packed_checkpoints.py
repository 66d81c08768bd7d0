"""GPTQ and AWQ checkpoints, which these tests pack a number at a time."""

import json

import pytest
import torch
import transformers as hf
from safetensors.torch import load_file, save_file

import fusedk
from support.tables import each
from support.zoo import GROUPED

IDS = torch.arange(3, 9)[None]
GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 32}
AWQ = {"quant_method": "awq", "bits": 4, "group_size": 32, "version": "GEMM"}


def words(numbers, bits, order=None):
    order = order or range(32 // bits)
    total = sum(numbers[:, j :: len(order)].long() << bits * i for i, j in enumerate(order))
    return total.int().contiguous()


def packed(layer, scheme):
    """Draws the layer's weight, and returns its tensors in the checkpoint."""
    (outputs, inputs), bits = layer.weight.shape, scheme["bits"]
    groups = torch.arange(inputs) // (inputs if scheme["group_size"] < 0 else scheme["group_size"])
    groups = groups[torch.randperm(inputs)] if scheme.get("desc_act") else groups
    numbers = torch.randint(2**bits, (inputs, outputs))
    zeros = torch.randint(-2, 3, (int(groups.max()) + 1, outputs)) * (not scheme.get("sym"))
    zeros, scales = zeros + 2 ** (bits - 1), (1 + torch.rand(zeros.shape)) * 0.08 / 2**bits
    layer.weight.data = (scales[groups] * (numbers - zeros[groups])).T
    if scheme["quant_method"] == "awq":
        weight, zeros = (words(x, 4, [0, 2, 4, 6, 1, 3, 5, 7]) for x in (numbers, zeros))
        return {"qweight": weight, "qzeros": zeros, "scales": scales}
    zeros = words(zeros - int("checkpoint_format" not in scheme), bits)
    weight = words(numbers.T, bits).T.contiguous()
    return {"qweight": weight, "qzeros": zeros, "scales": scales, "g_idx": groups.int()}


def saved(folder, scheme, stated=None):
    """Returns the same model with plain weights."""
    model = hf.LlamaForCausalLM(hf.LlamaConfig(**GROUPED, attention_bias=True)).eval()
    tensors = model.state_dict()
    for name, layer in model.model.named_modules(prefix="model"):
        if isinstance(layer, torch.nn.Linear):
            tensors |= {f"{name}.{part}": x for part, x in packed(layer, scheme).items()}
            del tensors[f"{name}.weight"]
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    config = model.config.to_dict() | {"quantization_config": scheme | (stated or {})}
    (folder / "config.json").write_text(json.dumps(config))
    return model


@torch.no_grad()
@each(
    gptq=GPTQ,
    symmetric_rows=GPTQ | {"sym": True, "group_size": -1},
    scattered=GPTQ | {"desc_act": True},
    second_format_in_8_bits=GPTQ | {"bits": 8, "checkpoint_format": "gptq_v2"},
    awq=AWQ,
)
def test_it_runs_packed_and_is_saved_as_it_came(tmp_path, device, row):
    plain, model = saved(tmp_path, row), fusedk.load_packed(tmp_path).to(device)
    model.load_state_dict(model.state_dict())
    torch.testing.assert_close(model(IDS.to(device)).logits.cpu(), plain(IDS).logits)
    held = [
        sum(x.nbytes for x in (*m.parameters(), *m.buffers()))
        for m in (model.model.layers, plain.model.layers)
    ]
    assert held[0] < held[1] * (row["bits"] + 4) / 32
    model.save_pretrained(tmp_path / "again")
    before, after = (load_file(x / "model.safetensors") for x in (tmp_path, tmp_path / "again"))
    torch.testing.assert_close(after, before, rtol=0, atol=0)
    assert json.loads((tmp_path / "again/config.json").read_text())["quantization_config"] == row


def test_it_generates_through_optimize(tmp_path, device, recorded):
    plain, model = saved(tmp_path, AWQ), fusedk.load_packed(tmp_path).to(device)
    fusedk.optimize(model, options={"remainder": "aten"})
    got = model.generate(IDS.to(device), max_new_tokens=4)
    assert got.cpu().equal(plain.generate(IDS, max_new_tokens=4))
    assert any(step.op.name == "scaled_linear" for launch in recorded for step in launch.steps)


@each(
    other_groups=({"group_size": 64}, r"_proj\.qzeros is \(\d+, \d+\), but the config"),
    three_bits=({"bits": 3}, "does not read gptq of 3 bits"),
    other_format=({"checkpoint_format": "marlin"}, "format is marlin"),
    other_method=({"quant_method": "hqq"}, "method is hqq"),
)
def test_what_it_cannot_read_is_named(tmp_path, row):
    saved(tmp_path, GPTQ, row[0])
    with pytest.raises(ValueError, match=row[1]):
        fusedk.load_packed(tmp_path)
