"""Calling a transformers model against fusedk's static cache."""

import inspect
from dataclasses import dataclass
from typing import Any

import torch
import transformers
from torch import Tensor, nn

from fusedk.cache_keyword import cache_keyword
from fusedk.generation.cache import Cache


class SlotLayer(transformers.StaticLayer):  # type: ignore[misc]
    """Full attention's layer serves a window too: the model's mask hides what has left that."""

    def __init__(self, keys: Tensor, values: Tensor, length: Tensor, slots: Tensor) -> None:
        self.keys, self.values, self.cumulative_length, self.slots = keys, values, length, slots
        self.max_cache_len, self.is_initialized = keys.shape[2], True

    def update(self, keys: Tensor, values: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        self.keys.index_copy_(2, self.slots, keys)
        self.values.index_copy_(2, self.slots, values)
        return self.keys, self.values


@dataclass(frozen=True)
class Keywords:
    """What a model's `forward` takes."""

    cache: str
    has_positions: bool
    keeps_logits: bool

    @staticmethod
    def of(model: nn.Module) -> "Keywords":
        accepted = inspect.signature(model.forward).parameters
        found = (name in accepted for name in ("position_ids", "logits_to_keep"))
        return Keywords(cache_keyword(model), *found)


def advance(
    model: nn.Module, keywords: Keywords, cache: Cache, tokens: Tensor, positions: Tensor | None
) -> Tensor:
    """Add the tokens to the cache, and give the last one's logits.

    With no `positions`, there is one token for each row, and it follows the last.
    """
    positions = cache.positions if positions is None else positions
    slots = cache.length + torch.arange(tokens.shape[1], device=tokens.device)
    pairs = zip(cache.states[::2], cache.states[1::2], strict=True)
    layers = [SlotLayer(keys, values, cache.length, slots) for keys, values in pairs]
    given: dict[str, Any] = {keywords.cache: transformers.Cache(layers=layers)}
    if keywords.has_positions:
        given["position_ids"] = positions
    if keywords.keeps_logits:
        given["logits_to_keep"] = 1
    outputs = model(
        input_ids=tokens, attention_mask=cache.mask, use_cache=True, return_dict=True, **given
    )
    cache.length.add_(tokens.shape[1])
    cache.positions.copy_(positions[:, -1:] + 1)
    return outputs.logits[:, -1]  # type: ignore[no-any-return]
