"""Samples of the ops of mixtures, of grouped GEMMs and of a gpt-oss block."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fusedk.lowering import ops
from fusedk.lowering.library.rotary.yarn import fused_qkv, yarn_parameters, yarn_rotate
from fusedk.lowering.library.sink_attention import sink_attention
from fusedk.selftest.sample import ints, sample

_CLAMPED: dict[str, Any] = {"gate": "interleaved", "activation": "gelu_sigmoid", "limit": 1.0}
_YARN: dict[str, Any] = yarn_parameters(32, base=150_000, stretch=32, context=4096)


def _bytes(low: int, high: int, *shape: int) -> Callable[[], Tensor]:
    return lambda: torch.randint(low, high, shape, dtype=torch.uint8)


def _ids(tokens: int) -> Callable[[], Tensor]:
    """Two of four experts."""
    return lambda: torch.rand(tokens, 4).topk(2).indices


@sample(ids=ints(3, 0, 8), table=(9, 40))
def embedding(ids: Tensor, table: Tensor) -> Any:
    return ops.embedding(ids, table)


@sample(x=(20, 40), scores=(20, 4), weight=(4, 40, 40))
def routed_tokens(x: Tensor, scores: Tensor, weight: Tensor) -> None:
    weights, ids = ops.top_k_routing(scores, 2)
    offsets, rank = ops.routing_metadata(ids, 4)
    rows = ops.expert_linear(ops.scatter_tokens(x, ids, offsets, rank), offsets, weight)
    ops.combine_experts(x, rows, weights, ids, offsets, rank)


@sample(shares=(5, 24), bias=(24,))
def experts_in_best_groups(shares: Tensor, bias: Tensor) -> Any:
    return ops.choose_experts(shares, 3, bias, groups=4, kept_groups=2, group_terms=2, scale=2.5)


@sample(x=(2, 64), ids=_ids(2), weights=(2, 2), up=(4, 64, 96), down=(4, 64, 48))
def experts_of_few_tokens(x: Tensor, ids: Tensor, weights: Tensor, up: Tensor, down: Tensor) -> Any:
    return ops.experts(x, ids, weights, up.mT, down, **_CLAMPED)


@sample(x=(9, 64), ids=_ids(9), weights=(9, 2), up=(4, 96, 64), down=(4, 64, 48))
def experts_of_sorted_tokens(
    x: Tensor, ids: Tensor, weights: Tensor, up: Tensor, down: Tensor
) -> Any:
    return ops.experts(x, ids, weights, up, down, **_CLAMPED)


@sample(x=(2, 1, 64), ids=_ids(2), weight=(4, 24, 64))
def chosen_layers(x: Tensor, ids: Tensor, weight: Tensor) -> Any:
    return ops.chosen_linear(x, ids, weight)


@sample(
    [torch.bfloat16, torch.float32],
    x=(40, 64),
    offsets=(lambda: torch.tensor([[0, 2, 3], [0, 7, 40]], dtype=torch.int32)),
    blocks=_bytes(0, 256, 2, 24, 2, 16),
    scales=_bytes(122, 126, 2, 24, 2),
)
def mxfp4_weights(x: Tensor, offsets: Tensor, blocks: Tensor, scales: Tensor) -> Any:
    few = ops.expert_linear(x[:3], offsets[0], blocks, scales=scales)
    return few, ops.expert_linear(x, offsets[1], blocks, scales=scales)


@sample(
    a=(136, 16),
    b=(2, 24, 16),
    outs=(2, 136, 24),
    groups=lambda: (torch.arange(136, dtype=torch.int32) < 128).int(),
    ends=ints(128, 136),
)
def groups_of_rows(a: Tensor, b: Tensor, outs: Tensor, groups: Tensor, ends: Tensor) -> None:
    ops.grouped_gemm(a, b, outs[0], groups)
    ops.prefix_grouped_gemm(a, b, outs[1], ends)


@sample(a=(3, 20, 16), b=(3, 24, 16), out=(3, 20, 24), counts=ints(20, 0, 20))
def masked_groups(a: Tensor, b: Tensor, out: Tensor, counts: Tensor) -> None:
    ops.masked_grouped_gemm(a, b, out, counts)


@sample(a=(256, 16), b=(256, 24), out=lambda: torch.ones(3, 16, 24), lengths=ints(128, 0, 128))
def groups_along_the_sum(a: Tensor, b: Tensor, out: Tensor, lengths: Tensor) -> None:
    ops.k_grouped_gemm(a, b, out, lengths)


@sample(x=(3, 48), weight=(128, 48), cache=(1, 30, 2, 32), sinks=(2,))
def yarn_and_windowed_attention(x: Tensor, weight: Tensor, cache: Tensor, sinks: Tensor) -> Any:
    query = fused_qkv(x, weight, None, cache, 2, 20, **_YARN)
    return sink_attention(query.view(3, 2, 32), cache, sinks, 20, 8, scale=1.0)


@sample(qkv=(3, 128))
def yarn_far_along(qkv: Tensor) -> None:
    yarn_rotate(qkv, 2, 1, 100_000, **_YARN)


@sample([torch.float32], y=(20, 24), x=(20, 40), weight=lambda: torch.randn(24, 40).bfloat16())
def narrower_weights(y: Tensor, x: Tensor, weight: Tensor) -> None:
    ops.accumulate_linear(y, x, weight)
