"""The report counts all the work, and no gate passes on what it could not see."""

import json
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
import transformers as hf
from torch.nn.attention.flex_attention import flex_attention
from torch.utils.flop_counter import register_flop_formula

import fusedk
from fusedk.lowering.configs.results import results_for
from fusedk.lowering.runtime.targets import GPUS, description_of
from support.reported import LAYERS, sound, wrong_axis
from support.zoo import GROUPED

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


@torch.library.custom_op("honest::writing", mutates_args=["out"])
def writing(x: torch.Tensor, out: torch.Tensor) -> None:
    out.copy_(x @ x.mT @ x)


def looping(y):
    return torch.while_loop(lambda i, _: i < 3, lambda i, y: (i + 1, y.sin()), (torch.tensor(0), y))


@torch.no_grad()
@torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True)
@pytest.mark.parametrize(
    ("work", "name"),
    [
        (secret, "secret"),
        (lambda y: writing(y, torch.empty_like(y)), "writing"),
        (lambda y: torch.cdist(y, y, 1.5), "cdist"),
        (looping, "while_loop"),
        (lambda y: F.linear(y[y[..., 0] > 0], y[0, 0]), "linear"),
        (
            lambda y: torch.sparse.mm(torch.eye(64).to_sparse(), y[0, 0]),
            "_sparse_addmm (uncompiled)",
        ),
    ],
)
def test_an_unknown_cost_is_shown(work, name):
    report = explained(work)
    assert [op["op"] for op in report.to_dict()["unknown_costs"]] == [name]
    assert "Ops of unknown cost" in str(report) and "cost is unknown" in str(report)


class Layer(torch.autograd.Function):
    @staticmethod
    def forward(context, x, w):
        context.save_for_backward(w)
        return F.linear(x, w)

    @staticmethod
    def backward(context, incoming):
        return incoming @ context.saved_tensors[0], None


region = torch.compiler.nested_compile_region(lambda x, w: F.linear(x, w))
directly = torch.compiler.disable(fusedk.ops.linear.__call__)


@pytest.mark.parametrize(
    ("model", "layers"),
    [
        (lambda x, w: region(region(region(x, w), w), w), 3),
        (lambda x, w: Layer.apply(x, w), 1),
        (lambda x, w: directly(x, w), 1),
    ],
)
def test_a_body_counts_as_often_as_a_forward_pass_runs_it(model, layers):
    x, w = torch.randn(64, 16, requires_grad=True), torch.randn(16, 16)
    assert fusedk.explain(model, x, w).to_dict()["flops"]["total"] == layers * LAYER_FLOPS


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
    for called in (model, model.forward):
        data = fusedk.explain(called, x).to_dict()
        assert data["patterns"]["attention"]["fused"] == LAYERS
    assert ("compiled alone" in str(fusedk.explain(model, x))) == (how == "layers")


@torch.no_grad()
@pytest.mark.parametrize("how", ["optimize", "forward"])
def test_a_compiled_language_model_is_reported_as_it_runs(how):
    config = hf.LlamaConfig(**GROUPED | {"num_hidden_layers": 2})
    model, ids = hf.LlamaForCausalLM(config).bfloat16().eval(), torch.ones(1, 4, dtype=torch.long)
    explain = fusedk.explain_with(gpu="h100")
    if how == "optimize":  # It traces only the first layer.
        data = explain(fusedk.optimize(model).forward, ids).to_dict()
    else:
        model.forward = torch.compile(model.forward, backend="fusedk")
        data = explain(model.generate, ids, max_new_tokens=1).to_dict()
    assert (data["graphs"], data["graph_breaks"]) == (1, [])
    assert data["layer"]["module"] == "model.layers.{0-1}"
    attending = [site["module"] for site in data["sites"] if site["pattern"] == "attention"]
    assert attending == ["model.layers.0.self_attn", "model.layers.1.self_attn"]


def test_it_says_when_an_evaluated_model_has_gradients_on():
    model, x = sound()
    assert "call it under torch.no_grad()" in str(fusedk.explain(model.eval(), x))
    with torch.no_grad():
        assert fusedk.explain(model, x).to_dict()["remarks"] == []


@pytest.mark.parametrize("gpu", GPUS)
def test_a_named_gpu(gpu):
    x = torch.ones(512, 512, dtype=torch.bfloat16)
    report = fusedk.explain_with(gpu=gpu)(lambda x: F.linear(x, x), x)
    data = report.to_dict()
    platform = {"mi300x": "hip", "m3-max": "mps"}.get(gpu, "cuda")
    assert (data["device"], data["gpu"]) == (platform, gpu)
    assert (data["sites"][0]["kernel"] == "hopper/gemm") == (gpu == "h100")
    assert str(report).startswith("Nearly all" if gpu == "h100" else "Expect about Inductor's")
    assert ("has not been timed on this kind of GPU" in str(report)) == (gpu != "h100")


def test_a_named_h100_has_the_tuning_results_that_a_real_one_would():
    assert results_for(description_of("h100"), "gemm").all()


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


def cuts_of(model, *shapes, dynamic=None):
    inputs = [torch.ones(shape, dtype=torch.bfloat16) for shape in shapes]
    compiled = torch.compiler.disable(lambda: inner(*inputs))
    inner = torch.compile(model, dynamic=dynamic)
    return fusedk.explain_with(gpu="h100")(lambda: compiled()).to_dict()["cuts"]


def test_a_cut_names_the_op_to_blame_and_not_the_pointwise_work_around_it():
    def model(x, w):
        return F.linear((F.linear(x, w).flip(0) * 2).cumsum(0).tanh(), w)

    def scaled_twice(x, w):
        y = F.linear(x, w)
        return F.linear((y * y.amax()).flip(0), w)

    for each in (model, scaled_twice):
        [cut] = cuts_of(each, (64, 64), (64, 64))
        assert (cut["op"], cut["reason"], cut["deliberate"]) == (
            "flip",
            "no pattern takes it",
            False,
        )


def test_a_deliberate_cut_has_its_op_and_line_too():
    def model(x, y, w):
        return F.linear(x, w), F.linear(y, w)

    [cut] = cuts_of(model, (8, 64), (24, 64), (64, 64), dynamic=True)
    assert cut["source"] == f"test_honest_report.py:{model.__code__.co_firstlineno + 1}"
    assert cut["op"] == "linear" and cut["deliberate"] and "other symbolic sizes" in cut["reason"]


@torch.no_grad()
def test_the_first_lines_say_what_to_change():
    explain, (model, x) = fusedk.explain_with(gpu="h100"), wrong_axis()
    assert any(
        line.startswith("Look at layers.{0-2} (reported.py:") and "attention is missed" in line
        for line in explain(model, x).to_dict()["advice"]
    )

    def flipping(x):
        for _ in range(4):
            x = F.linear(x, x).flip(0)
        return x

    last = explain(flipping, torch.ones(64, 64, dtype=torch.bfloat16)).to_dict()["advice"][-1]
    assert last.startswith("flip at test_honest_report.py:") and "3 times" in last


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
