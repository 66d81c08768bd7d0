from dataclasses import replace

import pytest
import torch

from fusedk.lowering import ops
from fusedk.lowering.architectures.cpu import CPU_WITH_AMX
from fusedk.lowering.runtime.platform import runtime_for
from support.accuracy import FLOATS, assert_accurate, check, misaligned

WHOLE, SPLIT = ["cpu/attention"], ["cpu/attention", "cpu/merge_attention"]
# Queries and keys: read in place, the same with the keys split, staged, and staged and split.
PATHS = pytest.mark.parametrize(
    ("queries", "keys", "kernels"),
    [(1, 100, WHOLE), (2, 300, SPLIT), (70, 270, WHOLE), (9, 530, SPLIT)],
)


def heads(queries, keys, widths=(24, 40), dtype=torch.float32):
    """Two sequences, with six heads of queries and two of keys."""
    query = torch.randn(2, queries, 6, widths[0], dtype=dtype).transpose(1, 2)
    return query, *(torch.randn(2, 2, keys, width, dtype=dtype) for width in widths)


def between(keys, first, last):
    """A mask with other bounds for each sequence."""
    first, last = (torch.tensor(bounds).view(2, 1, 1, 1) for bounds in (first, last))
    return (torch.arange(keys) >= first) & (torch.arange(keys) < last)


@PATHS
@pytest.mark.parametrize("dtype", FLOATS)
def test_padding_on_both_sides(launches, dtype, queries, keys, kernels):
    mask = between(keys, [0, 33], [37, keys - 1])
    check(ops.attention, launches, kernels, *heads(queries, keys, dtype=dtype), mask)


@PATHS
def test_a_causal_mask_that_varies_by_head(launches, queries, keys, kernels):
    mask = (torch.rand(6, keys, queries) < 0.6).mT
    check(ops.attention, launches, kernels, *heads(queries, keys), mask, causal=True)


@PATHS
def test_bias_cap_and_sinks(launches, queries, keys, kernels):
    extras = {"bias": torch.randn(6, 1, keys).half(), "sinks": torch.randn(6), "soft_cap": 2.0}
    check(ops.attention, launches, kernels, *heads(queries, keys), scale=-0.3, **extras)


@PATHS
def test_rows_with_nothing_visible(launches, queries, keys, kernels):
    operands, mask = heads(queries, keys), between(keys, [0, 5], [0, 20])
    for empty in ({}, {"nan_if_empty": True}, {"masked_score": -3e38}, {"masked_score": -2.0}):
        check(ops.attention, launches, kernels, *operands, mask, **empty)
    check(ops.attention, launches, kernels, *operands, bias=torch.where(mask, 0, -3e38))


@PATHS
def test_hidden_keys_are_not_read(launches, queries, keys, kernels):
    mask = between(keys, [7, 30], [20, 61])
    for hiding in ({"mask": mask}, {"bias": torch.where(mask, 0, torch.finfo().min)}):
        query, key, value = heads(queries, keys)
        want = check(ops.attention, launches, kernels, query, key, value, **hiding)
        for x in (key, value):
            x.masked_fill_(~mask.mT, torch.nan)
        assert torch.equal(ops.attention(query, key, value, **hiding), want)


@PATHS
def test_a_nan_that_is_visible_reaches_its_rows_only(launches, queries, keys, kernels):
    query, key, value = heads(queries, keys)
    bias = torch.full((2, 6, 1, keys), -torch.inf)
    bias[..., :9] = 0
    bias[0, 0, 0, -1] = key[1, 1, 3, 0] = torch.nan
    got = check(ops.attention, launches, kernels, query, key, value, bias=bias)
    assert got.isnan().any(-1).any(-1).tolist() == [[True] + [False] * 5, [False] * 3 + [True] * 3]


@pytest.mark.parametrize("queries", [1, 33])
@pytest.mark.parametrize("widths", [(1, 1), (35, 13), (128, 128), (320, 64)])
def test_widths(launches, widths, queries):
    check(ops.attention, launches, WHOLE, *map(misaligned, heads(queries, 45, widths)))


def test_scores_that_keep_rising(launches):
    query, key, value = heads(40, 400, dtype=torch.float16)
    check(
        ops.attention,
        launches,
        WHOLE,
        query,
        key * torch.linspace(0.1, 8, 400).half()[:, None],
        value,
    )


def test_a_16_bit_bias_swallows_the_scores_that_it_hides(launches):
    operands, bias = heads(3, 20, dtype=torch.float16), torch.full((20,), -3e4).half()
    got = ops.attention(*operands, bias=bias, round_scores=True)
    assert len(launches) == 1
    assert_accurate(got, ops.attention.reference(*operands, bias=bias, round_scores=True).double())


def test_auto_leaves_many_bfloat16_queries_to_amx(launches, monkeypatch):
    monkeypatch.setenv("FUSEDK_KERNELS", "auto")
    runtime = runtime_for(torch.device("cpu"))
    runtime.device = replace(runtime.device, architecture=CPU_WITH_AMX)
    many, few = (heads(queries, 20, dtype=torch.bfloat16) for queries in (17, 16))
    check(ops.attention, launches, [], *many)
    check(ops.attention, launches, WHOLE, *many, soft_cap=9.0)
    check(ops.attention, launches, WHOLE, *few)
