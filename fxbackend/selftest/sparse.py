"""Samples of indexer logits and the pre-norm GEMM."""

from typing import Any

import torch
from torch import Tensor

from fusedk.lowering import ops
from fusedk.lowering.library.indexer.logits import (
    indexer_logits,
    indexer_schedule,
    paged_indexer_logits,
)
from fusedk.lowering.library.prenorm import prenorm_product
from fusedk.lowering.ops.blocks import FP8
from fusedk.selftest.sample import ints, sample


def _small_integers(*shape: int) -> Tensor:
    """Tensor cores add their products exactly."""
    return torch.randint(-4, 5, shape).to(FP8)


def _pages() -> Tensor:
    parts = _small_integers(3, 64 * 16), torch.randn(3, 64)
    return torch.cat([x.view(torch.uint8) for x in parts], 1).view(3, 64, 1, 20)


@sample(
    query=(3, 5, 40),
    keys=(70, 40),
    scales=lambda: torch.randn(70),
    weights=lambda: torch.randn(3, 5),
    bounds=ints(0, 9, 60, 70),
)
def indexer(query: Tensor, keys: Tensor, scales: Tensor, weights: Tensor, bounds: Tensor) -> Any:
    return indexer_logits(query, keys, scales, weights, bounds[:3], bounds[1:])


@sample(
    [torch.float32],
    query=lambda: _small_integers(2, 2, 8, 16),
    cache=_pages,
    weights=(4, 8),
    lengths=ints(70, 5),
    table=ints(2, 0, 1, 1),
)
def paged_indexer(
    query: Tensor, cache: Tensor, weights: Tensor, lengths: Tensor, table: Tensor
) -> Any:
    schedule = indexer_schedule(lengths, 3)
    pages = table.view(2, 2)
    return schedule, paged_indexer_logits(query, cache, weights, lengths, pages, 80, schedule)


@sample([torch.float32], a=lambda: torch.randn(20, 264).bfloat16(), b=(8, 264))
def product_before_a_norm(a: Tensor, b: Tensor) -> Any:
    return prenorm_product(a, b)


@sample(
    [torch.bfloat16, torch.float16],
    query=(1, 2, 1, 32),
    cache=(1, 1, 40, 80),
    weights=(2, 2, 16, 64),
)
def attention_to_a_latent(query: Tensor, cache: Tensor, weights: Tensor) -> Any:
    parts = query[..., :16], query[..., 16:], cache[..., :64], cache[..., 64:]
    return ops.latent_attention(*parts, weights[0], weights[1], scale=0.5)
