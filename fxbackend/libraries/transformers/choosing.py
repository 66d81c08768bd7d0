"""transformers' logits processors and stopping criteria, as work for the device."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
import transformers as hf
from torch import Tensor

from fusedk.generation import sampling
from fusedk.generation.sampling import Ending, Stage
from fusedk.lowering.torch_internals import mark_varying

# These change nothing, so calling them for steps that are then dropped does no harm.
_HARMLESS_CRITERIA = (hf.StopStringCriteria, hf.MaxTimeCriteria)
_TRUSTED: set[type] = set()
_PRIME = 1_000_003  # Its multiples shuffle a vocabulary, and draw no random number.


def stages_for(processors: Sequence[Any], prompt: Tensor, vocabulary: int) -> list[Stage] | None:
    """A stage for each processor, or None if one is unknown. A subclass is unknown."""
    stages = []
    for processor in processors:
        stage = _stage_for(processor, prompt, vocabulary)
        if stage is None or not _agrees(stage, processor, prompt, vocabulary):
            return None
        stages.append(stage)
    return stages


def _agrees(stage: Stage, processor: Any, prompt: Tensor, vocabulary: int) -> bool:
    """Another version of transformers may mean something else. One trial vouches for a class."""
    if type(processor) not in _TRUSTED:
        ranks = torch.arange(vocabulary, device=prompt.device) * _PRIME % vocabulary
        scores = (2 - ranks * 0.37).float().repeat(len(prompt), 1)
        got = stage(scores, prompt.new_full((), prompt.shape[1]))
        if not torch.allclose(got, processor(prompt, scores)):
            return False
        _TRUSTED.add(type(processor))
    return True


def _stage_for(given: Any, prompt: Tensor, vocabulary: int) -> Stage | None:
    def number(value: float, dtype: torch.dtype = torch.float32) -> Tensor:
        return prompt.new_full((), value, dtype=dtype)

    def no_end_before(length: int) -> Stage:
        tokens = torch.arange(vocabulary, device=prompt.device)
        is_end = (tokens[:, None] == given.eos_token_id.to(prompt.device).flatten()).any(-1)
        return sampling.MinLength(number(length, torch.int64), is_end)

    def penalty() -> Stage | None:
        skipped = given.prompt_ignore_length  # A number, or one for each row.
        if skipped is not None and torch.as_tensor(skipped).max() > prompt.shape[1]:
            return None
        seen = given(prompt, prompt.new_ones(len(prompt), vocabulary, dtype=torch.float32)) != 1
        return sampling.RepetitionPenalty(number(given.penalty), mark_varying(seen, 0))

    makers: dict[type, Callable[[], Stage | None]] = {
        hf.TemperatureLogitsWarper: lambda: sampling.Temperature(number(given.temperature)),
        hf.TopKLogitsWarper: lambda: sampling.TopK(min(given.top_k, vocabulary)),
        hf.TopPLogitsWarper: lambda: sampling.TopP(number(given.top_p)),
        hf.MinPLogitsWarper: lambda: sampling.MinP(number(given.min_p)),
        hf.RepetitionPenaltyLogitsProcessor: penalty,
        hf.MinLengthLogitsProcessor: lambda: no_end_before(given.min_length),
        hf.MinNewTokensLengthLogitsProcessor: lambda: no_end_before(
            given.prompt_length_to_skip + given.min_new_tokens
        ),
    }
    is_usual = getattr(given, "filter_value", -math.inf) == -math.inf
    is_usual &= getattr(given, "min_tokens_to_keep", 1) == 1
    return makers[type(given)]() if is_usual and type(given) in makers else None


class Stopping:
    """Criteria, sorted into a limit of length, an `Ending`, and the others."""

    def __init__(self, criteria: Sequence[Any], padding: Any, device: torch.device) -> None:
        limits = [x for x in criteria if type(x) is hf.MaxLengthCriteria]
        ends = [x.eos_token_id.flatten() for x in criteria if type(x) is hf.EosTokenCriteria]
        self.length: int | None = min((x.max_length for x in limits), default=None)
        pads = any(hasattr(x, "eos_token_id") for x in criteria)
        self.ending = Ending(
            torch.cat([x.to(device) for x in ends]) if ends else None,
            padding.to(device) if pads else None,
        )
        # A step that is then dropped could look up a position beyond the model's table.
        risky = [x for x in limits if x.max_length > (x.max_position_embeddings or math.inf)]
        known = (hf.MaxLengthCriteria, hf.EosTokenCriteria)
        self.others = [x for x in criteria if type(x) not in known or x in risky]

    @property
    def may_run_ahead(self) -> bool:
        return all(type(x) in _HARMLESS_CRITERIA for x in self.others)
