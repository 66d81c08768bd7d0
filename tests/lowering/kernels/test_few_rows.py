import pytest
import torch

from fusedk import ops
from fusedk.lowering.ops.products import ACTIVATIONS
from support.accuracy import FLOATS, check, misaligned

KERNELS = ["few_rows"]


def operands(tokens, outputs, depth, dtype=torch.bfloat16):
    x, weight = torch.randn(tokens, depth), torch.randn(outputs, depth) * depth**-0.5
    return x.to(dtype), weight.to(dtype), torch.randn(outputs, dtype=dtype)


@pytest.mark.parametrize("dtype", FLOATS)
def test_bias_and_residual(launches, policy, dtype):
    residual = torch.randn(3, 50, dtype=dtype)[:, :37]
    check(ops.linear, launches, KERNELS, *operands(3, 37, 136, dtype), residual=residual)


# Tokens fill 1, 2, 8 and 16 columns of the tensor cores.
@pytest.mark.parametrize("tokens", [1, 2, 7, 9, 16])
def test_token_counts(launches, tokens):
    check(ops.linear, launches, KERNELS, *operands(tokens, 20, 1024))


# Less than a stage, and several batches with a ragged end.
@pytest.mark.parametrize("depth", [8, 9000])
def test_depths(launches, depth):
    check(ops.linear, launches, KERNELS, *operands(1, 17, depth))


@pytest.mark.parametrize("activation", [name for name in ACTIVATIONS if name])
def test_activations(launches, activation):
    check(ops.linear, launches, KERNELS, *operands(1, 32, 16, torch.float32), activation)


@pytest.mark.parametrize("dtype", FLOATS)
def test_gated_pair_from_one_packed_weight(launches, dtype):
    x, weight, bias = operands(2, 42, 64, dtype)
    check(ops.gated_linear, launches, KERNELS, x, *weight.chunk(2), *bias.chunk(2))


def test_misaligned_rows_go_to_the_vendor_or_to_a_tiled_product(launches, runtime, monkeypatch):
    x, weight, _ = operands(2, 9, 40)
    if runtime.device.platform == "cuda":
        monkeypatch.setenv("FUSEDK_KERNELS", "auto")
        check(ops.linear, launches, [], misaligned(x), weight)
    monkeypatch.setenv("FUSEDK_KERNELS", "own")
    check(ops.linear, launches, ["gemm"], misaligned(x), weight)


def test_a_non_finite_token_leaves_the_others_alone(launches):
    x, weight, _ = operands(2, 16, 512)
    x[1, 300] = torch.nan
    assert check(ops.linear, launches, KERNELS, x, weight)[0].isfinite().all()


def test_rows_that_lie_in_another_order_in_memory(launches, own):
    x, residual = torch.randn(2, 3, 2, 16).transpose(1, 2)
    weight = torch.randn(16, 16)
    torch.testing.assert_close(ops.linear(x, weight), x @ weight.T)
    got = ops.linear(x.contiguous(), weight, residual=residual)
    torch.testing.assert_close(got, x @ weight.T + residual)
    # No one stride leads from each row to the next, which only an epilogue's input can do without.
    assert [launch.entry for launch in launches] == ["copy_rows", "gemm", "few_rows"]


@pytest.mark.parametrize("tokens", [1, 5])
def test_float32_rows_meet_bfloat16_weights(launches, policy, tokens):
    x, (_, weight, bias) = torch.randn(tokens, 136), operands(1, 37, 136)
    check(ops.linear, launches, KERNELS, x, weight, bias)
    check(
        ops.accumulate_linear, launches, KERNELS, torch.randn(tokens, 50)[:, :37], x, weight, bias
    )
