"""Attention to a compressed cache, as in DeepSeek V3, which expands no key and no value."""

from typing import Any

import torch
from torch import Tensor

from fusedk.lowering.checks import expect_tensor
from fusedk.lowering.ops.definition import op
from fusedk.lowering.ops.softmax_attention import (
    attention_layout,
    empty_heads,
    scores_of,
    weighted_values,
)

TO_LATENT, FROM_LATENT = "bhqd,hdr->bhqr", "bhqr,hdr->bhqd"


def _layout(query: Tensor, rotated_query: Tensor, latent: Tensor, **given: Any) -> Tensor:
    expect_tensor("query", query, ["batch", "heads", "queries", "width"])
    batch, heads, _, width = query.shape
    dtypes = [query.dtype]
    expect_tensor("rotated_query", rotated_query, [*query.shape[:3], "width"], dtypes)
    expect_tensor("latent", latent, [batch, 1, "keys", "rank"], dtypes)
    rotated_shape = [*latent.shape[:3], rotated_query.shape[3]]
    expect_tensor("rotated_key", given["rotated_key"], rotated_shape, dtypes)
    expect_tensor("key_weight", given["key_weight"], [heads, width, latent.shape[3]], dtypes)
    expect_tensor("value_weight", given["value_weight"], [heads, "width", latent.shape[3]], dtypes)
    attention_layout(
        rotated_query, given["rotated_key"], latent, given["mask"], given["bias"], None, None
    )
    return empty_heads(query, given["value_weight"].shape[1])


@op(_layout)
def latent_attention(
    query: Tensor,
    rotated_query: Tensor,
    latent: Tensor,
    rotated_key: Tensor,
    key_weight: Tensor,
    value_weight: Tensor,
    scale: float,
    mask: Tensor | None = None,
    bias: Tensor | None = None,
    causal: bool = False,
    masked_score: float | None = None,
    nan_if_empty: bool = False,
    round_scores: bool = False,
) -> Tensor:
    """`attention` whose keys and values are linear layers of a latent.

    A head's key is `key_weight @ latent` and then `rotated_key`, and its value is
    `value_weight @ latent`. Both weights are applied on the query's side.
    """
    queries = torch.cat((torch.einsum(TO_LATENT, query, key_weight), rotated_query), -1)
    keys = torch.cat((latent, rotated_key), -1)
    options = (mask, bias, None, scale, None, causal, masked_score, round_scores)
    weighted = weighted_values(scores_of(queries, keys, *options), latent, nan_if_empty)
    return torch.einsum(FROM_LATENT, weighted, value_weight)
