"""Each stage gives the scores that transformers' processor gives."""

import math

import pytest
import torch
import transformers as hf

from fusedk.generation.sampling import Ending, next_tokens
from fusedk.libraries.transformers.choosing import stages_for

VOCABULARY, ROWS = 3001, 6
PROMPT = torch.tensor([[5, 9, 9, 3000]]).repeat(ROWS, 1)


def scores_of_all_kinds():
    scores = torch.randn(ROWS, VOCABULARY) * torch.tensor([0.01, 1, 4, 30, 2, 2])[:, None]
    scores[4, 7:] = -math.inf
    scores[5] = scores[5].round()  # Ties, as 16-bit logits have.
    return scores


def processed(processors, scores):
    for stage in stages_for(processors, PROMPT, VOCABULARY):
        scores = stage(scores, torch.tensor(PROMPT.shape[1]))
    return scores


@pytest.mark.parametrize(
    "processor",
    [
        hf.TemperatureLogitsWarper(0.5),
        hf.TopKLogitsWarper(20),
        hf.TopKLogitsWarper(10**6),
        hf.MinPLogitsWarper(0.05),
        hf.RepetitionPenaltyLogitsProcessor(2.0),
        hf.RepetitionPenaltyLogitsProcessor(2.0, prompt_ignore_length=3),
        hf.MinLengthLogitsProcessor(5, [2, 4]),
        hf.MinLengthLogitsProcessor(4, 2),
        hf.MinNewTokensLengthLogitsProcessor(4, 1, 2),
    ],
    ids=lambda x: type(x).__name__,
)
def test_a_stage_agrees(processor):
    scores = scores_of_all_kinds()
    assert torch.equal(processed([processor], scores), processor(PROMPT, scores))


@pytest.mark.parametrize("p", [0.0, 0.1, 0.5, 0.9, 0.99])
def test_top_p_keeps_the_same_scores(p):
    """Which of two equal scores goes is the sort's whim."""
    scores, processor = scores_of_all_kinds(), hf.TopPLogitsWarper(p)
    got, wanted = processed([processor], scores), processor(PROMPT, scores.double()).float()
    assert torch.equal(got.sort().values, wanted.sort().values)


def test_a_processor_that_is_unknown_has_no_stages():
    class Warmer(hf.TemperatureLogitsWarper):
        pass

    unknown = [Warmer(2.0), hf.TopPLogitsWarper(0.5, min_tokens_to_keep=2)]
    unknown += [hf.TopKLogitsWarper(3, filter_value=-9.0), lambda ids, scores: scores]
    assert [stages_for([x], PROMPT, VOCABULARY) for x in unknown] == [None] * 4


def test_a_processor_that_has_changed_its_meaning_is_not_trusted(monkeypatch):
    monkeypatch.setattr("fusedk.libraries.transformers.choosing._TRUSTED", set())
    monkeypatch.setattr(hf.TemperatureLogitsWarper, "__call__", lambda _, ids, scores: scores * 2)
    assert stages_for([hf.TemperatureLogitsWarper(2.0)], PROMPT, VOCABULARY) is None


@pytest.mark.parametrize(("temperature", "fits"), [(0.8, True), (0.85, False)])
def test_samples_follow_the_stock_distribution(device, temperature, fits):
    draws, logits = 30_000, torch.linspace(-3, 2, 24, device=device)[torch.randperm(24)][None]
    prompt = PROMPT[:1, :3].to(device)

    def processors(temperature):
        top = [hf.TopKLogitsWarper(16), hf.TopPLogitsWarper(0.95)]
        return hf.LogitsProcessorList([hf.TemperatureLogitsWarper(temperature), *top])

    stages, last = stages_for(processors(temperature), prompt, 24), prompt.new_ones(3, draws)
    noise = torch.empty(draws, 24, device=device).exponential_()
    given = (stages, torch.tensor(3), noise, last, Ending(None, None))
    counts = next_tokens(logits.expand(draws, -1), *given)[0].bincount(minlength=24)
    expected = processors(0.8)(prompt, logits).softmax(-1)[0] * draws
    chi_squared = ((counts - expected).square() / expected.clamp(min=1e-3)).sum()
    # Chance passes 45 once in 10,000, with 15 degrees of freedom or fewer.
    assert (chi_squared < 45) == fits
