import pytest
import torch

from fusedk import ops
from fusedk.lowering.kernels.gemm import tiled as tiled_plans
from fusedk.lowering.kernels.gemm import tiles
from fusedk.lowering.kernels.gemm.tiles import Tiling
from support.accuracy import FLOATS, assert_accurate, check, misaligned
from support.products import operands, stored

pytestmark = pytest.mark.usefixtures("own")
PORTABLE = ["portable/gemm"]


@pytest.mark.parametrize(
    "tiling",
    [
        Tiling(128, 256, cluster=2),
        Tiling(128, 192),
        Tiling(128, 192, alternating=True, cluster=2),
        Tiling(128, 128, alternating=True, band=2),
        Tiling(128, 64),
        Tiling(64, 64, alternating=True),
    ],
    ids=str,
)
def test_both_sides_of_every_tile_edge(launches, tiled, force, tiling):
    force(tiling)
    high, wide = tiling.rows * tiling.cluster, tiling.columns
    for shape in [(high - 1, wide - 8, 56), (high, wide, 64), (high + 1, wide + 8, 200)]:
        residual = torch.randn(shape[:2], dtype=torch.bfloat16)
        check(ops.linear, launches, [tiled], *operands(*shape), residual=residual)


@pytest.mark.parametrize("tiling", [Tiling(128, 256, cluster=2), Tiling(128, 192, True)], ids=str)
def test_gated_pair_from_one_packed_weight(launches, tiled, force, tiling):
    force(tiling)
    x, weight, bias = operands(130, 2 * 136, 72, torch.float16)
    check(ops.gated_linear, launches, [tiled], x, *weight.chunk(2), *bias.chunk(2), "gelu")


@pytest.mark.parametrize("alternating", [False, True])
def test_a_split_sum_is_finished_by_a_second_launch(
    launches, tiled, force, monkeypatch, alternating
):
    force(Tiling(128, 128, alternating, splits=3))
    monkeypatch.setattr(tiles, "gathers", lambda *_: False)
    x, weight, bias = operands(40, 2 * 68, 456)
    kernels = [tiled, "sum_splits"]
    check(ops.linear, launches, kernels, x, weight, bias, "silu", torch.randn(40, 136).to(x))
    check(ops.gated_linear, launches, kernels, x, *weight.chunk(2), *bias.chunk(2))


@pytest.mark.parametrize(
    "tiling",
    [
        Tiling(128, 256, cluster=2, splits=2),
        Tiling(128, 192, True, splits=3),
        Tiling(64, 64, True, splits=8),
    ],
    ids=str,
)
def test_a_split_sum_is_finished_within_its_launch(launches, hopper, force, monkeypatch, tiling):
    force(tiling)
    monkeypatch.setattr(tiles, "gathers", lambda *_: True)
    x, weight, bias = operands(150, 2 * 136, 456)
    given = x, weight, bias, "silu", torch.randn(150, 272).to(x)
    first = check(ops.linear, launches, ["hopper/gemm"], *given)
    assert launches[0].constants["GATHERS"] and torch.equal(ops.linear(*given), first)
    check(ops.gated_linear, launches, ["hopper/gemm"], x, *weight.chunk(2), *bias.chunk(2))


@pytest.mark.parametrize("tiling", [Tiling(128, 64), Tiling(128, 192, True)], ids=str)
def test_rows_of_an_odd_width(launches, tiled, force, tiling):
    force(tiling)
    residual = torch.randn(203, 140, dtype=torch.bfloat16).t()
    check(ops.linear, launches, [tiled], *operands(140, 203, 24), "gelu_tanh", residual)
    check(ops.linear, launches, [tiled], *operands(140, 203, 24), None, residual.contiguous())


@pytest.mark.parametrize("layout", ["nt", "tn"])
def test_operands_that_tma_cannot_read_are_aligned_if_that_pays(
    launches, hopper, monkeypatch, layout
):
    monkeypatch.setattr(tiled_plans, "_LEAST_REALIGNED", 0)
    a, b, _ = operands(259, 261, 45)
    out = a.new_empty(259, 261)
    ops.gemm(*stored(a, b, layout), out, layout)
    assert [x.kernel for x in launches] == [*["portable/align_rows"] * 2, "hopper/gemm"]
    assert_accurate(out, a.double() @ b.double().t())
    check(ops.linear, launches, PORTABLE, *operands(259, 40, 45))


