"""The report counts all the work, and no gate passes on what it could not see."""

import json
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention.flex_attention import flex_attention
from torch.utils.flop_counter import register_flop_formula

import fusedk
from fusedk.lowering.runtime.targets import GPUS
from support.reported import LAYERS, sound

LAYER_FLOPS = 2 * 64 * 16 * 16


def custom_op(name):
    @torch.library.custom_op(f"honest::{name}", mutates_args=())
    def mix(x: torch.Tensor) -> torch.Tensor:
        return x @ x.mT @ x

    mix.register_fake(torch.empty_like)
    return mix


secret, counted = custom_op("secret"), custom_op("counted")
register_flop_formula(torch.ops.honest.counted)(lambda *_, **__: 9 * LAYER_FLOPS)


def after_a_layer(work):
    return lambda x, w: work(F.linear(x, w)), (torch.randn(1, 1, 64, 16), torch.randn(16, 16))


def explained(work, **settings):
    model, inputs = after_a_layer(work)
    return fusedk.explain_with(**settings)(model, *inputs)


@pytest.mark.parametrize(
    ("work", "share"), [(lambda y: flex_attention(y, y, y), 1 / 9), (counted, 0.1)]
)
def test_higher_order_and_custom_ops_count(work, share):
    data = explained(work).to_dict()
    assert data["coverage"]["flops"] == pytest.approx(share, rel=0.01)
    assert data["unknown_costs"] == []


@pytest.mark.parametrize(
    ("work", "name"), [(secret, "secret"), (lambda y: torch.cdist(y, y, 1.5), "cdist")]
)
def test_an_unknown_cost_is_shown(work, name):
    report = explained(work)
    assert [op["op"] for op in report.to_dict()["unknown_costs"]] == [name]
    assert "Ops of unknown cost" in str(report) and "cost is unknown" in str(report)


@pytest.mark.parametrize(
    ("body", "flags", "complaint"),
    [
        ("F.linear(x, w)", ["--min-native", 0.9, "--dtype", "bfloat16"], None),
        ("F.linear(x, w)", ["--min-native", 0.9], "less than --min-native 0.9"),
        ("x.flip(0)", ["--min-coverage", 0], "no site at all"),
        ("torch.cdist(F.linear(x, w), w, 3)", ["--min-coverage", 0.5], "the cost of cdist"),
    ],
)
def test_gates(cli, body, flags, complaint):
    Path("gated.py").write_text(
        "import torch, torch.nn.functional as F\n"
        f"def build(): return (lambda x, w: {body}), tuple(torch.ones(2, 256, 256))"
    )
    outcome = cli("report", "gated.py:build", "--device", "cuda", *flags)
    assert outcome.status == bool(complaint) and (complaint or "") in outcome.err


@pytest.mark.parametrize("backend", ["fusedk", "inductor"])
@pytest.mark.parametrize("how", ["module", "forward", "layers"])
def test_a_model_that_is_compiled_already(how, backend):
    model, x = sound()
    if how == "forward":
        model.forward = torch.compile(model.forward, backend=backend)
    else:
        for part in [model] if how == "module" else model.layers:
            part.compile(backend=backend)
    assert fusedk.explain(model, x).to_dict()["patterns"]["attention"]["fused"] == LAYERS


@pytest.mark.parametrize("gpu", GPUS)
def test_a_named_gpu(gpu):
    x = torch.ones(512, 512, dtype=torch.bfloat16)
    report = fusedk.explain_with(gpu=gpu)(lambda x: F.linear(x, x), x)
    data = report.to_dict()
    platform = {"mi300x": "hip", "m3-max": "mps"}.get(gpu, "cuda")
    assert (data["device"], data["gpu"]) == (platform, gpu)
    assert (data["sites"][0]["kernel"] == "hopper/gemm") == (gpu == "h100")
    assert str(report).startswith("Nearly all" if gpu == "h100" else "Expect about Inductor's")


@pytest.mark.parametrize("gpu", GPUS)
def test_a_small_product_is_fusedks_on_every_gpu(gpu):
    x = torch.ones(256, 256, dtype=torch.bfloat16)
    assert str(fusedk.explain_with(gpu=gpu)(lambda x: F.linear(x, x), x)).startswith("Nearly all")


def test_a_gpu_that_does_not_fit_is_refused(cli):
    target = "support.reported:sound"
    assert "no hip device" in cli("report", target, "--gpu", "l4", "--device", "hip").refusal
    assert "take no --gpu" in cli("report", target, "--gpu", "l4", "--verify").refusal
    assert json.loads(cli("report", target, "--gpu", "l4", "--json").out)["gpu"] == "l4"


def test_a_layers_launches_and_what_cuts_a_list():
    model, x = sound(batch=1)
    model.layers[1].register_forward_hook(lambda _, inputs, y: y.cumsum(-1))
    with torch.no_grad():
        report = fusedk.explain_with(gpu="h100")(model.bfloat16(), x.bfloat16())
    data = report.to_dict()
    [cut] = data["cuts"]
    assert cut["op"] == "cumsum" and cut["source"].startswith("test_honest_report.py:")
    assert data["layer"]["module"] == "layers.{0-2}"
    ops = [op for launch in data["layer"]["launches"] for op in launch["ops"]]
    assert ops == ["layer_norm", "linear", "attention", "linear"]
    assert "Where a launch list is cut" in str(report) and "The launches of layers" in str(report)


@pytest.mark.parametrize("returns_logits", [False, True])
def test_it_says_when_a_loss_holds_its_logits(returns_logits, always_chunks):
    def model(x, w):
        logits = F.linear(x, w)
        total = F.cross_entropy(logits, torch.zeros(64, dtype=torch.int64))
        return (total, logits) if returns_logits else total

    report = fusedk.explain(model, torch.randn(64, 16), torch.randn(16, 16))
    assert ("holds its logits whole" in str(report)) == returns_logits


@pytest.mark.parametrize(("tokens", "is_chunked"), [(8, False), (8192, True)])
def test_a_few_logits_are_left_whole(tokens, is_chunked):
    def loss(x, weight, labels):
        return torch.nn.functional.cross_entropy(x @ weight.T, labels)

    given = torch.randn(tokens, 16), torch.randn(200, 16), torch.zeros(tokens, dtype=torch.long)
    sites = fusedk.explain(loss, *given).to_dict()["sites"]
    (site,) = (site for site in sites if site["pattern"] == "cross_entropy")
    assert site["kernel"] == "cpu/cross_entropy" if is_chunked else "so few" in site["reason"]
