"""The report's counts are planned, and must be what then runs."""

from collections import Counter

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


def kernels_of(launches):
    return dict(Counter(launch.kernel for launch in launches))


def block(x, weight):
    return x + layers(F.rms_norm(x, [WIDTH]), weight).cumsum(1) @ weight


@pytest.mark.parametrize("model", [block, checkpointed])
def test_training_counts_both_passes_as_they_are_joined(launches, own, model):
    given = operands(grad=True)
    data = fusedk.explain(model, *given).to_dict()
    launches.clear()
    y = torch.compile(model, backend="fusedk")(*given)
    assert data["kernels"] == kernels_of(launches) and data["launch_lists"] > 0
    assert [cut["op"] for cut in data["cuts"]] == ["linear", "cumsum"] * (model is block)
    launches.clear()
    y.sum().backward()
    assert data["backward"]["kernels"] == kernels_of(launches)
    assert data["backward"]["launches"] == len(launches) > data["launches"]


def test_training_is_counted_alike_for_an_absent_gpu(request, own):
    with torch.device("meta"):
        absent = fusedk.explain_with(device="cuda")(block, *operands(grad=True)).to_dict()
    request.getfixturevalue("hopper")
    present = fusedk.explain(block, *operands(grad=True)).to_dict()
    for key in ("launch_lists", "kernels", "backward"):
        assert absent[key] == present[key]


def test_it_says_when_the_backward_pass_cannot_be_traced():
    data = fusedk.explain_with(device="cuda")(
        lambda x, weight: torch.special.zeta(layers(x, weight).float(), 2), *operands(grad=True)
    ).to_dict()
    assert data["launches"] >= 2 and data["backward"] is None
    assert "counted singly" in data["remarks"][0] and "zeta" in data["remarks"][0]


def test_a_backward_pass_within_the_call_is_no_forward_work():
    def step(x, weight):
        layers(x, weight).sum().backward()

    assert fusedk.explain(step, *operands(grad=True)).to_dict()["flops"]["uncompiled"] < WIDTH


@pytest.mark.parametrize("kernels", ["auto", "portable"])
def test_a_loss_has_launches_for_each_chunk(launches, always_chunks, kernels):
    def loss(x, weight, labels):
        return F.cross_entropy(F.linear(x, weight).float(), labels)

    x, weight = torch.randn(600, 8).to(BF16), torch.randn(40, 8).to(BF16).requires_grad_()
    found = counts(loss, x, weight, torch.randint(40, [600]), options={"kernels": kernels})
    assert found[1] == len(launches) > 1


def branching(x, weight):
    return torch.cond(x.sum() > -1e9, layers, lambda x, w: F.linear(x, w), (x, weight))


def called_directly(x, weight):
    return torch.compiler.disable(fusedk.ops.linear.__call__)(layers(x, weight), weight)


@torch.compile(dynamic=True)
def normed_layer(x, weight):
    return F.linear(F.rms_norm(x, [WIDTH]), weight)


def of_many_sizes(x, weight):
    """Only a few rows are normalised by the product's own launch."""
    run = torch.compiler.disable(lambda n: normed_layer(x[0, :2].repeat(n, 1), weight))
    return run(1), run(40)


@pytest.mark.parametrize("model", [branching, called_directly, of_many_sizes])
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_what_is_decided_at_run_time_is_counted(launches, model, mode):
    with mode():
        data = fusedk.explain(model, *operands()).to_dict()
    assert data["kernels"] == kernels_of(launches) and len(launches) > 1


def test_stock_ops_count_nothing():
    assert counts(lambda x, _: x.cumsum(0), *operands(), device="cuda") == (0, 0)
