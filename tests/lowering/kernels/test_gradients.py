"""The gradients of norms, layers and experts, beside autograd's for the references in float64."""

import pytest
import torch

from fusedk.lowering import ops
from fusedk.lowering.kernels.gemm.tiles import Tiling
from fusedk.lowering.ops.products import ACTIVATIONS
from support.accuracy import check, check_gradients, misaligned
from support.tensors import BF16, F32

CLAMPED = {"activation": "gelu_sigmoid", "limit": 0.7, "up_offset": 1.0}


def randn(*shape, dtype=F32):
    return (torch.randn(shape) * shape[-1] ** -0.25).to(dtype)


@pytest.mark.parametrize(("dtype", "width"), [(F32, 24), (BF16, 1100)])
def test_norms(launches, force, dtype, width):
    x, (weight, bias) = randn(3, 23, width, dtype=dtype) + 1, randn(2, width, dtype=dtype)
    check_gradients(ops.layer_norm, launches, {"norm_gradients"}, x, weight, bias)
    check_gradients(ops.rms_norm, launches, {"norm_gradients"}, x, weight, weight_offset=1.0)


def test_a_norm_of_strided_rows_with_no_weight(launches):
    x = misaligned(randn(5, 3, 35, dtype=BF16)).transpose(0, 1)
    check_gradients(ops.rms_norm, launches, {"norm_gradients"}, x, dtype=F32)


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_each_activation(launches, activation):
    h = torch.linspace(-9, 9, 148).view(4, 37)
    got, _ = check(ops.gate_gradients, launches, ["gate"], torch.ones(4, 37), h, None, activation)
    y = ACTIVATIONS[activation](h.requires_grad_())
    torch.testing.assert_close(got, torch.autograd.grad(y.sum(), h)[0])


@pytest.mark.parametrize("gate", [None, "halves", "interleaved"])
def test_clamped_gates(launches, gate):
    h, separate = randn(5, 48, dtype=BF16), None if gate else randn(5, 48, dtype=BF16)
    y = check(ops.apply_gate, launches, ["gate"], h, separate, gate=gate, **CLAMPED)
    check(ops.gate_gradients, launches, ["gate"], y, h, separate, gate=gate, **CLAMPED)


def test_a_linear_layer(launches, own):
    given = (randn(*shape, dtype=BF16) for shape in [(2, 20, 24), (40, 24), (40,)])
    residual = randn(2, 20, 40, dtype=BF16)
    check_gradients(ops.linear, launches, {"gemm", "map_expression"}, *given, "gelu", residual)


def test_a_gated_pair(launches, own):
    given = (randn(*shape) for shape in [(3, 24), (40, 24), (40, 24), (40,), (40,)])
    check_gradients(ops.gated_linear, launches, {"gemm", "gate"}, *given)


@pytest.mark.parametrize(
    "tiling", [Tiling(128, 256, cluster=2), Tiling(128, 192, alternating=True)], ids=str
)
def test_a_gate_in_the_epilogues_of_its_products(launches, own, force, hopper, tiling):
    force(tiling)
    shapes = [(2, 67, 24), (264, 24), (264, 24), (264,), (264,), (24, 264), (24,), (2, 67, 24)]
    given = [randn(*shape, dtype=BF16) for shape in shapes]
    check_gradients(ops.gated_mlp, launches, {"gemm"}, *given[:5], "gelu", *given[5:])
    assert {launch.kernel for launch in launches} == {"hopper/gemm", "portable/reduce_expression"}


def routed(tokens, dtype):
    """The second of four experts is never chosen."""
    ids = torch.tensor([0, 2, 3])[torch.rand(tokens, 3).argsort()[:, :2]]
    return randn(tokens, 24, dtype=dtype), ids, torch.rand(tokens, 2).to(dtype)


def test_experts_with_packed_and_transposed_weights(launches, own):
    up, down = randn(4, 24, 32, dtype=BF16).mT, randn(4, 16, 24, dtype=BF16).mT
    biases = randn(4, 32, dtype=BF16), randn(4, 24, dtype=BF16)
    given = *routed(200, BF16), up, down, *biases
    # A clamp's gradient jumps where rounding crosses it, so here it is never reached.
    gate = {**CLAMPED, "gate": "interleaved", "limit": 99.0}
    check_gradients(ops.experts, launches, {"schedule_groups", "gemm", "gate"}, *given, **gate)


def test_experts_with_a_separate_gate_and_skipped_ids(launches, own):
    x, ids, weights = routed(9, F32)
    ids[0, 0], ids[3, 1] = -1, 4
    extras = {"gate_weight": randn(4, 16, 24), "residual": randn(9, 24), "out_of_range": "skip"}
    given = x, ids, weights, randn(4, 16, 24), randn(4, 24, 16)
    check_gradients(ops.experts, launches, {"gemm", "gate"}, *given, **extras, **CLAMPED)


def test_second_derivatives(launches):
    x, weight = randn(3, 16).requires_grad_(), randn(16)

    def curvature(norm):
        (slope,) = torch.autograd.grad(norm(x, weight).square().sum(), x, create_graph=True)
        return torch.autograd.grad(slope.square().sum(), x)

    torch.testing.assert_close(curvature(ops.rms_norm), curvature(ops.rms_norm.reference))
    assert launches[0].entry == "norm_rows"
