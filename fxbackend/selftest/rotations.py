"""Samples of rotation by position, and of a paged cache."""

from typing import Any

import torch
from torch import Tensor

from fusedk.lowering import ops
from fusedk.lowering.library.rotary.paged import paged_attention, rotary_cache_write
from fusedk.selftest.sample import sample


@sample(
    [torch.bfloat16],
    heads=(3, 5, 32),
    angles=(4, 16),
    positions=lambda: torch.tensor([3, 4, 1]),
)
def rotation_by_position(heads: Tensor, angles: Tensor, positions: Tensor) -> Any:
    query, key = ops.rotary_pair(heads[:, :3], heads[:, 3:], angles=angles, positions=positions)
    ops.rotary_in_place(query, key, angles=angles, positions=positions)
    return query, key


@sample(
    [torch.bfloat16],
    qkv=(3, 4, 32),
    weight=(32,),
    table=(5, 32),
    caches=(2, 3, 4, 1, 32),
    slots=lambda: torch.tensor([11, -1, 0]),
    pages=lambda: torch.tensor([[2, 0], [0, -1], [2, 0]]),
    lengths=lambda: torch.tensor([4, 2, 5]),
)
def paged_cache(
    qkv: Tensor,
    weight: Tensor,
    table: Tensor,
    caches: Tensor,
    slots: Tensor,
    pages: Tensor,
    lengths: Tensor,
) -> Any:
    keys, values = caches[0], caches[1]
    query = rotary_cache_write(qkv, table, lengths, keys, values, slots, key_weight=weight)
    return paged_attention(query.unsqueeze(2), keys, values, pages, lengths)
