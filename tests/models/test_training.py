"""The gradients of whole models are eager's."""

import operator
from functools import partial

import pytest
import torch

from support.tensors import BF16, F32, F64, twins
from support.zoo import ZOO

# The emulator and Inductor's C++ are slow, so without a GPU these stand for the rest.
EMULATED = {("llama", BF16), ("gpt_oss", F32), ("gpt2", F32), ("bloom", F32)}
TOLERANCE = {F32: 1e-4, BF16: 1e-2}


def outputs(model, inputs):
    return model(**inputs)[0]


def gradients(call, model, inputs):
    y = call(outputs, model, inputs)
    seed = torch.randint(-8, 9, y.shape, generator=torch.Generator().manual_seed(0)).to(y)
    learned = [x for x in model.parameters() if x.requires_grad]
    return torch.autograd.grad(y, learned, seed, materialize_grads=True)


def loss(model, inputs):
    return model(**inputs, labels=inputs["input_ids"], use_cache=False).loss


def logits(model, inputs):
    return model(**inputs, use_cache=False).logits


@pytest.fixture(autouse=True)
def judged_in_float64(t, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    t.precise = F64


@pytest.mark.parametrize("name", ZOO)
@pytest.mark.parametrize("dtype", TOLERANCE, ids=str)
def test_every_architecture(t, own, gpu, recorded, request, name, dtype):
    if t.device == "cpu":
        if not gpu or (name, dtype) not in EMULATED:
            pytest.skip("it runs on a GPU")
        request.getfixturevalue("launches")
    model, inputs = ZOO[name].build("eager", t.device, dtype)
    ours = gradients(partial(t.call, fullgraph=False), model.eval(), inputs)
    eager = gradients(operator.call, model, inputs)
    wide = gradients(operator.call, *twins((model, inputs), F32))
    # Some gradients are zero but for rounding, so none counts as smaller than the mean.
    least = torch.stack([x.norm() for x in wide]).mean()
    for got, usual, wanted in zip(ours, eager, wide, strict=True):
        allowed = 3 * (usual - wanted).norm() + TOLERANCE[dtype] * max(wanted.norm(), least)
        assert (got - wanted).norm() <= allowed
    assert "norm_gradients" in {launch.entry for launch in recorded}
    # Its clamp of masked scores has a gradient that attention's would not reproduce.
    assert t.missed == ["the scores are clamped"] * (name == "xglm")
    assert t.all_fused["attention"] == ZOO[name].sites["attention"] * (name != "xglm")


@pytest.mark.parametrize(("name", "attention"), [("qwen3", "sdpa"), ("gpt_neox", "eager")])
# Newer transformers sets and resets a global in each attention, which Dynamo would refuse.
@torch._dynamo.config.patch(skip_fwd_side_effects_in_bwd_under_checkpoint=True)
def test_checkpoints(t, own, name, attention):
    model, inputs = ZOO[name].build(attention, t.device)
    model.gradient_checkpointing_enable({"use_reentrant": False})
    t.run(logits, model.train(), inputs)
    assert (t.fused | {"kv_write": 2}, t.missed) == (ZOO[name].sites, [])


def test_autocast(t, own):
    with torch.autocast(t.device, BF16):
        t.run(logits, *ZOO["llama"].build("sdpa", t.device))
    assert (t.fused | {"kv_write": 2}, t.missed) == (ZOO["llama"].sites, [])


def test_tied_and_frozen_weights_over_two_steps(t, launches, own):
    """On the GPU or the emulator. No kernel adds atomically, so a step repeats exactly."""
    if t.device != torch.empty(0).device.type:
        pytest.skip("the kernels run on another device")
    model, inputs = ZOO["llama"].build("sdpa", t.device)
    model.lm_head.weight = model.model.embed_tokens.weight
    model.model.layers[0].mlp.gate_proj.requires_grad_(False)
    learned = [x for x in model.parameters() if x.requires_grad]
    wanted = torch.autograd.grad(loss(model, inputs), learned)

    torch.use_deterministic_algorithms(True, warn_only=True)
    try:
        t.call(loss, model, inputs).backward()
        first = [x.grad.clone() for x in learned]
        t.call(loss, model, inputs).backward()
    finally:
        torch.use_deterministic_algorithms(False)
    torch.testing.assert_close(first, wanted, atol=2e-5, rtol=1e-3)
    assert all(torch.equal(x.grad, 2 * once) for x, once in zip(learned, first, strict=True))
    kernels = {"attention_gradients", "norm_gradients", "gate", "cross_entropy"}
    assert kernels <= {launch.entry for launch in launches}
