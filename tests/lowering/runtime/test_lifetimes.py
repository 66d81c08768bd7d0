"""Tensors are freed when their last user is done, and not when Python next collects cycles."""

import gc
import weakref

import pytest
import torch
import torch.nn.functional as F

from fusedk.lowering import ops
from fusedk.lowering.regions.program import Program


@pytest.fixture(autouse=True)
def no_collection():
    gc.disable()
    yield
    gc.enable()


def outlives_its_call(function, learned=False):
    for _ in range(2):  # The first call compiles, and torch's compiler has cycles of its own.
        x = torch.randn(2, 16, requires_grad=learned)
        y = function(x)
        if learned:
            y.sum().backward()
        memory = [weakref.ref(tensor.untyped_storage()) for tensor in (x, y)]
        del x, y
    return any(alive() is not None for alive in memory)


@pytest.mark.parametrize("learned", [False, True])
def test_an_op(launches, learned):
    assert not outlives_its_call(ops.rms_norm, learned) and launches


@pytest.mark.parametrize("planned", [False, True])
def test_a_launch_list(recorded, own, monkeypatch, planned):
    if not planned:
        monkeypatch.setattr(Program, "launch", lambda *_: False)
    weight, options = torch.randn(8, 16), {"remainder": "aten"}
    layer = torch.compile(
        lambda x: F.linear(F.rms_norm(x, [16]), weight), backend="fusedk", options=options
    )
    assert not outlives_its_call(layer) and bool(recorded) == planned
