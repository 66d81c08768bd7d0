"""Boosted trees, from sizes and a configuration to its share of the best speed at those sizes."""

import importlib.util
import math
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache, partial
from typing import TYPE_CHECKING, Any
from weakref import WeakKeyDictionary

from fusedk.lowering.configs.results import Key, Result, Results
from fusedk.lowering.memo import Memo

if TYPE_CHECKING:
    from fusedk.lowering.configs.choice import Choice

_FEWEST_PROBLEMS = 24
_REACH = 2  # Trees cannot extrapolate, so they only speak for sizes this close to those seen.
_FEWEST_TREES, _MOST_TREES = 200, 600
_GROWTH_TO_REFIT = 1.25
_LEAST_SHARE = 0.6  # How much slower the hopeless are is not worth learning.
_WINNERS_VARIED = 4
_RANKINGS_KEPT = 256
Ranking = dict[Any, float]  # Configurations with their predicted speeds.
_FITTED: WeakKeyDictionary[Results, dict[tuple[str, ...], "Model | None"]] = WeakKeyDictionary()


class Model:
    def __init__(self, choice: "Choice[Any]", results: Sequence[Result]) -> None:
        from sklearn.ensemble import HistGradientBoostingRegressor  # Takes a second to import.
        from threadpoolctl import ThreadpoolController

        self.problems = len(results)
        self._rankings: Memo[Key, Ranking] = Memo(_RANKINGS_KEPT)
        # The work is too small to share, and OpenMP's threads would wait for busy cores.
        self._alone = partial(ThreadpoolController().limit, limits=1, user_api="openmp")
        if not (samples := list(_samples(choice, results))):
            raise ValueError(f"no stored result of {choice.family} has valid parameters")
        features, speeds = zip(*samples, strict=True)
        trees = min(max(self.problems, _FEWEST_TREES), _MOST_TREES)
        self._trees = HistGradientBoostingRegressor(
            max_iter=trees, max_features=0.3, early_stopping=False, random_state=0
        )
        with self._alone():
            self._trees.fit(features, speeds)

    def ranking(self, choice: "Choice[Any]") -> Ranking:
        """The best winners' neighbours join them, since no winner has met these very sizes."""
        if ranking := self._rankings.get(choice.key):
            return ranking
        ranking = self._predicted(choice, choice.winners)
        best = sorted(ranking, key=ranking.__getitem__)[-_WINNERS_VARIED:]
        near = (x for config in best for x in choice.neighbours(config) if x not in ranking)
        ranking |= self._predicted(choice, list(filter(choice.is_candidate, dict.fromkeys(near))))
        fastest_first = sorted(ranking.items(), key=lambda pair: -pair[1])
        return self._rankings.keep(choice.key, dict(fastest_first))

    def _predicted(self, choice: "Choice[Any]", configs: Sequence[Any]) -> Ranking:
        features = [_features(choice, choice.key, config) for config in configs]
        with self._alone():
            return dict(zip(configs, self._trees.predict(features) if configs else (), strict=True))


def fitted(choice: "Choice[Any]") -> Model | None:
    """None without scikit-learn, or if too few problems like this one were measured."""
    if len(choice.results.of_kind(choice.key.kind)) < _FEWEST_PROBLEMS:
        return None
    alike = [result for result in choice.kindred_results() if _fits(result, choice)]
    if len(alike) < _FEWEST_PROBLEMS or not importlib.util.find_spec("sklearn"):
        return None
    for index, (_, size) in enumerate(choice.key.sizes):
        seen = [result.key.sizes[index][1] for result in alike]
        if not min(seen) <= size * _REACH <= max(seen) * _REACH**2:
            return None
    models, kinds = _FITTED.setdefault(choice.results, {}), choice.kindred
    model = models.get(kinds)
    if kinds not in models or (model and len(alike) > _GROWTH_TO_REFIT * model.problems):
        try:
            models[kinds] = Model(choice, alike)
        except Exception as error:  # A broken or an old scikit-learn can raise anything.
            models[kinds] = None
            _warn_once(f"{type(error).__name__}: {error}")
    return models[kinds]


@cache
def _warn_once(reason: str) -> None:
    warnings.warn(
        f"fusedk cannot predict kernel parameters with scikit-learn: {reason}", stacklevel=1
    )


def _fits(result: Result, choice: "Choice[Any]") -> bool:
    """Another version of fusedk may have had other sizes or parameters."""
    parameters = result.timings[0][0]
    return (
        dict(result.key.sizes).keys() == choice.sizes.keys()
        and all(size for _, size in result.key.sizes)
        and parameters.keys() == vars(choice.default).keys()
    )


def _samples(
    choice: "Choice[Any]", results: Sequence[Result]
) -> Iterator[tuple[list[float], float]]:
    for result in results:
        best = result.timings[0][1]
        for parameters, time in result.timings:
            try:
                features = _features(choice, result.key, replace(choice.default, **parameters))
            except (ArithmeticError, LookupError, TypeError, ValueError):
                continue  # Or other values.
            yield features, min(max(best / time, _LEAST_SHARE), 1.0)


def _features(choice: "Choice[Any]", key: Key, config: Any) -> list[float]:
    sizes, kin = dict(key.sizes), choice.kindred.index(key.kind)
    parameters = [
        list(choice.values_of(name)).index(value) if isinstance(value, str) else value
        for name, value in vars(config).items()
    ]
    counts = (*sizes.values(), *parameters, *(kin == x for x in range(1, len(choice.kin))))
    traits = choice.traits({**sizes, **choice.kin[kin]}, config)
    return [*map(math.log1p, counts), *map(math.log, traits)]
