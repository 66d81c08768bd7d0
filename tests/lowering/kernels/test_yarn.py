import pytest
import torch

from fusedk import ops
from support.accuracy import check
from support.tensors import BF16, F32

YARN = ops.yarn_parameters(32, base=150_000, stretch=32, context=4096)


@pytest.mark.parametrize(("dtype", "position"), [(F32, 0), (F32, 130_000), (BF16, 7)])
def test_rotation_in_place(launches, dtype, position):
    qkv = torch.randn(3, (4 + 2 * 2) * 32, dtype=dtype)
    check(ops.yarn_rotate, launches, ["yarn_tables", "rotary"], qkv, 4, 2, position, **YARN)


@pytest.mark.parametrize(
    ("tokens", "dtype", "kernels"),
    [
        (1, F32, ["few_rows"]),
        (3, BF16, ["few_rows"]),
        (20, F32, ["split_floats", "gemm", "rotary", "copy_rows"]),
    ],
)
def test_fused_qkv(launches, policy, tokens, dtype, kernels):
    x, cache = torch.randn(tokens, 48, dtype=dtype), torch.randn(2, 30, 2, 32, dtype=dtype)
    layer = torch.randn(8 * 32, 48, dtype=BF16) / 8, torch.randn(8 * 32, dtype=BF16)
    check(ops.fused_qkv, launches, ["yarn_tables", *kernels], x, *layer, cache, 4, 5, **YARN)


@pytest.mark.parametrize(
    ("tokens", "past", "window", "kernels"),
    [
        (1, 40, 0, ["decode_attention"]),
        (1, 40, 8, ["decode_attention"]),
        (3, 20, 8, ["band_mask", "decode_attention"]),
        (40, 0, 0, ["summarise_mask", "flash_attention"]),
        (40, 9, 16, ["band_mask", "summarise_mask", "flash_attention"]),
    ],
)
@pytest.mark.parametrize("dtype", [F32, BF16])
def test_attention_with_sinks_over_that_cache(launches, dtype, tokens, past, window, kernels):
    query, cache = torch.randn(tokens, 4, 64, dtype=dtype), torch.randn(2, 60, 2, 64, dtype=dtype)
    cache[:, past + tokens :] = torch.nan
    sinks = torch.randn(4, dtype=BF16)
    check(ops.sink_attention, launches, kernels, query, cache, sinks, past, window)
    reads_mask_early = kernels == ["band_mask", "decode_attention"]
    assert not (reads_mask_early and launches[1].dependent)
