"""A bias that attention computes means what the same bias means when it is stored."""

import math

import pytest
import torch

from fusedk.lowering import ops
from fusedk.lowering.expression.ir import Expression, call
from fusedk.lowering.oracle import slices
from fusedk.lowering.runtime.platform import runtime_for
from support.accuracy import check
from support.heads import operands, window

pytestmark = pytest.mark.usefixtures("own")
FLASH, DECODE = ["summarise_mask", "flash_attention"], ["decode_attention"]
ALIBI = Expression.building(lambda slope, q, k, mask: mask - slope * call("abs", k - q), 4)


def alibi(mask):
    """The op's first arguments, for two heads."""
    queries, keys = (torch.arange(size) for size in mask.shape)
    inputs = [torch.tensor([0.125, 2**-7]).view(2, 1, 1), queries[:, None], keys.float(), mask]
    return ALIBI.serialised(), inputs, torch.float32


def additive(keep, fill=-math.inf):
    return torch.where(keep, 0, fill).bfloat16()


def check_expression(launches, mask, *heads, **options):
    has_clusters = runtime_for(mask.device).device.architecture.clusters
    merges = ["merge_attention"] * (mask.shape[1] >= 256 and not has_clusters)
    kernels = DECODE + merges if len(mask) <= 16 else FLASH
    return check(ops.attention_with_expression, launches, kernels, *alibi(mask), *heads, **options)


@pytest.mark.parametrize("keys", [270, 271])
def test_inputs_that_are_constant_in_some_tiles(launches, policy, keys):
    mask = torch.randn(20, 1).bfloat16().repeat(1, keys)
    mask[:, :128] += 1
    mask[13, 255] = 6  # The last of its tile.
    check_expression(launches, mask, *operands(20, keys, heads=(2, 1)))


@pytest.mark.parametrize("queries", [3, 140])
def test_beside_a_cap_sinks_and_masks(launches, queries):
    options = {"soft_cap": 2.0, "sinks": torch.randn(2), "causal": True}
    heads, keep = operands(queries, 140, heads=(2, 1)), torch.rand(140) < 0.8
    check_expression(launches, torch.zeros(1).expand(queries, 140), *heads, keep, **options)


@pytest.mark.parametrize("queries", [3, 20])
@pytest.mark.parametrize("fill", [-math.inf, -2e9])
def test_hidden_tiles_are_not_read(launches, queries, fill):
    query, key, value = operands(queries, 256, heads=(2, 1))
    mask = additive(window(queries, 256, 9), fill)
    want = check_expression(launches, mask, query, key, value)
    key[:, :, 128:] = value[:, :, 128:] = torch.nan
    assert torch.equal(ops.attention_with_expression(*alibi(mask), query, key, value), want)


@pytest.mark.parametrize("queries", [3, 20])
@pytest.mark.parametrize(
    ("fill", "options"), [(-math.inf, {}), (-math.inf, {"nan_if_empty": True}), (-3e38, {})]
)
def test_a_row_with_nothing_visible(launches, queries, fill, options):
    mask = additive(window(queries, 256, 9) & (torch.arange(256) > 0), fill)
    check_expression(launches, mask, *operands(queries, 256, heads=(2, 1)), **options)


@pytest.mark.parametrize("queries", [3, 20])
def test_a_nan_in_a_hidden_tile_shows(launches, queries):
    mask = additive(window(queries, 256, 9))
    mask[1, 200] = math.nan
    result = check_expression(launches, mask, *operands(queries, 256, heads=(2, 1)))
    assert result[0, :, 1].isnan().all()


def test_the_oracle_slices_its_inputs(monkeypatch):
    monkeypatch.setattr(slices, "MOST_ELEMENTS", 200)
    op, heads = ops.attention_with_expression, operands(9, 20, heads=(2, 1), dtype=torch.float32)
    arguments = op.bind(*alibi(torch.randn(9, 20)), *heads, causal=True)
    slices.compute_in_slices(op, arguments, [result := op.layout(arguments)])
    torch.testing.assert_close(result, op.reference(**arguments))


@pytest.mark.parametrize(
    ("fill", "apart"), [(torch.finfo(torch.bfloat16).min, True), (-9.0, False)]
)
def test_a_mask_within_a_stored_bias_is_taken_apart(lists, launches, fill, apart):
    """As T5 spells it. The second sequence has no visible key."""

    def model(query, key, value, keep, bias):
        hidden = torch.where(keep, bias, fill)
        return torch.nn.functional.scaled_dot_product_attention(query, key, value, hidden)

    heads = torch.randn(3, 2, 2, 72, 32).bfloat16()
    keep = torch.arange(72) < torch.tensor([50, 0]).view(2, 1, 1, 1)
    lists(model, *heads, keep, torch.randn(1, 2, 72, 72).bfloat16())
    assert (launches[-1].steps[0]["mask"] is not None) == apart
