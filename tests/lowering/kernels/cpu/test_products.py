from contextlib import nullcontext
from dataclasses import replace

import pytest
import torch

from fusedk import ops
from fusedk.lowering.architectures.cpu import CPU
from fusedk.lowering.kernels.records import Step
from fusedk.lowering.ops.products import ACTIVATIONS
from fusedk.lowering.regions.planner import plan
from fusedk.lowering.runtime.platform import Device, Unsupported
from support.accuracy import FLOATS, check, exactly, misaligned
from support.planning import meta

KERNELS = ["cpu/few_rows"]


def layer(outputs, depth, dtype=torch.float32, transposed=False):
    weight = (torch.randn(outputs, depth) / depth**0.5).to(dtype)
    return weight.T.contiguous().T if transposed else weight, torch.randn(outputs, dtype=dtype)


# Tokens fill every height of tile; the outputs and the depth end inside a vector.
@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("dtype", FLOATS)
def test_bias_and_residual(launches, dtype, transposed):
    for tokens in (1, 2, 3, 4, 11):
        x, residual = torch.randn(tokens, 83, dtype=dtype), torch.randn(401, tokens, dtype=dtype).T
        check(ops.linear, launches, KERNELS, x, *layer(401, 83, dtype, transposed), None, residual)


@pytest.mark.parametrize(("tokens", "outputs", "depth"), [(1, 1, 1), (2, 5, 3), (37, 100, 5000)])
def test_sizes(launches, tokens, outputs, depth):
    check(ops.linear, launches, KERNELS, torch.randn(tokens, depth), *layer(outputs, depth))


@pytest.mark.parametrize("activation", [name for name in ACTIVATIONS if name])
def test_activations_from_tiny_to_huge(launches, activation):
    sizes = torch.cat((torch.logspace(-6, 4, 500), torch.tensor([0, 1e15, torch.nan])))
    x = torch.cat((sizes, -sizes))[:, None]
    got = check(ops.linear, launches, KERNELS, x, torch.ones(1, 1), None, activation)
    exact = exactly(ACTIVATIONS[activation], x)
    assert ((got - exact).abs() <= 5e-7 * exact.abs().maximum(x.abs().clamp(max=4)))[
        ~x.isnan()
    ].all()


@pytest.mark.parametrize("transposed", [False, True])
def test_gated_pair(launches, transposed):
    weight, bias = layer(220, 64, torch.bfloat16, transposed)
    x = torch.randn(2, 64, dtype=torch.bfloat16)
    check(ops.gated_linear, launches, KERNELS, x, *weight.chunk(2), *bias.chunk(2))


def test_operands_in_any_layout(launches):
    x, residual = torch.randn(2, 3, 2, 32)[..., ::2].transpose(1, 2)
    check(ops.linear, launches, KERNELS, x, misaligned(torch.randn(16, 16)), residual=residual)


def test_what_lies_beside_the_operands_is_not_read(launches):
    x, weight = torch.full((2, 9, 40), torch.nan)[:, 1:8, 1:38].normal_()
    for view in (weight, weight[:, :7].T):
        assert check(ops.linear, launches, KERNELS, x[:, : view.shape[1]], view).isfinite().all()


def test_a_weight_with_no_contiguous_axis_falls_back(launches):
    check(ops.linear, launches, [], torch.randn(1, 8), torch.randn(4, 16)[:, ::2])


def test_auto_leaves_many_rows_to_torch(launches, monkeypatch):
    monkeypatch.setenv("FUSEDK_KERNELS", "auto")
    check(ops.linear, launches, KERNELS, torch.randn(16, 32), *layer(8, 32))
    check(ops.linear, launches, [], torch.randn(200, 32), *layer(8, 32))


@pytest.mark.parametrize(
    ("rows", "depth", "slow", "is_ours"),
    [
        (40, 128, False, True),
        (40, 64, False, False),
        (400, 128, False, False),
        (400, 64, True, True),
    ],
)
def test_many_rows_stay_where_torch_would_be_no_faster(rows, depth, slow, is_ours):
    device = Device(replace(CPU, slow_dtypes=(torch.bfloat16,) * slow), 1)
    arguments = ops.linear.bind(meta(rows, depth), meta(64, depth))
    step = Step(ops.linear, arguments, ops.linear.layout(arguments))
    with nullcontext() if is_ours else pytest.raises(Unsupported, match="faster for many rows"):
        assert plan([step], step.results, device, "auto")[0].entry == "few_rows"
