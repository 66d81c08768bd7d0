"""A script that runs under Inductor, in accelerate or with no compiler has a way to run here."""

import os
import re
import subprocess
import sys
from functools import partial
from pathlib import Path
from unittest.mock import Mock, patch

import pytest
import torch
import torch.nn.functional as F
from torch._dynamo.utils import counters
from torch._inductor import compile_fx, config, exc, list_mode_options
from torch._inductor.custom_graph_pass import CustomGraphPass
from torch._inductor.utils import fresh_cache

import fusedk
from fusedk.cli import doctor
from support.zoo import VOCABULARY, ZOO

MANUAL = (Path(__file__).parents[2] / "docs" / "options.md").read_text()
NO_COMPILER = """
import pytest, torch

model, x = torch.nn.Sequential(torch.nn.RMSNorm(8), torch.nn.Softmax(0)), torch.randn(4, 8)
with pytest.raises(RuntimeError, match="no working C.. compiler") as error:
    torch.compile(model, backend="fusedk")(x)
options = eval(error.value.args[0].partition("options=")[2].partition(", fusedk")[0])
torch.testing.assert_close(torch.compile(model, backend="fusedk", options=options)(x), model(x))
"""


class Spy(CustomGraphPass):
    """A pass of the user's, which notes a setting in each graph that Inductor compiles."""

    def __init__(self, name="max_autotune"):
        self.name, self.seen = name, []

    def __call__(self, _):
        self.seen.append(config.get_config_copy()[self.name])

    def uuid(self):
        return "spy"


def product(x):
    return F.linear(x, x)


@pytest.mark.parametrize(
    ("given", "name", "value"),
    [
        ({"options": {"epilogue_fusion": False, "kernels": "own"}}, "epilogue_fusion", False),
        ({"options": {"triton.cudagraphs": True}}, "triton.cudagraphs", True),
        ({"options": {"max-autotune": True, "mode": "reduce-overhead"}}, "max_autotune", True),
        ({"options": {"pattern_matcher": False}}, "pattern_matcher", False),
        ({"mode": "lite"}, "fallback_by_default", True),
    ],
    ids=str,
)
@pytest.mark.parametrize("way", ["compile", "optimize"])
@config.patch(fx_graph_cache=False)
@torch._functorch.config.patch(enable_autograd_cache=False)
def test_inductors_own_settings_reach_both_passes(way, given, name, value):
    model, x, spy = torch.nn.Linear(8, 8, bias=False), torch.randn(2, 8), Spy(name)
    compile_ = fusedk.optimize if way == "optimize" else partial(torch.compile, backend="fusedk")
    model = compile_(model, **given)
    with config.patch(post_grad_custom_post_pass=spy):
        (y := model(x)).backward(incoming := torch.randn(2, 8))
    torch.testing.assert_close((y, model.weight.grad), (x @ model.weight.T, incoming.T @ x))
    assert spy.seen == [value, value]


def test_optimize_takes_all_that_torch_compile_does():
    seen = []
    options = {"guard_filter_fn": lambda guards: seen.append(1) or [True] * len(guards)}
    fusedk.optimize(torch.nn.Linear(8, 8), options=options | {"remainder": "aten"})(torch.ones(8))
    assert seen
    for mode in list_mode_options():
        assert fusedk.optimize(torch.nn.Linear(8, 8), mode)


def test_inductors_options_are_in_the_key_of_its_caches():
    def is_cached(**options):
        torch.compiler.reset()
        counters.clear()
        torch.compile(product, backend="fusedk", options=options)(torch.ones(4, 4))
        return counters["inductor"]["fxgraph_cache_miss"] == 0

    spies = Spy(), Spy()
    with fresh_cache():
        assert [is_cached(), is_cached()] == [False, True]
        assert [is_cached(epilogue_fusion=False) for _ in range(2)] == [False, True]
        assert [is_cached(pattern_matcher=False) for _ in range(2)] == [False, True]
        assert [is_cached(post_grad_custom_post_pass=x) for x in spies] == [False, True]


