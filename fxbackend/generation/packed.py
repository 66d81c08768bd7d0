"""Attention for requests that are packed into one row of tokens, over a cache of single slots.

A request with one new token reads the cache in place. The prompts of a batch attend together, under
a mask, to a copy of only their own keys. Sizes are rounded up by repeating the last entry, so that
few plans are made.
"""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from fusedk.lowering.kernels.layouts import power_of_two_above
from fusedk.lowering.library.rotary.paged import paged_attention
from fusedk.lowering.torch_internals import mark_varying

_LEAST, _SIZES_PER_DOUBLING, _LEAST_KEYS = 8, 4, 256


def _padded(indices: Tensor) -> Tensor:
    """Of none, it is all zeros."""
    count = max(len(indices), 1)
    unit = max(2 ** (count.bit_length() - 1) // _SIZES_PER_DOUBLING, _LEAST)
    places = torch.arange(count + -count % unit, device="cpu")
    return indices[places.clamp(max=count - 1)] if len(indices) else places * 0


def padded_range(count: int, device: torch.device) -> Tensor:
    return _padded(torch.arange(count, device="cpu")).to(device)


def _varying(x: Tensor) -> Tensor:
    return mark_varying(x, *range(x.ndim))


@dataclass(frozen=True)
class Prompts:
    tokens: Tensor  # Of the requests that have several.
    slots: Tensor  # Of their keys.
    first_keys: Tensor  # For each of those tokens, among those keys.
    own_keys: Tensor
    singles: Tensor  # The other tokens.
    order: Tensor  # Of each token, among the results for `singles` and then for `tokens`.


@dataclass(frozen=True)
class Packing:
    written: Tensor  # The slot of each token.
    table: Tensor  # The slots of the keys of each single token.
    lengths: Tensor
    prompts: Prompts | None

    @staticmethod
    def of(query_ends: Tensor, key_ends: Tensor, written: Tensor, read: Tensor) -> "Packing":
        """The ends are cumulative, and start with 0. `read` has the slots of all their keys."""
        device = written.device
        query_ends, key_ends = query_ends.cpu().long(), key_ends.cpu().long()
        counts, key_counts = query_ends.diff(), key_ends.diff()
        (singles,) = (counts == 1).nonzero(as_tuple=True)
        requests = _padded(singles)
        lengths = key_counts[requests]
        width = max(power_of_two_above(int(lengths.max())), _LEAST_KEYS)
        places = key_ends[requests, None].to(device) + torch.arange(width, device=device)
        prompts = None
        if len(singles) < len(counts):
            prompts = _prompts(counts, key_counts, query_ends[requests], read)
        return Packing(
            _varying(written[padded_range(int(query_ends[-1]), device)]),
            _varying(read[places.clamp(max=len(read) - 1)]),
            _varying(lengths.to(device)),
            prompts,
        )


def _prompts(counts: Tensor, key_counts: Tensor, singles: Tensor, read: Tensor) -> Prompts:
    is_prompt, request = counts != 1, torch.repeat_interleave(counts)
    in_prompts = is_prompt[request]
    (tokens,) = in_prompts.nonzero(as_tuple=True)
    (keys,) = is_prompt.repeat_interleave(key_counts).nonzero(as_tuple=True)
    key_ends = (key_counts * is_prompt).cumsum(0)
    owners = request[padded := _padded(tokens)]
    own_keys = key_ends[owners] - (counts.cumsum(0)[owners] - padded)
    order = (
        torch.where(in_prompts, len(singles) + in_prompts.cumsum(0), (~in_prompts).cumsum(0)) - 1
    )
    tables = (
        padded,
        _padded(keys),
        (key_ends - key_counts)[owners],
        own_keys,
        singles,
        _padded(order),
    )
    moved = [x.to(read.device) for x in tables]
    moved[1] = read[moved[1]]
    return Prompts(*map(_varying, moved))


def attend(
    heads: tuple[Tensor, Tensor, Tensor],
    caches: tuple[Tensor, Tensor],
    packing: Packing,
    scale: float | None,
) -> Tensor:
    """Store the new keys and values, and attend. All tensors are `[tokens, heads, width]`."""
    query, *fresh = heads
    for cache, x in zip(caches, fresh, strict=True):
        cache.index_copy_(0, packing.written, x)
    prompts, (keys, values) = packing.prompts, (x[:, None] for x in caches)
    singles = query if prompts is None else query[prompts.singles]
    result = paged_attention(
        singles[:, :, None], keys, values, packing.table, packing.lengths, scale=scale
    )[:, :, 0]
    if prompts is None:
        return result
    places = torch.arange(len(prompts.slots), device=query.device)
    mask = (places >= prompts.first_keys[:, None]) & (places <= prompts.own_keys[:, None])
    gathered = query[prompts.tokens], caches[0][prompts.slots], caches[1][prompts.slots]
    q, k, v = (x.transpose(0, 1)[None] for x in gathered)
    of_prompts = F.scaled_dot_product_attention(q, k, v, mask, scale=scale, enable_gqa=True)
    return torch.cat((result, of_prompts[0].transpose(0, 1)))[prompts.order]
