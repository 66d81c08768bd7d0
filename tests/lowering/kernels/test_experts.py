from dataclasses import replace

import pytest
import torch

from fusedk.lowering import ops
from fusedk.lowering.kernels.gemm import narrow
from fusedk.lowering.kernels.gemm.tiles import Tiling
from fusedk.lowering.ops import mxfp4
from fusedk.lowering.oracle.reference import stock_ops
from support.accuracy import check
from support.tensors import BF16, F16, F32, column_major

pytestmark = pytest.mark.usefixtures("own")
CLAMPED = {"gate": "interleaved", "activation": "gelu_sigmoid", "limit": 1.0, "up_offset": 1.0}
GROUPED = ["schedule_groups", "gemm"]
SORTED = ["sort_tokens", "gemm", "gemm", "gather_rows"]


def layer(outputs, depth, stored=BF16, experts=4):
    """A weight, a bias and scales."""
    if stored == "mxfp4":
        blocks = torch.randint(256, (experts, outputs, depth // 32, 16), dtype=torch.uint8)
        scales = torch.randint(120, 124, blocks.shape[:-1], dtype=torch.uint8)
        return blocks, torch.randn(experts, outputs, dtype=BF16), scales
    dtype = BF16 if stored == "transposed" else stored
    weight = (torch.randn(experts, outputs, depth) * depth**-0.5).to(dtype)
    bias = torch.randn(experts, outputs, dtype=dtype)
    return column_major(weight) if stored == "transposed" else weight, bias, None


def mixture(tokens, dtype=BF16, stored=BF16, width=96, hidden=64):
    x, weights = torch.randn(tokens, width, dtype=dtype), torch.rand(tokens, 2)
    ids = torch.rand(tokens, 4).topk(2).indices
    layers = zip(layer(2 * hidden, width, stored), layer(width, hidden, stored), strict=True)
    return [x, ids, weights, *(x for pair in layers for x in pair)]


def offsets_of(*counts):
    return torch.tensor([0, *counts]).cumsum(0).int()


FORMATS = pytest.mark.parametrize(
    ("dtype", "stored"),
    [(BF16, BF16), (F32, BF16), (BF16, "transposed"), (BF16, "mxfp4"), (F32, "mxfp4")],
    ids=str,
)


@FORMATS
def test_few_tokens_read_their_experts_in_place(launches, policy, dtype, stored):
    product = "few_columns" if stored == "transposed" else "few_rows"
    given = mixture(3, dtype, stored)
    kernels = [product, product, "gather_rows"]
    check(ops.experts, launches, kernels, *given, **CLAMPED, residual=given[0])


@FORMATS
def test_many_tokens_are_sorted(launches, dtype, stored):
    in_terms = ["rank_assignments", "scatter_rows", "split_floats", *GROUPED, "split_floats"]
    kernels = [*in_terms, *SORTED[-2:]] if dtype == F32 else SORTED
    check(ops.experts, launches, kernels, *mixture(37, dtype, stored), **CLAMPED)


def test_many_assignments_are_sorted_in_steps(launches):
    kernels = ["rank_assignments", "scatter_rows", *GROUPED, *SORTED[-2:]]
    check(ops.experts, launches, kernels, *mixture(520, width=8, hidden=8), **CLAMPED)


def test_for_many_rows_hopper_writes_mxfp4_out(launches, force, hopper, runtime, monkeypatch):
    architecture = runtime.device.architecture
    lowered = replace(architecture, gemm=replace(architecture.gemm, most_rows_to_expand=64))
    monkeypatch.setattr(runtime, "device", replace(runtime.device, architecture=lowered))
    monkeypatch.setattr(narrow, "FEW_ROWS", 64)
    x, given = torch.randn(70, 64, dtype=BF16), layer(48, 64, "mxfp4", experts=1)
    kernels = ["decode_blocks", "schedule_groups", "hopper/gemm"]
    check(ops.expert_linear, launches, kernels, x, offsets_of(70), *given, **CLAMPED)


@pytest.mark.parametrize("tokens", [1, 20])
@pytest.mark.parametrize("stored", [F16, F32, "transposed", "mxfp4"], ids=str)
def test_a_gate_in_halves(launches, tokens, stored):
    product = "few_columns" if stored == "transposed" else "few_rows"
    kernels = SORTED if tokens > 1 else [product, product, "gather_rows"]
    given = mixture(tokens, BF16 if isinstance(stored, str) else stored, stored)
    check(ops.experts, launches, kernels, *given, gate="halves", activation="silu")


@pytest.mark.parametrize("stored", [BF16, "transposed", "mxfp4"], ids=str)
def test_a_deep_sum_with_a_ragged_end(launches, stored):
    x, given = torch.randn(2, 4128, dtype=BF16), layer(24, 4128, stored, experts=3)
    kernel = "few_columns" if stored == "transposed" else "few_rows"
    check(ops.expert_linear, launches, [kernel], x, offsets_of(1, 0, 1), *given)


@pytest.mark.parametrize("tokens", [1, 20])
def test_skipped_ids_give_zeros(launches, tokens):
    given = mixture(tokens)
    given[1][0] = torch.tensor([4, -1])
    kernels = SORTED if tokens > 1 else ["few_rows", "few_rows", "gather_rows"]
    assert not check(ops.experts, launches, kernels, *given, **CLAMPED, out_of_range="skip")[
        0
    ].any()


@pytest.mark.parametrize("tokens", [1, 20])
def test_an_id_out_of_range_is_reported(launches, survives_failure, tokens):
    given = mixture(tokens)
    given[1][0, 1] = 4
    with pytest.raises(RuntimeError, match="an id is out of range"):
        ops.experts(*given, **CLAMPED)


@pytest.mark.parametrize("rows", [2, 40])
def test_offsets_out_of_range_are_reported(launches, survives_failure, rows):
    with pytest.raises(RuntimeError, match="rows are out of range"):
        ops.expert_linear(torch.ones(rows, 32), offsets_of(0, 0, 0, rows + 1), *layer(8, 32, F32))


def test_no_tokens():
    assert ops.experts(*mixture(0), **CLAMPED).shape == (0, 96)


def test_results_repeat_exactly(launches):
    given = mixture(40)
    assert torch.equal(ops.experts(*given, **CLAMPED), ops.experts(*given, **CLAMPED)) and launches


@pytest.mark.parametrize(
    "tiling",
    [
        Tiling(128, 256, cluster=2),
        Tiling(128, 192, band=2),
        Tiling(64, 128, alternating=True),
    ],
    ids=str,
)
@pytest.mark.parametrize("counts", [(0, 0, 300, 0), (129, 0, 15, 65)], ids=str)
def test_groups_end_anywhere_in_a_tile(launches, tiled, force, tiling, counts):
    force(tiling)
    x, given = torch.randn(sum(counts), 72, dtype=BF16), layer(272, 72, "transposed")
    kernels = ["schedule_groups", tiled]
    check(ops.expert_linear, launches, kernels, x, offsets_of(*counts), *given, **CLAMPED)


@pytest.mark.parametrize("rows", [2, 20])
@pytest.mark.parametrize("dtype", [BF16, F32])
def test_every_mxfp4_number_is_exact(launches, rows, dtype):
    blocks = (torch.arange(256).to(torch.uint8).view(1, 16, 1, 16)).repeat(1, 4, 1, 1)
    scales = (
        torch.tensor([3, 128, 129, 250], dtype=torch.uint8).repeat_interleave(16).view(1, 64, 1)
    )
    numbers = mxfp4.dequantise(blocks, scales, dtype)[0].T
    for x in torch.eye(32, dtype=dtype).split(rows):
        got = ops.expert_linear(x, offsets_of(len(x)), blocks, scales=scales)
        assert torch.equal(got, numbers[x.argmax(1)])
    assert launches[-1].entry == ("few_rows" if rows == 2 else "gemm")


@pytest.mark.parametrize("tokens", [2, 30])
@pytest.mark.parametrize("rows", [1, 2])
def test_chosen_linear(launches, tokens, rows):
    x, ids = torch.randn(tokens, rows, 40, dtype=BF16), torch.randint(-4, 4, (tokens, 2))
    kernels = ["few_rows"] if tokens == 2 else ["sort_tokens", "gemm", "gather_rows"]
    check(ops.chosen_linear, launches, kernels, x, ids, *layer(24, 40)[:2])


@pytest.mark.parametrize(("stored", "gate"), [("transposed", "interleaved"), (BF16, "halves")])
def test_in_fp8(launches, stored, gate):
    given, options = mixture(20, BF16, stored, 144, 128), CLAMPED | {"gate": gate}
    got = ops.experts(*given, **options, fp8=True).float()
    assert [x.constants["SCALED"] for x in launches if x.entry == "gemm"] == [True, True]
    with stock_ops():
        wanted, plain = (ops.experts(*given, **options, fp8=fp8) for fp8 in (True, False))
    # A number that rounds the other way between the layers moves by a whole step of fp8.
    assert (got - wanted).norm() < 0.01 * wanted.norm() < (got - plain).norm()
