from contextlib import nullcontext
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F

from fusedk import tuning
from fusedk.lowering import ops
from fusedk.lowering.kernels.gemm import tiles
from fusedk.lowering.kernels.gemm.tiles import Tiling
from support.accuracy import check

pytestmark = pytest.mark.usefixtures("own", "hopper")
KERNELS = ["hopper/gemm"]


def operands(rows, columns, depth, dtype=torch.bfloat16):
    x, weight = torch.randn(rows, depth), torch.randn(columns, depth) * depth**-0.5
    return x.to(dtype), weight.to(dtype), torch.randn(columns, dtype=dtype)


# Some warps, and some blocks of a cluster, have no rows to finish.
@pytest.mark.parametrize(
    ("rows", "columns", "splits"),
    [(17, 64, 1), (33, 128, 2), (49, 128, 1), (50, 64, 3), (64, 128, 8), (24, 128, 4)],
)
def test_splits_are_added_within_the_launch_and_repeat(launches, rows, columns, splits):
    x, weight, bias = operands(rows, 2 * 136, 1528)
    given = x, weight, bias, "silu", torch.randn(rows, 272).to(x)
    with tuning.force("skinny gemm", columns=columns, splits=splits):
        first = check(ops.linear, launches, KERNELS, *given)
        assert launches[0].constants["SKINNY"] and launches[0].cluster == splits
        assert torch.equal(ops.linear(*given), first)
        check(ops.gated_linear, launches, KERNELS, x, *weight.chunk(2), *bias.chunk(2))


def test_a_block_takes_several_tiles(launches):
    check(ops.linear, launches, KERNELS, *operands(20, 17_200, 72, torch.float16))
    assert launches[0].blocks < launches[0].params["problem"]["works"]


def test_transposed_weights_and_an_odd_width(launches):
    x, weight, bias = operands(40, 208, 520)
    check(ops.linear, launches, KERNELS, x, weight.T.contiguous().T, bias)
    check(ops.linear, launches, KERNELS, x, weight[:203], bias[:203])


def test_rows_past_the_end_do_not_reach_the_result(launches):
    """The tensor cores read weights in their place."""
    x, weight, _ = operands(20, 64, 64)
    weight[0] = torch.inf
    assert ops.linear(x, weight)[:, 1:].isfinite().all()
    assert launches[0].constants["A_ROWS"] < launches[0].constants["TILE_M"]


def cached(x, weight, cache, positions):
    heads = torch.nn.functional.linear(x, weight).view(12, 2, 2, 16).transpose(1, 2)
    cache.index_copy_(2, positions, heads)


@torch.no_grad()
def test_a_position_out_of_range_is_reported_and_not_written(launches, survives_failure):
    x, weight, _ = operands(24, 32, 64)
    cache = torch.zeros(12, 2, 4, 16, dtype=x.dtype)
    compiled = torch.compile(cached, backend="fusedk", options={"remainder": "aten"})
    given = x.view(12, 2, 64), weight, cache
    compiled(*given, torch.tensor([3, 1]))
    assert [(x.entry, x.constants.get("CACHED_WIDTH")) for x in launches] == [
        ("gemm", 16),
        ("report_slots", None),
    ]
    before = cache.clone()
    assert before[:, :, 1::2].all() and not before[:, :, ::2].any()
    with pytest.raises(RuntimeError, match="a cache position is out of range"):
        compiled(*given, torch.tensor([3, 4]))
    assert torch.equal(cache, before)


def narrow_weight(kind, columns, depth):
    if kind == "mxfp4":
        blocks = torch.randint(256, (columns, depth // 32, 16), dtype=torch.uint8)
        return blocks, torch.randint(118, 122, (columns, depth // 32), dtype=torch.uint8)
    numbers = torch.randint(-8, 8, (columns, depth)).to(kind)
    return numbers, torch.randint(8, 16, (columns, 1)) / 2**10  # Their products need no rounding.


# K ends within a step.
@pytest.mark.parametrize(
    ("kind", "rows", "columns", "splits"),
    [(torch.int8, 60, 128, 1), (torch.float8_e4m3fn, 30, 64, 3), ("mxfp4", 40, 128, 2)],
    ids=str,
)
def test_narrow_weights_are_read_as_they_are_stored(launches, kind, rows, columns, splits):
    x, _, bias = operands(rows, 72, 736)
    (weight, scales), (gate, gate_scales) = (narrow_weight(kind, 72, 736) for _ in range(2))
    given = x, None, weight, scales, bias, "silu"
    with tuning.force("skinny gemm", columns=columns, splits=splits):
        check(ops.scaled_linear, launches, KERNELS, *given, torch.randn(rows, 72).to(x))
        check(
            ops.scaled_linear, launches, KERNELS, *given, gate_weight=gate, gate_scales=gate_scales
        )


def test_a_block_expands_several_tiles(launches):
    x, weight = operands(20, 1, 96)[0], narrow_weight(torch.int8, 17_200, 96)
    check(ops.scaled_linear, launches, KERNELS, x, None, *weight)
    assert launches[0].blocks < launches[0].params["problem"]["works"]


@pytest.mark.parametrize("tiling", [(256, 128, False), (128, 256, False), (64, 128, True)], ids=str)
def test_many_rows_have_their_weights_expanded_on_the_way(launches, force, tiling):
    force(Tiling(*tiling))
    x, _, bias = operands(270, 264, 352)
    weight, scales = narrow_weight("mxfp4" if tiling[2] else torch.int8, 264, 352)
    check(ops.scaled_linear, launches, KERNELS, x, None, weight, scales, bias, "silu")


@pytest.mark.parametrize(
    ("rows", "config", "offset"),
    [
        (20, {"columns": 64, "splits": 1}, None),
        (50, {"columns": 128, "splits": 3}, 1.0),
        (150, Tiling(128, 128, splits=2), 0.0),
        (150, Tiling(128, 128, True, splits=2), 0.0),
    ],
    ids=str,
)
def test_an_rms_norm_scales_the_accumulators(
    lists, launches, runtime, monkeypatch, rows, config, offset
):
    def model(x, scale, weight, bias):
        wide = x.float() * (x.float().square().mean(-1, keepdim=True) + 0.5).rsqrt()
        return F.linear(
            (wide if offset is None else wide * (offset + scale.float())).to(x), weight, bias
        )

    x, weight, bias = operands(rows, 200, 384)
    given = x * torch.rand(rows, 1).to(x) * 9, torch.randn(384).to(x), weight, bias
    if isinstance(config, Tiling):
        monkeypatch.setattr(tiles, "choose", lambda *_: config)
        monkeypatch.setattr(runtime, "device", replace(runtime.device, name=""))  # No predictor.
    with tuning.force("skinny gemm", **config) if rows <= 64 else nullcontext():
        assert lists(model, *given) == [["gemm"]]
    assert "NORM_WEIGHTED" in launches[0].constants
