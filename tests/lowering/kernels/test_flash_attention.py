from dataclasses import replace

import pytest
import torch

from fusedk.lowering import ops
from fusedk.lowering.kernels.attention import flash
from support.accuracy import FLOATS, check, misaligned
from support.heads import operands, window

pytestmark = pytest.mark.usefixtures("own")
KERNELS = ["summarise_mask", "flash_attention"]


@pytest.fixture(autouse=True)
def several_jobs_for_each_block(monkeypatch, runtime):
    monkeypatch.setattr(runtime, "device", replace(runtime.device, multiprocessors=2))


@pytest.mark.parametrize("dtype", FLOATS)
def test_grouped_heads_under_a_padding_mask(launches, policy, dtype):
    mask = torch.arange(144) < torch.tensor([20, 140]).view(2, 1, 1, 1)
    check(ops.attention, launches, KERNELS, *operands(20, 144, (32, 32), (4, 2), 2, dtype), mask)


@pytest.mark.parametrize("keys", [1061, 1072])
def test_a_long_mask_whose_rows_are_aligned_or_not(launches, keys):
    check(ops.attention, launches, KERNELS, *operands(17, keys), torch.rand(17, keys) < 0.1)


@pytest.mark.parametrize("causal", [False, True])
def test_both_sides_of_every_tile_edge(launches, policy, causal):
    for queries, keys in [(127, 129), (128, 128), (129, 127), (257, 385)]:
        check(ops.attention, launches, KERNELS, *operands(queries, keys), causal=causal)


@pytest.mark.parametrize(
    "widths", [(64, 64), (80, 80), (96, 96), (128, 128), (192, 128), (256, 256)]
)
def test_widths(launches, widths):
    check(ops.attention, launches, KERNELS, *operands(20, 140, widths))


@pytest.mark.parametrize("tiling", [flash.Tiling(192, 128), flash.Tiling(128, 64, False)], ids=str)
def test_other_tilings(launches, monkeypatch, tiling):
    monkeypatch.setattr(flash, "choose_tiling", lambda *_: tiling)
    check(ops.attention, launches, KERNELS, *operands(390, 400), window(390, 400, 300))


def test_scores_that_keep_rising(launches, policy):
    query, key, value = operands(20, 400, dtype=torch.float16)
    key *= torch.linspace(0.1, 8, 400)[:, None]
    check(ops.attention, launches, KERNELS, query, key, value)


def test_cap_and_sinks(launches, policy):
    extras = {"sinks": torch.randn(2), "soft_cap": 2.0, "scale": 0.3, "mask": window(140, 140, 50)}
    check(ops.attention, launches, KERNELS, *operands(140, 140, heads=(2, 1)), **extras)


@pytest.mark.parametrize(("keys", "dtype"), [(136, torch.bfloat16), (131, torch.float32)])
def test_bias_and_a_negative_scale(launches, keys, dtype):
    bias = torch.randn(2, 20, keys, dtype=dtype)
    check(
        ops.attention, launches, KERNELS, *operands(20, keys, heads=(2, 2)), bias=bias, scale=-0.2
    )


@pytest.mark.parametrize(
    "empty_row", [{}, {"nan_if_empty": True}, {"masked_score": -3e38}, {"masked_score": -2.0}]
)
def test_rows_with_nothing_visible(launches, empty_row):
    mask = window(260, 270, 300) & (torch.arange(270) >= 131)  # Padded on the left.
    check(ops.attention, launches, KERNELS, *operands(260, 270), mask, **empty_row)


@pytest.mark.parametrize("hide", ["mask", "bias"])
def test_hidden_tiles_are_not_read(launches, hide):
    query, key, value = operands(130, 512, heads=(6, 1))
    mask = window(130, 512, 40)
    hiding = {hide: mask if hide == "mask" else torch.where(mask, 0, torch.finfo().min)}
    want = check(ops.attention, launches, KERNELS, query, key, value, **hiding)
    key[:, :, 256:] = value[:, :, 256:] = torch.nan
    assert torch.equal(ops.attention(query, key, value, **hiding), want)


def test_keys_shared_by_the_batch(launches):
    query, (_, key, value) = operands(20, 1, batch=2)[0], operands(1, 40)
    check(ops.attention, launches, KERNELS, query, *(x.expand(2, -1, -1, -1) for x in (key, value)))


def test_odd_and_misaligned_heads(launches):
    kernels = ["summarise_mask", "portable/flash_attention"]
    check(ops.attention, launches, kernels, *map(misaligned, operands(70, 45, (35, 13))))


def test_log_sum_exp(launches, policy):
    inputs, options = operands(30, 150, heads=(2, 1)), {"sinks": torch.randn(2), "causal": True}
    check(ops.attention_for_backward, launches, KERNELS, *inputs, **options)


@pytest.mark.parametrize("widths", [(64, 64), (128, 128)])
def test_a_dense_bias_comes_by_tma_for_the_tiles_that_it_alters(launches, hopper, widths):
    """Eight sequences share the bias, so it is summarised, and its zeros are not loaded."""
    bias = torch.randn(130, 392, dtype=torch.bfloat16)
    bias[:, 128:256] = 0
    check(ops.attention, launches, KERNELS, *operands(130, 392, widths, batch=8), bias=bias)
    assert launches[-1].constants["STAGED_BIAS"] and not launches[0].constants["UNREAD_BIAS"]


@pytest.mark.parametrize("copy", ["align_rows", "transpose_tiles"])
def test_a_bias_that_tma_cannot_read_is_copied(launches, hopper, copy):
    bias = torch.randn(2, 70, 141, dtype=torch.bfloat16)
    bias = bias if copy == "align_rows" else bias.permute(1, 2, 0).contiguous().permute(2, 0, 1)
    check(ops.attention, launches, [copy, *KERNELS], *operands(70, 141, heads=(2, 2)), bias=bias)


@pytest.mark.parametrize("masked_score", [None, -3e38])
def test_an_unread_bias_may_hide_all_that_the_mask_keeps(launches, masked_score):
    mask = torch.arange(392) < 100
    bias = torch.randn(2, 70, 392, dtype=torch.bfloat16)
    bias[:, 5, :100] = -torch.inf
    given = operands(70, 392, heads=(2, 2))
    check(ops.attention, launches, KERNELS, *given, mask, bias, masked_score=masked_score)
    assert launches[0].constants["UNREAD_BIAS"]


@pytest.fixture
def on_mma(runtime, monkeypatch):
    if not runtime.device.architecture.tensor_cores:
        pytest.skip("it needs mma.sync")
    architecture = replace(runtime.device.architecture, wgmma=False)
    monkeypatch.setattr(runtime, "device", replace(runtime.device, architecture=architecture))
    return ["summarise_mask", "ampere/flash_attention"]


@pytest.mark.parametrize("widths", [(32, 32), (72, 40), (128, 128), (256, 256)])
def test_on_mma_sync(launches, on_mma, widths):
    for queries, keys in [(63, 65), (129, 190)]:
        given = operands(queries, keys, widths, (2, 1))
        check(ops.attention, launches, on_mma, *given, window(queries, keys, 70))


def test_short_windows_with_a_bias_take_small_tiles(launches, hopper):
    bias = torch.randn(5, 3, 49, 49, dtype=torch.bfloat16)
    kernels = ["summarise_mask", "ampere/flash_attention"]
    check(ops.attention, launches, kernels, *operands(49, 49, (32, 32), (3, 3), 5), bias=bias)
    assert launches[0].blocks == 1
