"""Attention to keys and values that one layer expands from a latent."""

from typing import Any

import torch
from torch import Tensor

from fusedk.lowering import ops
from fusedk.lowering.graph.nodes import aten
from fusedk.lowering.shapes import same, same_shape
from fusedk.patterns.language import ANYTHING, Call, call, tensor
from fusedk.patterns.matcher import require, rule
from fusedk.patterns.spellings import (
    Channels,
    as_shape,
    channels,
    joined_last,
    reshaped,
    specialised,
)

# Attention of few rows runs at a fraction of the rate of the expanding GEMM.
_SLOWNESS = 3

_expanded = reshaped(call(ops.linear, tensor("latent"), tensor("weight")))
_heads = call(aten.transpose.int, _expanded, 1, 2).named("heads")
_rotated = call(aten.expand.default, tensor("rotated_key"), ANYTHING)
_key = joined_last([channels(_heads, "key_channels"), _rotated])
_query = joined_last([tensor("plain_query"), tensor("rotated_query")]) | ANYTHING


def _with_assembled_keys(
    attention: Call, latent: Tensor, rotated_key: Tensor, weights: list[Tensor]
) -> Any:
    """The keys get a product of their own, which can store them beside their rotated part."""
    key, value = (ops.einsum("bsr,hdr->bhsd", [latent, weight]) for weight in weights)
    rotated = rotated_key.expand(*key.shape[:3], -1)
    return attention(key=torch.cat((key, rotated), -1), value=value)


@rule(
    call(
        ops.attention,
        _query,
        _key,
        channels(_heads, "value_channels"),
        sinks=None,
        soft_cap=None,
        keep="attention",
    )
)
def absorb_expansion(
    attention: Call,
    heads: Tensor,
    latent: Tensor,
    weight: Tensor,
    rotated_key: Tensor,
    key_channels: Channels,
    value_channels: Channels,
    plain_query: Tensor | None = None,
    rotated_query: Tensor | None = None,
) -> Any:
    query, width, rank = attention["query"], key_channels.count, latent.shape[-1]
    batch, count, keys, both = heads.shape
    require(not attention.result.requires_grad and weight.dtype == latent.dtype)
    require(same(query.shape[1], count) and same(count * both, weight.shape[0]))
    require(same(rotated_key.shape[1], 1) and same_shape(rotated_key.shape[::2], [batch, keys]))
    by_channel = weight.unflatten(0, (count, both)).transpose(0, 1)
    weights = [part.of(by_channel).transpose(0, 1) for part in (key_channels, value_channels)]
    # Multiplications for each key and head. A number of queries that varies is a prompt's.
    queries = query.shape[2]
    is_step = isinstance(queries, int) and not same(queries, keys)
    if not (is_step and _SLOWNESS * queries * (2 * rank + rotated_key.shape[3]) < rank * both):
        return _with_assembled_keys(
            attention, as_shape(latent, [batch, keys, rank]), rotated_key, weights
        )
    if plain_query is None or rotated_query is None or not same(plain_query.shape[3], width):
        plain_query, rotated_query = query[..., :width], query[..., width:]
    scale = query.shape[3] ** -0.5 if attention["scale"] is None else attention["scale"]
    options = ("mask", "bias", "causal", "masked_score", "nan_if_empty", "round_scores")
    return ops.latent_attention(
        plain_query,
        rotated_query,
        as_shape(latent, [batch, 1, keys, rank]),
        rotated_key,
        weights[0],
        weights[1],
        specialised(scale, query.shape[3]),
        **{name: attention[name] for name in options},
    )


ABSORB = (absorb_expansion,)
