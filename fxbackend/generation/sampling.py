"""Choosing the next token on the device, with no sort of the vocabulary.

A stage changes a batch of scores. Its settings are tensors, so new values compile nothing.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from fusedk.lowering.library.truncation import keep_nucleus, keep_top


class Stage:
    def __call__(self, scores: Tensor, length: Tensor) -> Tensor:
        """`length` is the number of tokens so far, with the prompt's."""
        raise NotImplementedError

    def note(self, tokens: Tensor) -> None:
        """Called with the tokens that were chosen."""


@dataclass
class Temperature(Stage):
    temperature: Tensor

    def __call__(self, scores: Tensor, length: Tensor) -> Tensor:
        return scores / self.temperature


@dataclass
class TopK(Stage):
    k: int

    def __call__(self, scores: Tensor, length: Tensor) -> Tensor:
        return keep_top(scores, self.k)


@dataclass
class TopP(Stage):
    p: Tensor

    def __call__(self, scores: Tensor, length: Tensor) -> Tensor:
        return keep_nucleus(scores, self.p)


@dataclass
class MinP(Stage):
    p: Tensor

    def __call__(self, scores: Tensor, length: Tensor) -> Tensor:
        weights = (scores - scores.amax(-1, keepdim=True)).exp()
        return scores.masked_fill(weights < self.p, -math.inf)


@dataclass
class RepetitionPenalty(Stage):
    penalty: Tensor
    seen: Tensor  # For each row and each token of the vocabulary.

    def __call__(self, scores: Tensor, length: Tensor) -> Tensor:
        lowered = torch.where(scores < 0, scores * self.penalty, scores / self.penalty)
        return torch.where(self.seen, lowered, scores)

    def note(self, tokens: Tensor) -> None:
        self.seen |= torch.arange(self.seen.shape[-1], device=tokens.device) == tokens[:, None]


@dataclass
class MinLength(Stage):
    least: Tensor
    is_end: Tensor  # For each token of the vocabulary.

    def __call__(self, scores: Tensor, length: Tensor) -> Tensor:
        return scores.masked_fill(self.is_end & (length < self.least), -math.inf)


@dataclass
class Ending:
    """A row is finished by one of the `ends`, and gets `padding` from then on."""

    ends: Tensor | None
    padding: Tensor | None


def next_tokens(
    logits: Tensor,
    stages: Sequence[Stage],
    length: Tensor,
    noise: Tensor | None,
    last: Tensor,
    ending: Ending,
) -> Tensor:
    """Three rows: the tokens, which rows go on, and which had no distribution to sample from.

    `last` is the result of the step before. With exponential `noise` this samples, just as
    `torch.multinomial` does. Without, it is greedy.
    """
    scores, unfinished = logits.float(), last[1]
    for stage in stages:
        scores = stage(scores, length)
    broken = torch.zeros_like(unfinished)
    if noise is not None:
        broken = scores.amax(-1).isfinite().logical_not().long()
        scores = scores - noise.log()  # The order of `softmax / noise`, in one pass.
    tokens = scores.argmax(-1)
    if ending.padding is not None:
        tokens = torch.where(unfinished > 0, tokens, ending.padding)
    if ending.ends is not None:
        unfinished = unfinished * (tokens[:, None] != ending.ends).all(-1)
    for stage in stages:
        stage.note(tokens)
    return torch.stack((tokens, unfinished, broken))