@pytest.mark.parametrize(
    ("given", "words"),
    [
        ({"options": {"max_autotun": True}}, "no option 'max_autotun'.*mean 'max_autotune'"),
        ({"options": {"max_autotune": "yes"}}, "max_autotune, got str"),
        ({"options": {"max_autotune": True, "remainder": "aten"}}, "need the remainder 'inductor'"),
        ({"mode": "fastest"}, "mode is 'fastest'.*lite"),
    ],
    ids=["name", "type", "remainder", "mode"],
)
def test_what_neither_takes_is_refused(given, words):
    with pytest.raises((ValueError, RuntimeError), match=words):
        fusedk.optimize(torch.nn.Linear(8, 8), **given)
    with pytest.raises(RuntimeError, match=words):
        torch.compile(product, backend="fusedk", **given)(torch.ones(4, 4))


@pytest.mark.parametrize("library", ["Accelerator", "Trainer"])
def test_the_manual_quotes_accelerates_error_and_gives_a_line_that_works(library, tmp_path):
    accelerate, hf = map(pytest.importorskip, ["accelerate", "transformers"])
    section = MANUAL.partition("## Trainer and accelerate")[2].partition("\n## ")[0]
    quoted, line = re.findall(r"(?ms)^```\w*\n(.*?)\n```", section)
    model, tokens = ZOO["llama"].build("sdpa", "cpu")[0], torch.randint(3, VOCABULARY, (1, 9))
    before = model.lm_head.weight.clone()

    def train(backend):
        accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)
        if library == "Trainer":
            settings = {"use_cpu": True, "max_steps": 1, "torch_compile_backend": backend}
            rows = [{"input_ids": tokens[0], "labels": tokens[0]}]
            return hf.Trainer(model, hf.TrainingArguments(tmp_path, **settings), None, rows).train()
        accelerator = accelerate.Accelerator(cpu=True, dynamo_backend=backend)
        prepared, optimizer = accelerator.prepare(model, torch.optim.SGD(model.parameters()))
        accelerator.backward(prepared(tokens, labels=tokens).loss)
        return optimizer.step()

    with patch.dict(os.environ), pytest.raises(ValueError) as error:
        train("fusedk")
    assert f"ValueError: {error.value}" == quoted
    exec(line, {"fusedk": fusedk, "model": model})
    with patch("fusedk.handover.hand_over", side_effect=lambda x, *_, **__: x.forward) as inductor:
        train(None)
    assert "fusedk." in inductor.call_args.args[0].code
    assert not torch.equal(model.lm_head.weight, before)


def test_with_no_compiler_the_errors_advice_runs(tmp_path):
    bare = {name: x for name, x in os.environ.items() if name not in ("CC", "CXX")}
    bare |= dict.fromkeys(["PATH", "TORCHINDUCTOR_CACHE_DIR"], str(tmp_path))
    subprocess.run([sys.executable, "-c", NO_COMPILER], env=bare, check=True)


@pytest.mark.parametrize(
    ("lack", "variable"),
    [(exc.InvalidCxxCompiler(), "CXX"), (RuntimeError("Failed to find C compiler."), "CC")],
    ids=["Inductor", "Triton"],
)
@torch._functorch.config.patch(enable_autograd_cache=False)
def test_a_backward_pass_that_lacks_a_compiler_names_the_way_too(monkeypatch, lack, variable):
    y = torch.compile(product, backend="fusedk")(torch.ones(4, 4, requires_grad=True))
    failure = Mock(side_effect=exc.InductorError(lack, None))
    monkeypatch.setattr(compile_fx, "compile_fx_inner", failure)
    with pytest.raises(RuntimeError, match=f'in {variable}. With options=."remainder": "aten"'):
        y.sum().backward()


def test_the_doctor_names_the_way_without_compilers(monkeypatch):
    monkeypatch.setattr(doctor, "platform_of", lambda _: "cuda")
    monkeypatch.setenv("CXX", "absent++")
    monkeypatch.setenv("CC", "absent")
    lacks = {x.subject: x.detail for x in doctor._compilers() if 'remainder="aten"' in x.detail}
    assert "needs absent++ " in lacks["C++ compiler"] and "needs absent " in lacks["C compiler"]
