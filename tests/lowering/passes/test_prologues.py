"""A norm of few rows runs within the wgmma GEMM that reads it, with the values of its own pass."""

import pytest
import torch
import torch.nn.functional as F

from support.tensors import BF16, F32

pytestmark = pytest.mark.usefixtures("hopper")


def noise(*shape, dtype=BF16):
    return torch.randn(shape, dtype=dtype)


def layer(columns, width):
    return noise(columns, width) * width**-0.5


def layer_norm(x, weight):
    return F.layer_norm(x, x.shape[-1:], weight, weight * 0.5)


def rms_norm(x, weight):
    return F.rms_norm(x, x.shape[-1:], weight, 1e-6)


# Teams of 16 and of a warpgroup, the last with a vector for only some of its threads.
@pytest.mark.parametrize("width", [72, 1024, 2056])
@pytest.mark.parametrize("norm", [layer_norm, rms_norm])
def test_every_row_is_normalised_before_it_is_multiplied(lists, norm, width):
    def model(x, scale, weight):
        return F.linear(norm(x, scale), weight)

    rows = noise(61, width) + 3
    assert lists(model, rows, noise(width), layer(40, width))[0][0] == "gemm"


def test_the_normalised_rows_are_also_a_residual(lists):
    def model(x, scale, up, down):
        h = layer_norm(x, scale)
        return h + F.linear(F.gelu(F.linear(h, up)), down)

    given = noise(2, 50, 64), noise(64), layer(128, 64), layer(64, 128)
    assert lists(model, *given) == [["gemm", "gemm"]]


def test_a_float32_stream_with_modulation(lists):
    def model(stream, x, gate, shift, first, second):
        stream = stream + F.linear(x, first) * gate
        h = (F.layer_norm(stream, (64,)) * (1 + gate) + shift).to(BF16)
        return stream, F.linear(h, second)

    modulation = [noise(2, 1, 64, dtype=F32) for _ in range(2)]
    given = noise(2, 50, 64, dtype=F32), noise(2, 50, 64), *modulation
    assert lists(model, *given, layer(64, 64), layer(96, 64)) == [["gemm", "gemm"]]


def test_many_rows_keep_their_pass(lists):
    def model(x, scale, weight):
        return F.linear(rms_norm(x, scale), weight)

    assert lists(model, noise(500, 256), noise(256), layer(8, 256)) == [["norm_rows", "gemm"]]


def test_a_layer_that_reads_a_few_of_many_rows_leaves_them_their_pass(lists):
    def model(x, scale, weight):
        rows = rms_norm(x, scale)
        return rows, F.linear(rows[:, 0], weight)

    assert lists(model, noise(20, 30, 64), noise(64), layer(8, 64)) == [["norm_rows", "gemm"]]
