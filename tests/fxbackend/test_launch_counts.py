"""The report's counts are planned, and must be what then runs."""

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

import fusedk
from support.tensors import BF16

WIDTH = 32


def operands(grad=False):
    x, weight = torch.randn(2, 3, WIDTH), torch.randn(WIDTH, WIDTH) / 6
    return x.to(BF16), weight.to(BF16).requires_grad_(grad)


def counts(fn, *args, **settings):
    data = fusedk.explain_with(**settings)(fn, *args).to_dict()
    return data["launch_lists"], data["launches"]


def layers(x, weight):
    return F.linear(F.linear(x, weight).relu(), weight)


def cut(x, weight):
    return layers(layers(x, weight).cumsum(1), weight)


def broken(x, weight):
    x = layers(x, weight)
    torch._dynamo.graph_break()
    return x


def repeated(x, weight):
    for _ in range(3):
        x = broken(x, weight)
    return x


def checkpointed(x, weight):
    return checkpoint(layers, x, weight, use_reentrant=False)


@pytest.mark.parametrize(
    ("model", "expected"),
    [(layers, (1, 2)), (cut, (2, 4)), (repeated, (3, 6)), (checkpointed, (0, 2))],
)
def test_the_counts_are_what_runs(launches, model, expected):
    assert counts(model, *operands()) == expected
    assert len(launches) == expected[1]


def test_the_device_need_not_be_present():
    with torch.device("meta"):
        given = operands()
    assert counts(cut, *given, device="cuda") == (2, 4)


def test_training_counts_the_forward_pass_alone(launches, own):
    assert counts(F.linear, *operands(grad=True)) == (0, 1)
    assert len(launches) == 1


def test_a_loss_has_a_launch_for_each_chunk(launches, always_chunks):
    def loss(x, weight, labels):
        return F.cross_entropy(F.linear(x, weight).float(), labels)

    x, weight = torch.randn(600, 8).to(BF16), torch.randn(40, 8).to(BF16).requires_grad_()
    assert counts(loss, x, weight, torch.randint(40, [600])) == (0, len(launches))
    assert len(launches) > 1


def test_stock_ops_count_nothing():
    assert counts(lambda x, _: x.cumsum(0), *operands(), device="cuda") == (0, 0)
