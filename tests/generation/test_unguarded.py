"""A repeated call skips Dynamo's guards only where they could never fail."""

from dataclasses import dataclass

import pytest
import torch

from fusedk.generation.unguarded import Repeated


@dataclass
class State:
    flag: bool = False
    count: int = 0
    seen: bool = True


def constant(state, x):
    state.seen = True
    return x + 1


def toggling(state, x):
    state.flag = not state.flag
    return x + state.flag


def counting(state, x):
    state.count += 1
    return x + 1 if state.count < 7 else x - 1


def broken(state, x):
    x = x + 1
    torch._dynamo.graph_break()
    return x * 2


@pytest.mark.parametrize("function", [constant, toggling, counting, broken])
def test_each_call_gives_eagers_result(function):
    compiled = torch.compile(function, backend="fusedk", options={"remainder": "aten"})
    ours, theirs = State(), State()
    for _ in range(3):
        repeated = Repeated(compiled)
        for x in torch.randn(4, 3):
            assert torch.equal(repeated(ours, x), function(theirs, x)) and ours == theirs
        assert (repeated._run is not compiled) == (function is constant)


def test_a_stance_is_followed():
    compiled = torch.compile(constant, backend="eager")
    repeated, given = Repeated(compiled), (State(), torch.ones(2))
    compiled(*given)
    with torch.compiler.set_stance("force_eager"):
        assert all(repeated(*given).eq(2).all() for _ in range(4)) and repeated._run is compiled
