"""Choosing the next token on the device, with no sort of the vocabulary.

A stage changes a batch of scores. Its settings are tensors, so new values compile nothing.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

_DIGIT_BITS, _KEY_BITS = 10, 30  # A float32 from 0 to 1 is ordered as its 30 low bits are.
_BUCKETS = 1 << _DIGIT_BITS
_UNIT_MASS = 2.0**40  # Masses are integers, whose sums do not depend on the order of atomics.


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
        least = scores.topk(self.k, sorted=False).values.amin(-1, keepdim=True)
        return scores.masked_fill(scores < least, -math.inf)


@dataclass
class TopP(Stage):
    """Drops the least likely tokens, as long as they hold no more than `1 - p` together."""

    p: Tensor

    def __call__(self, scores: Tensor, length: Tensor) -> Tensor:
        weights = _relative_weights(scores)
        keys, masses = weights.view(torch.int32), (weights * _UNIT_MASS).long()
        total = masses.sum(-1, keepdim=True)
        budget = (total * (1 - self.p)).long().minimum(total - 1)  # One token always stays.
        least, below = _least_kept(keys, masses, budget)
        ties = keys == least
        is_spare = ties & (below + _running_counts(ties) * masses <= budget)
        return scores.masked_fill((keys < least) | is_spare, -math.inf)


def _relative_weights(scores: Tensor) -> Tensor:
    return (scores - scores.amax(-1, keepdim=True)).exp()


def _running_counts(flags: Tensor) -> Tensor:
    """`cumsum`, in blocks. On a GPU, Inductor fails to fuse one long scan with its neighbours."""
    size = flags.shape[1]
    blocks = F.pad(flags, (0, -size % _BUCKETS)).unflatten(1, (-1, _BUCKETS))
    totals = blocks.sum(-1, keepdim=True)
    counts: Tensor = blocks.cumsum(-1) + totals.cumsum(1) - totals
    return counts.flatten(1)[:, :size]


def _least_kept(keys: Tensor, masses: Tensor, budget: Tensor) -> tuple[Tensor, Tensor]:
    """Radix-select the key at which the ascending sum passes the budget, and the sum below it."""
    # Tokens that are out of the running spread their zeros, so no atomics queue at one bucket.
    anywhere = torch.arange(keys.shape[-1], device=keys.device) % _BUCKETS
    prefix, below = torch.zeros_like(budget), torch.zeros_like(budget)
    for shift in range(_KEY_BITS - _DIGIT_BITS, -1, -_DIGIT_BITS):
        running = (keys >> (shift + _DIGIT_BITS) == prefix) & (masses > 0)
        digits = torch.where(running, (keys >> shift) & (_BUCKETS - 1), anywhere)
        buckets = masses.new_zeros(len(keys), _BUCKETS).scatter_add(1, digits, masses * running)
        dropped = below + buckets.cumsum(-1) <= budget
        prefix = prefix * _BUCKETS + dropped.sum(-1, keepdim=True)
        below = below + (buckets * dropped).sum(-1, keepdim=True)
    return prefix, below


@dataclass
class MinP(Stage):
    p: Tensor

    def __call__(self, scores: Tensor, length: Tensor) -> Tensor:
        return scores.masked_fill(_relative_weights(scores) < self.p, -math.inf)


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
        scores = scores.softmax(-1) / noise
        broken = scores.isnan().any(-1).long()
    tokens = scores.argmax(-1)
    if ending.padding is not None:
        tokens = torch.where(unfinished > 0, tokens, ending.padding)
    if ending.ends is not None:
        unfinished = unfinished * (tokens[:, None] != ending.ends).all(-1)
    for stage in stages:
        stage.note(tokens)
    return torch.stack((tokens, unfinished, broken))
