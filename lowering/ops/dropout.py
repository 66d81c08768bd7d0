"""Dropout of attention's weights, from a counter-based generator: portable/attention/dropout.h.

Each head has a 64-bit seed. Philox2x32-7 of a query and a key, both without their bit 3, gives 16
bits for each of the four scores that differ in those bits. So any pass can make the mask again.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from fusedk.lowering.checks import expect, expect_tensor

_MULTIPLIER, _KEY_STEP, _ROUNDS = 0xD256D193, 0x9E3779B9, 7
_WORD = 2**32 - 1


def check_dropout(query: Tensor, dropout_p: float, seeds: Tensor | None) -> None:
    expect(0 <= dropout_p < 1, f"dropout_p is {dropout_p}, expected at least 0 and under 1")
    expect_tensor("seeds", seeds, query.shape[:2], [torch.int64])


def threshold_of(dropout_p: float) -> int:
    """A weight is dropped if its 16 random bits are below this."""
    return min(round(dropout_p * 2**16), 2**16 - 1)


def _kept(seeds: Tensor, queries: int, keys: int, dropout_p: float) -> Tensor:
    query = torch.arange(queries, device=seeds.device)[:, None]
    key = torch.arange(keys, device=seeds.device)
    seeds = seeds[..., None, None]
    first, second = key & ~8, (query & ~8) ^ (seeds >> 32 & _WORD)
    for number in range(_ROUNDS):
        product = first * _MULTIPLIER  # It may wrap, and keeps its 64 bits.
        first, second = (
            (product >> 32 ^ seeds + number * _KEY_STEP ^ second) & _WORD,
            product & _WORD,
        )
    word = torch.where(query & 8 == 0, first, second)
    return torch.where(key & 8 == 0, word & 0xFFFF, word >> 16) >= threshold_of(dropout_p)


def dropped(weights: Tensor, dropout_p: float, seeds: Tensor | None) -> Tensor:
    """Apply dropout to attention's weights. Without `seeds`, torch's generator draws the mask."""
    if not dropout_p:
        return weights
    if seeds is None:
        return F.dropout(weights, dropout_p)
    return weights * _kept(seeds, weights.shape[2], weights.shape[3], dropout_p) / (1 - dropout_p)
