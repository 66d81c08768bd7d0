"""Which configurations to try next: all of a small space, or what evolves in a large one."""

import itertools
import math
import random
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any

from fusedk.lowering.configs.choice import LEAST_GAIN, C, Choice

_MOST_ENUMERATED, _MOST_EXHAUSTIVE = 4096, 128  # Before and after the invalid are dropped.
_WINNERS, _FAVOURITES = 24, 8  # Of other sizes, in the first generation.
_GENERATION, _PARENTS = 24, 6
_ATTEMPTS = 4000  # At a generation's valid offspring.
_PATIENCE, _PROGRESS = 3, 1.005  # So many generations without such a gain end a search.


def first_generation(choice: Choice[C]) -> list[C]:
    """The likeliest first, since time may run out within it."""
    start, promising = choice.config, choice.promising()[:_WINNERS]
    likely = [start, choice.default, *promising[:_FAVOURITES], *choice.hints()]
    return _untried(choice, [*likely, *choice.neighbours(start), *promising], {})


def generations(choice: Choice[C], times: Mapping[C, float], probes: bool) -> Iterator[list[C]]:
    """The caller enters each generation in `times`, with infinity for those that fail.

    If it `probes`, the first is also the last if nothing in it clearly beats the current choice.
    """
    yield first_generation(choice)
    if probes and times[choice.config] < LEAST_GAIN * min(times.values()):
        return
    if (everything := _all_if_few(choice)) is not None:
        best = min(times, key=times.__getitem__)
        yield _untried(choice, sorted(everything, key=lambda x: _distance(x, best)), times)
        return
    dice, idle = random.Random(str(choice.key)), 0
    while idle < _PATIENCE:
        parents = sorted(times, key=times.__getitem__)[:_PARENTS]
        before = times[parents[0]]
        offspring = (_child(choice, parents, dice) for _ in range(_ATTEMPTS))
        configs = itertools.chain(choice.neighbours(parents[0]), offspring)
        yield _untried(choice, configs, times, _GENERATION)
        idle = 0 if before > _PROGRESS * min(times.values()) else idle + 1


def _untried(
    choice: Choice[C], configs: Iterable[C], tried: Mapping[C, float], most: int | None = None
) -> list[C]:
    found: list[C] = []
    for config in configs:
        if config not in tried and config not in found and choice.is_candidate(config):
            found.append(config)
        if len(found) == most:
            break
    return found


def _all_if_few(choice: Choice[C]) -> list[C] | None:
    axes = [[(name, value) for value in choice.values_of(name)] for name in choice.space]
    if math.prod(map(len, axes)) > _MOST_ENUMERATED:
        return None
    configs = (replace(choice.default, **dict(pairs)) for pairs in itertools.product(*axes))
    valid = list(filter(choice.is_candidate, configs))
    return valid if len(valid) <= _MOST_EXHAUSTIVE else None


def _distance(a: Any, b: Any) -> int:
    return sum(value != getattr(b, name) for name, value in vars(a).items())


def _child(choice: Choice[C], parents: list[C], dice: random.Random) -> C:
    """Validity ties parameters together, so several may have to change at once."""
    first, second = dice.choices(parents, [1 / (rank + 1) for rank in range(len(parents))], k=2)
    genes = {name: getattr(second, name) for name in choice.space if dice.random() < 0.25}
    for name in dice.choices(list(choice.space), k=dice.randint(1, 4)):
        if steps := choice.steps_from(first, name):
            genes[name] = dice.choice(steps)
    return replace(first, **genes)