@pytest.mark.parametrize("layout", ["nt", "nn", "tn", "tt"])
def test_layouts_accumulate_in_place(launches, policy, layout):
    a, b, _ = operands(136, 200, 72)
    out = torch.randn(136, 200)
    exact = a.double() @ b.double().t() + out
    ops.gemm(*stored(a, b, layout), out, layout, addend=out)
    assert [launch.entry for launch in launches] == ["gemm"]
    assert_accurate(out, exact)


def test_transposed_operands_in_a_cluster(launches, tiled, force):
    force(Tiling(128, 192, alternating=True, cluster=2))
    a, b, _ = operands(264, 200, 72)
    out = a.new_empty(264, 200)
    ops.gemm(*stored(a, b, "tn"), out, "tn")
    assert [launch.kernel for launch in launches] == [tiled]
    assert_accurate(out, a.double() @ b.double().t())


@pytest.mark.parametrize("gemm", [ops.gemm, ops.vendor_gemm])
@pytest.mark.parametrize(("rows", "depth"), [(0, 8), (3, 0), (3, 8)])
@pytest.mark.parametrize(
    ("dtype", "adds"), [(torch.bfloat16, 0), (torch.float32, 0), (torch.float32, 1)]
)
def test_the_contract(launches, gemm, rows, depth, dtype, adds):
    a, b = torch.randn(rows, depth).bfloat16(), torch.randn(5, depth).bfloat16()
    out, addend = torch.full((rows, 5), torch.nan, dtype=dtype), torch.randn(rows, 5)
    gemm(a, b, out, addend=addend if adds else None)
    assert_accurate(out, a.double() @ b.double().t() + adds * addend)
    assert bool(launches) == (gemm is ops.gemm and rows > 0)


@pytest.mark.parametrize("gemm", [ops.gemm, ops.vendor_gemm])
@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"layout": "xy"}, "layout is 'xy'"),
        ({"b": torch.ones(5, 7)}, "b has shape"),
        ({"out": torch.zeros(3, 4)}, "out has shape"),
        ({"addend": torch.ones(3, 5).half()}, "addend is float16"),
    ],
)
def test_bad_arguments_are_named(gemm, change, message):
    arguments = {"a": torch.ones(3, 8), "b": torch.ones(5, 8), "out": torch.zeros(3, 5)} | change
    with pytest.raises(ValueError, match=message):
        gemm(**arguments)
    assert not arguments["out"].any()


@pytest.mark.parametrize("dtype", FLOATS)
def test_portable_tile_edges(launches, monkeypatch, dtype):
    monkeypatch.setenv("FUSEDK_KERNELS", "portable")
    for shape in [(63, 62, 24), (64, 64, 32), (65, 66, 40)]:
        check(ops.linear, launches, PORTABLE, *operands(*shape, dtype), "relu")


def test_misaligned_and_strided_operands(launches):
    x, weight, bias = operands(70, 2 * 33, 2 * 35)
    gate, up = weight[::2, ::2], weight[1::2, ::2]
    check(ops.gated_linear, launches, PORTABLE, misaligned(x[:, :35]), gate, up, bias[::2])


def test_rows_that_no_stride_spans_are_copied_first(launches):
    x = torch.randn(4, 6, 16).transpose(0, 1)
    check(ops.linear, launches, ["copy_rows", *PORTABLE], x, torch.randn(8, 16))


@pytest.mark.parametrize("depth", [72, 13])
def test_float32_rows_meet_bfloat16_weights_and_lose_nothing(launches, policy, depth):
    x, (_, weight, bias) = torch.randn(70, depth), operands(1, 40, depth)
    kernels = ["split_floats", "gemm"]
    check(ops.linear, launches, kernels, x, weight, bias)
    check(ops.accumulate_linear, launches, kernels, torch.randn(70, 40), x, weight, bias)
