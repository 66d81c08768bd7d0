"""`fusedk.optimize` leaves a model that is the same in all but its speed."""

import copy
import gc
import inspect
import io
import pickle
import sys
import time
import weakref

import pytest
import torch
from torch import nn

import fusedk
from fusedk import progress
from support.reported import LAYERS, sound

QUICK = {"remainder": "aten"}


def test_it_compiles_that_model_alone(recorded):
    model, x = sound()
    plain, signature = copy.deepcopy(model), inspect.signature(model.forward)
    assert fusedk.optimize(model) is model and type(model) is type(plain)
    assert model.state_dict().keys() == plain.state_dict().keys()
    assert inspect.signature(model.forward) == signature
    with torch.no_grad():
        wanted = plain(x)
        assert not recorded
        torch.testing.assert_close(model.forward(x), wanted)
    assert recorded
    assert fusedk.explain(model, x).to_dict()["patterns"]["attention"]["fused"] == LAYERS


def test_torchs_own_modules_are_compiled_and_train(recorded):
    plain, x = nn.Sequential(nn.Linear(8, 8), nn.GELU()), torch.randn(2, 8)
    model = fusedk.optimize(copy.deepcopy(plain), options=QUICK)
    found = (torch.autograd.grad(m(x).sum(), list(m.parameters())) for m in (model, plain))
    torch.testing.assert_close(*found)
    with torch.no_grad():
        model(x)
    assert recorded


def test_a_copy_has_its_own_weights_and_a_pickle_needs_no_fusedk():
    model, x = fusedk.optimize(nn.Linear(8, 8, bias=False), options=QUICK), torch.randn(2, 8)
    twin, saved = copy.deepcopy(model), pickle.dumps(model)
    nn.init.zeros_(twin.weight)
    assert model(x).all() and not twin(x).any()
    assert b"fusedk" not in saved
    torch.testing.assert_close(pickle.loads(saved)(x), model(x))


def test_many_models_do_not_share_a_limit_of_graphs(recorded):
    with torch.no_grad(), torch._dynamo.config.patch(recompile_limit=1):
        for width in (8, 16, 24):
            recorded.clear()
            fusedk.optimize(nn.Linear(width, 8), options=QUICK)(torch.randn(2, width))
            assert recorded


def test_a_forward_that_was_replaced_still_runs():
    model = nn.Identity()
    model.forward = lambda x: x + 1
    twice = fusedk.optimize(fusedk.optimize(model, options=QUICK), options=QUICK)
    assert twice(torch.zeros(1)) == 1


def test_the_model_can_be_freed():
    model = fusedk.optimize(nn.Linear(8, 8), options=QUICK)
    model(torch.randn(2, 8))
    weight = weakref.ref(model.weight)
    del model
    gc.collect()
    assert weight() is None


def test_bad_arguments_are_named_at_once():
    with pytest.raises(TypeError, match="not function"):
        fusedk.optimize(lambda x: x)
    with pytest.raises(ValueError, match="no option 'kernel'"):
        fusedk.optimize(nn.Identity(), options={"kernel": "own"})
    with pytest.raises(ValueError, match="this one is compiled"):
        fusedk.optimize(torch.compile(nn.Identity()))


def capture_progress(monkeypatch, is_terminal):
    screen = io.StringIO()
    screen.isatty = lambda: is_terminal
    monkeypatch.setattr(sys, "stderr", screen)
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(progress, "PATIENCE_SECONDS", 0)
    return screen


@pytest.mark.parametrize("is_terminal", [True, False])
def test_a_slow_compilation_shows_on_a_terminal(monkeypatch, is_terminal):
    screen = capture_progress(monkeypatch, is_terminal)
    monkeypatch.setattr("fusedk.backend.lower", lambda *_: time.sleep(0.3) or [])
    torch.compile(lambda x: x + 1, backend="fusedk", options=QUICK)(torch.ones(1))
    assert ("fusedk is fusing a graph" in screen.getvalue()) == is_terminal


@pytest.mark.parametrize("backend", ["fusedk", "eager"])
def test_slow_tracing_shows_for_this_backend_alone(monkeypatch, backend):
    screen = capture_progress(monkeypatch, is_terminal=True)
    progress.show_tracing()
    pause = torch.compiler.assume_constant_result(lambda: time.sleep(0.3))
    torch.compile(lambda x: pause() or x + 1, backend=backend)(torch.ones(0))
    assert ("Dynamo is tracing" in screen.getvalue()) == (backend == "fusedk")
