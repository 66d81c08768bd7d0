"""The GEMM of NVIDIA's GPUs without wgmma, and the GEMV that is their skinny GEMM."""

import pytest
import torch

from fusedk.lowering import ops
from fusedk.lowering.kernels.gemm.tiles import Tiling
from support.accuracy import assert_accurate, check
from support.integer_weights import OTHER_FORMATS
from support.products import operands, stored
from support.tensors import BF16, F16

pytestmark = pytest.mark.usefixtures("own", "ampere")
MMA = ["ampere/gemm"]


@pytest.mark.parametrize("tiling", [Tiling(128, 256), Tiling(128, 128), Tiling(64, 64)], ids=str)
def test_both_sides_of_every_tile_edge(launches, force, tiling):
    force(tiling)
    high, wide = tiling.rows, tiling.columns
    for shape in [(high - 1, wide - 8, 24), (high + 1, wide + 8, 392 if high == 64 else 72)]:
        residual = torch.randn(shape[:2], dtype=BF16)
        check(ops.linear, launches, MMA, *operands(*shape), "gelu", residual)


def test_a_gated_pair_of_an_odd_width_and_its_split_sum(launches, force):
    x, weight, bias = operands(70, 2 * 67, 264, F16)
    force(Tiling(128, 128))
    check(ops.gated_linear, launches, MMA, x, *weight.chunk(2), *bias.chunk(2), "gelu")
    force(Tiling(64, 128, splits=3))
    check(ops.gated_linear, launches, [*MMA, "sum_splits"], x, *weight.chunk(2), *bias.chunk(2))


@pytest.mark.parametrize("layout", ["nn", "tn"])
def test_transposed_operands_accumulate_in_place(launches, force, layout):
    force(Tiling(128, 128))
    a, b, _ = operands(136, 200, 72)
    out = torch.randn(136, 200)
    exact = a.double() @ b.double().t() + out
    ops.gemm(*stored(a, b, layout), out, layout, addend=out)
    assert [launch.kernel for launch in launches] == MMA
    assert_accurate(out, exact)


@pytest.mark.parametrize(("tokens", "entry"), [(20, "few_rows"), (50, "few_rows"), (70, "gemm")])
@pytest.mark.parametrize("name", ["tiles_by_128", "nf4_twice_quantised"])
def test_narrow_weights_are_read_as_they_are_stored(launches, name, tokens, entry):
    given, exact = OTHER_FORMATS[name]()
    x = torch.randn(tokens, exact.shape[1], dtype=BF16)
    got = ops.scaled_linear(x, None, **given)
    assert [launch.entry for launch in launches if not launch.auxiliary] == [entry]
    assert "expand_weight" not in (launch.entry for launch in launches)
    assert_accurate(got, x.double() @ exact.double().t())


@pytest.mark.parametrize("tokens", [17, 32])
def test_up_to_32_rows_read_each_weight_once(launches, tokens):
    x, weight, bias = operands(tokens, 2 * 40, 264)
    check(ops.gated_linear, launches, ["few_rows"], x, *weight.chunk(2), *bias.chunk(2))
    assert launches[0].block_groups == 1


@pytest.mark.parametrize("block", [(1, 32), (128, 128), (1, 384)])
def test_fp8(launches, runtime, block):
    if not runtime.device.architecture.fp8_mma:
        pytest.skip("it needs compute capability 8.9")
    x, weight = (torch.randn(rows, 384).to(torch.float8_e4m3fn) for rows in (70, 256))
    of_x = torch.rand(70, 384 // block[1]) + 0.5
    of_weight = torch.rand(256 // block[0], 384 // block[1]) + 0.5
    check(ops.scaled_linear, launches, MMA, x, of_x, weight, of_weight, dtype=BF16)
