"""Attention's gradients, beside those that autograd finds for its reference in float64.

Most tests are in float16, where a fault stands out from rounding far more than in bfloat16.
"""

from dataclasses import replace

import pytest
import torch

from fusedk.lowering import ops
from support.accuracy import check_gradients, misaligned
from support.heads import operands, window
from support.tensors import F16

pytestmark = pytest.mark.usefixtures("own")
KERNELS = {"flash_attention", "attention_gradients"}


@pytest.fixture(autouse=True)
def several_jobs_for_each_block(monkeypatch, runtime):
    monkeypatch.setattr(runtime, "device", replace(runtime.device, multiprocessors=2))


def check(launches, *args, **kwargs):
    return check_gradients(ops.attention, launches, KERNELS, *args, **kwargs)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_grouped_heads_under_a_padding_mask(launches, dtype):
    mask = torch.arange(144) < torch.tensor([20, 140]).view(2, 1, 1, 1)
    check(launches, *operands(20, 144, (32, 32), (4, 2), 2, dtype), mask)


def test_both_sides_of_every_tile_edge(launches, policy):
    for queries, keys in [(127, 193), (257, 192), (129, 385)]:
        check(launches, *operands(queries, keys, dtype=F16), causal=True)


@pytest.mark.parametrize("widths", [(128, 80), (192, 128)])
def test_widths(launches, widths):
    check(launches, *operands(70, 40, widths))


def test_cap_and_sinks(launches):
    extras = {"sinks": torch.randn(2), "soft_cap": 2.0, "scale": 0.3, "mask": window(260, 260, 200)}
    check(launches, *operands(260, 260, heads=(2, 1), dtype=F16), **extras)


def test_a_learned_bias_and_a_mask_for_each_head(launches):
    mask = torch.stack([window(70, 140, 20), window(70, 140, 20).flip(1)])
    bias = torch.randn(2, 70, 140)
    check(launches, *operands(70, 140, heads=(2, 1), batch=2, dtype=F16), mask, bias, scale=-0.2)


@pytest.mark.parametrize("hiding", ["mask", "masked_score", "bias"])
def test_rows_with_nothing_visible(launches, hiding):
    mask = window(140, 270, 300) & (torch.arange(270) >= 70)  # Padded on the left.
    lowest = torch.finfo().min
    options = {"mask": mask, "masked_score": lowest if hiding == "masked_score" else None}
    options = {"bias": torch.where(mask, 0, lowest)} if hiding == "bias" else options
    # Rows that see a few keys have far larger gradients, and so errors, than the mean.
    check(launches, *operands(140, 270, dtype=F16), slack=12, **options)


def test_hidden_tiles_are_not_read(launches):
    query, key, value = (x.requires_grad_() for x in operands(130, 512))
    with torch.no_grad():
        key[:, :, 256:384] = value[:, :, 256:384] = torch.nan
    ops.attention(query, key, value, window(130, 512, 40)).sum().backward()
    assert query.grad.isfinite().all() and not value.grad[:, :, 384:].any()
    assert {launch.entry for launch in launches} >= KERNELS


def test_odd_and_misaligned_heads(launches):
    check(launches, *map(misaligned, operands(70, 45, (35, 13))))
    assert launches[-1].kernel == "portable/attention_gradients"


def test_few_keys_get_a_gradient_from_each_query_head(launches, hopper, runtime, monkeypatch):
    monkeypatch.setattr(runtime, "device", replace(runtime.device, multiprocessors=16))
    check(launches, *operands(150, 150, heads=(6, 2), dtype=F16), causal=True)
    assert any(launch.constants.get("BY_QUERY_HEAD") for launch in launches)
