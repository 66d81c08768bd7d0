"""Float32 on tensor cores: TF32 only where torch allows it, and otherwise float32's accuracy."""

import pytest
import torch

from fusedk.lowering import ops
from fusedk.lowering.kernels.gemm import tiles
from fusedk.lowering.kernels.gemm.tiles import Tiling
from support import heads
from support.accuracy import check, check_gradients, exactly
from support.products import operands, stored
from support.tables import each
from support.tensors import F32

pytestmark = pytest.mark.usefixtures("own")
SPLIT = ["split_terms", "split_terms", "gemm"]


@pytest.fixture(params=["own", "ampere"])
def family(request, runtime):
    if request.param == "ampere" or not runtime.device.architecture.wgmma:
        request.getfixturevalue("ampere")


def error_of(got, exact):
    """Relative to each row's and each column's size, so that a small one counts too."""
    error, size = (got.double() - exact).square(), exact.square()
    return max(float((error.sum(i) / size.sum(i)).mean().sqrt()) for i in (0, 1))


def spread(x, bits):
    return x * torch.exp2(torch.randint(-bits, bits + 1, x.shape).float())


@each(
    ordinary=(256, lambda x, w: (x, w)),
    long=(4096, lambda x, w: (x, w)),
    long_and_positive=(4096, lambda x, w: (x.abs(), w.abs())),
    positive=(256, lambda x, w: (x.abs(), w.abs())),
    wide_exponents=(512, lambda x, w: (spread(x, 12), spread(w, 8))),
    subnormal_rows=(256, lambda x, w: (x * 2.0**-135, w * 2.0**40)),
    subnormal_results=(256, lambda x, w: (x * 2.0**-70, w * 2.0**-65)),
    huge=(512, lambda x, w: (x * 2.0**100, w * 2.0**20)),
)
def test_split_floats_are_no_less_accurate_than_torchs_product(launches, family, force, gpu, row):
    force(Tiling(128, 128))
    (depth, change), size = row, 24 if gpu else 2048
    x, weight = change(*operands(size, size, depth // (4 if gpu and depth > 512 else 1), F32)[:2])
    got, exact = ops.linear(x, weight), x.double() @ weight.double().t()
    assert [launch.entry for launch in launches] == SPLIT
    # A CPU's product keeps many partial sums, where a GPU's keeps one.
    torchs = sum(x[:, k, None] * weight[:, k] for k in range(x.shape[1])) if gpu else x @ weight.t()
    assert error_of(got, exact) <= error_of(torchs, exact)


def test_infinities_and_nan_reach_the_same_results(launches, family):
    x, weight, _ = operands(40, 48, 256, F32)
    x[0, 0], x[1, 1], x[2, 2], weight[3, 3] = torch.inf, -torch.inf, torch.nan, torch.inf
    x[20, 4], weight[:, 4], weight[5, 0], weight[6, 0] = torch.finfo().max, 0.5, 0.0, 2.0**-149
    got, wanted = ops.linear(x, weight), x.double() @ weight.double().t()
    assert [launch.entry for launch in launches if not launch.auxiliary] == ["gemm"]
    torch.testing.assert_close(got.double(), wanted, rtol=1e-5, atol=1e-5, equal_nan=True)


def test_split_floats_with_every_epilogue_and_a_split_sum(launches, family, force, monkeypatch):
    x, weight, bias = operands(130, 2 * 68, 381, F32)
    force(Tiling(128, 128))
    check(ops.linear, launches, SPLIT, x, weight, bias, "gelu", torch.randn(130, 136))
    force(Tiling(128, 128, splits=2))
    monkeypatch.setattr(tiles, "gathers", lambda *_: False)
    kernels = ["split_terms", *SPLIT, "sum_splits"]
    check(ops.gated_linear, launches, kernels, x[:40], *weight.chunk(2), *bias.chunk(2))


def test_split_floats_of_transposed_operands(launches, family):
    a, b, _ = operands(40, 72, 260, F32)
    out = torch.empty(40, 72)
    ops.gemm(*stored(a, b, "tn"), out, "tn")
    assert [launch.entry for launch in launches][:3] == SPLIT
    assert error_of(out, a.double() @ b.double().t()) < 3e-7


@pytest.mark.parametrize("rows", [40, 300])
def test_tf32_follows_torchs_flag_and_rounds(launches, family, tf32, rows):
    x, weight, bias = operands(rows, 72, 100, F32)
    given = x.abs(), weight.abs(), bias, "relu", torch.randn(rows, 72)
    exact = exactly(ops.linear.reference, *given)
    # Truncated operands would be off by 7e-4.
    assert 1e-6 < error_of(ops.linear(*given), exact) < 1e-4
    assert [launch.kernel.startswith("portable") for launch in launches] == [False]
    torch.set_float32_matmul_precision("highest")
    check(ops.linear, launches, ["portable/gemm"], *given)


@pytest.mark.parametrize("widths", [(64, 64), (72, 128)])
def test_attention(launches, ampere, tf32, widths):
    given = *heads.operands(70, 130, widths, (2, 1), dtype=F32), heads.window(70, 130, 90)
    exact = exactly(ops.attention.reference, *given).flatten(0, 2)
    assert 1e-5 < error_of(ops.attention(*given).flatten(0, 2), exact) < 1e-3
    torch.set_float32_matmul_precision("highest")
    launches.clear()
    got, torchs = ops.attention(*given), ops.attention.reference(*given)
    assert launches[-1].kernel == "ampere/flash_attention"
    assert error_of(got.flatten(0, 2), exact) <= 1.25 * error_of(torchs.flatten(0, 2), exact)


def test_attention_to_infinite_and_subnormal_numbers(launches, ampere):
    query, key, value = heads.operands(20, 40, (32, 32), dtype=F32)
    key[..., 3, 0], value[..., 5, 1] = -torch.inf, torch.inf
    given = query.abs(), key, value * 2.0**-120
    got, exact = ops.attention(*given), exactly(ops.attention.reference, *given)
    assert launches[-1].kernel == "ampere/flash_attention"
    torch.testing.assert_close(got.double() * 2.0**120, exact * 2.0**120, rtol=1e-5, atol=1e-5)


def test_attentions_gradients(launches, ampere):
    given = heads.operands(70, 100, (40, 64), (2, 1), dtype=F32)
    check_gradients(ops.attention, launches, {"attention_gradients"}, *given, causal=True)
    assert "ampere/attention_gradients" in (launch.kernel for launch in launches)
