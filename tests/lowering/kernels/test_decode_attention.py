import pytest
import torch

from fusedk import ops
from support.accuracy import FLOATS, check, misaligned

KERNELS = ["decode_attention"]


def operands(keys, heads=4, key_heads=2, queries=1, widths=(64, 64), dtype=torch.bfloat16, batch=2):
    query = torch.randn(batch, queries, heads, widths[0], dtype=dtype).transpose(1, 2)
    return query, *(torch.randn(batch, key_heads, keys, width, dtype=dtype) for width in widths)


@pytest.mark.parametrize("dtype", FLOATS)
def test_static_cache(launches, policy, dtype):
    mask = torch.arange(100) < torch.tensor([37, 90]).view(2, 1, 1, 1)
    check(ops.attention, launches, KERNELS, *operands(100, dtype=dtype), mask)


# Both sides of a tile, and enough tiles for a cluster.
@pytest.mark.parametrize("keys", [1, 16, 17, 700])
def test_key_counts(launches, runtime, keys):
    kernels = KERNELS + ["merge_attention"] * (
        keys == 700 and not runtime.device.architecture.clusters
    )
    check(ops.attention, launches, kernels, *operands(keys, batch=1))


def test_a_long_cache_is_merged_by_its_last_cluster_or_by_a_second_launch(
    launches, runtime, policy
):
    mask = torch.arange(20000) % 5000 < 40
    query, key, value = operands(20000, 1, 1, widths=(16, 16), batch=1)
    within = runtime.device.architecture.clusters and policy == "own"
    kernels = KERNELS if within else [*KERNELS, "merge_attention"]
    first = check(ops.attention, launches, kernels, query, key, value, mask)
    assert (launches[0].constants["PARTS"] > 1) == within
    assert torch.equal(ops.attention(query, key, value, mask), first)


@pytest.mark.parametrize("heads", [8, 6])
def test_drafted_queries_have_masks_of_their_own(launches, policy, heads):
    mask = torch.arange(100) <= 45 + torch.arange(6)[:, None] * 7
    check(ops.attention, launches, KERNELS, *operands(100, heads, queries=6, batch=3), mask)


@pytest.mark.parametrize("widths", [(8, 8), (80, 80), (192, 128), (256, 256)])
def test_widths(launches, widths):
    check(ops.attention, launches, KERNELS, *operands(40, widths=widths, batch=1))


@pytest.mark.parametrize(("heads", "queries"), [(2, 1), (22, 1), (6, 5)])
def test_rows_that_share_a_key_head(launches, heads, queries):
    query, key, value = operands(33, heads, queries=queries, batch=1)
    mask = torch.rand(heads, queries, 33) < 0.7
    check(ops.attention, launches, KERNELS, query, key, value, mask, causal=queries > 1)


def test_bias_cap_and_sinks(launches, policy):
    extras = {"bias": torch.randn(4, 1, 50), "sinks": torch.randn(4), "soft_cap": 2.0}
    check(ops.attention, launches, KERNELS, *operands(50), scale=0.3, **extras)


@pytest.mark.parametrize("empty_row", [{}, {"nan_if_empty": True}, {"masked_score": -1e30}])
def test_a_row_with_nothing_visible(launches, empty_row):
    mask = torch.arange(70) < torch.tensor([0, 20]).view(2, 1, 1, 1)
    check(ops.attention, launches, KERNELS, *operands(70, dtype=torch.float32), mask, **empty_row)


@pytest.mark.parametrize("hide", ["mask", "bias"])
def test_hidden_tiles_are_not_read(launches, hide):
    query, key, value = operands(128)
    mask = torch.arange(128) < 20
    hiding = {hide: mask if hide == "mask" else torch.where(mask, 0, torch.finfo().min)}
    want = check(ops.attention, launches, KERNELS, query, key, value, **hiding)
    key[:, :, 32:] = value[:, :, 32:] = torch.nan
    assert torch.equal(ops.attention(query, key, value, **hiding), want)


def test_misaligned_heads(launches, own):
    check(ops.attention, launches, KERNELS, *map(misaligned, operands(20, widths=(12, 10))))
