"""A random forest, from sizes and a configuration to its share of the best speed at those sizes."""

import importlib.util
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any
from weakref import WeakKeyDictionary

from fusedk.lowering.tuning.results import Result, Results

if TYPE_CHECKING:
    from fusedk.lowering.tuning.choice import Choice

_FEWEST_PROBLEMS = 24
_REACH = 2  # A forest cannot extrapolate, so it only speaks for sizes this close to those it saw.
_GROWTH_TO_REFIT = 1.25
_FITTED: WeakKeyDictionary[Results, dict[str, "Forest"]] = WeakKeyDictionary()


class Forest:
    def __init__(self, choice: "Choice[Any]", results: Sequence[Result]) -> None:
        from sklearn.ensemble import ExtraTreesRegressor  # Takes a second to import.

        self.problems = len(results)
        features, speeds = zip(*_samples(choice, results), strict=True)
        self._trees = ExtraTreesRegressor(32, min_samples_leaf=2, max_features=0.5, random_state=0)
        self._trees.fit(features, speeds)

    def ranked(self, choice: "Choice[Any]", configs: Sequence[Any]) -> list[tuple[Any, float]]:
        """Each with its predicted speed, the fastest first."""
        speeds = self._trees.predict([_features(choice, choice.sizes, x) for x in configs])
        return sorted(zip(configs, speeds, strict=True), key=lambda pair: -pair[1])


def fitted(choice: "Choice[Any]") -> Forest | None:
    """None without scikit-learn, or if too few problems like this one were measured."""
    of_kind = choice.results.of_kind(choice.key.kind)
    if len(of_kind) < _FEWEST_PROBLEMS:
        return None
    alike = [result for result in of_kind.values() if _fits(result, choice)]
    if len(alike) < _FEWEST_PROBLEMS or not importlib.util.find_spec("sklearn"):
        return None
    for index, (_, size) in enumerate(choice.key.sizes):
        seen = [result.key.sizes[index][1] for result in alike]
        if not min(seen) <= size * _REACH <= max(seen) * _REACH**2:
            return None
    forests, kind = _FITTED.setdefault(choice.results, {}), choice.key.kind
    if kind not in forests or len(alike) > _GROWTH_TO_REFIT * forests[kind].problems:
        forests[kind] = Forest(choice, alike)
    return forests[kind]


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
        sizes, best = dict(result.key.sizes), result.timings[0][1]
        for parameters, time in result.timings:
            try:
                features = _features(choice, sizes, replace(choice.default, **parameters))
            except (ArithmeticError, LookupError, TypeError, ValueError):
                continue  # Or other values.
            yield features, best / time


def _features(choice: "Choice[Any]", sizes: Mapping[str, int], config: Any) -> list[float]:
    parameters = [
        list(choice.values_of(name)).index(value) if isinstance(value, str) else value
        for name, value in vars(config).items()
    ]
    counts = (*(sizes[name] for name in sorted(sizes)), *parameters)
    return [*map(math.log1p, counts), *map(math.log, choice.traits(sizes, config))]
