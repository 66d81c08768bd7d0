import pytest
import torch

from fusedk import ops
from support.accuracy import assert_accurate
from support.recurrences import CASES, assert_follows_the_recurrence, by_tokens, operands
from support.tables import each


@each(**CASES)
def test_chunks_follow_the_recurrence(row):
    assert_follows_the_recurrence(ops.linear_attention.reference, row())


def gradients_of(function, given):
    leaves = [
        x.requires_grad_() for x in given.values() if torch.is_tensor(x) and x.is_floating_point()
    ]
    results = function(**given)
    return torch.autograd.grad(sum(y.double().sin().sum() for y in results), leaves)


@each(
    gated_delta_rule=lambda: operands(70, normalise=True),
    by_channel=lambda: operands(20, by_channel=True),
    mamba=lambda: operands(70, delta=False),
    packed=CASES["packed"],
)
def test_gradients(row):
    given = row()
    for got, exact in zip(
        *(gradients_of(f, given) for f in (ops.linear_attention, by_tokens)), strict=True
    ):
        assert_accurate(got, exact.double(), slack=10)


@pytest.mark.parametrize("function", [ops.linear_attention, ops.linear_attention.reference])
def test_nan_stays_in_its_sequence(function):
    given = operands(30, lengths=[10, 20])
    given["value"][0, 4] = torch.nan
    output, states = function(**given)
    assert (
        output[0, 10:].isfinite().all() and states[1].isfinite().all() and states[0].isnan().all()
    )


def test_the_reference_refuses_boundaries_that_fall():
    with pytest.raises(RuntimeError, match="boundaries do not rise"):
        ops.linear_attention.reference(**operands(9, lengths=[10, -1]))


@each(
    heads=("does not divide", {"query": (2, 5, 3, 24), "key": (2, 5, 3, 24)}),
    log_decay=("log_decay", {"log_decay": (2, 5, 4, 40)}),
    state=("state", {"state": (2, 4, 40, 24)}),
)
def test_bad_shapes_are_named(row):
    reason, shapes = row
    with pytest.raises(ValueError, match=reason):
        ops.linear_attention(**operands(5) | {name: torch.ones(x) for name, x in shapes.items()})


@pytest.mark.inductor
def test_training_through_inductor_traces_no_loop(t):
    def layer(given):
        return ops.linear_attention(**given)

    def compiled(**given):
        return t.call(layer, given)

    for tokens in (70, 200):
        given = {name: t.tensor(x.contiguous(), grad=True) for name, x in operands(tokens).items()}
        for name in given.keys() - {"state"}:
            torch._dynamo.mark_dynamic(given[name], 1)
        for pair in zip(gradients_of(compiled, given), gradients_of(by_tokens, given), strict=True):
            assert_accurate(pair[0], pair[1].double(), slack=10)
    assert t.graphs == 1 and t.fused == {"linear_attention": 1}
