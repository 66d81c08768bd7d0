"""Launch lists under Inductor's C++ wrapper, which puts their text into a string literal."""

import pytest
import torch
import torch.nn.functional as F
from torch._inductor import config

from fusedk.lowering import ops
from fusedk.lowering.regions.program import Instruction, Program


def test_any_argument_survives_a_string_literal():
    awkward = ['[["mul", {"other": "$1"}]]', "'''", "\\n\n", "??/ 100%25 é", -1e-30]
    text = Program([Instruction(ops.add.opaque, awkward, {})], [], "auto").text()
    assert text.isascii() and text.isprintable()
    assert not any(part in text for part in ('"', "\\", "?", "'''"))
    assert Program.parse(text).instructions[0].args == awkward


def step(x, weight, cache, slots):
    y = F.linear(F.rms_norm(x, (32,), eps=1e-5), weight)
    ops.cache_write(cache, 0, slots, y)
    return F.linear(torch.tanh(y * x) + 1, weight).cumsum(-1)


@pytest.mark.parametrize("dynamic", [False, True])
@torch.no_grad()
def test_a_list_that_writes_a_cache(recorded, own, dynamic):
    compiled = torch.compile(step, backend="fusedk", dynamic=dynamic)
    weight, ours, theirs = torch.randn(32, 32) / 6, *(torch.zeros(8, 32) for _ in range(2))
    for slots in ([1, 5], [0, 2, 7] if dynamic else [0, 7]):
        x, slots = torch.randn(len(slots), 32), torch.tensor(slots)
        recorded.clear()
        with config.patch(cpp_wrapper=True):
            got = compiled(x, weight, ours, slots)
        torch.testing.assert_close((got, ours), (step(x, weight, theirs, slots), theirs))
        assert {ops.linear, ops.cache_write} <= {s.op for launch in recorded for s in launch.steps}
