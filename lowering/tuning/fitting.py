"""Fitting the predictor to measured results. Nothing else needs scikit-learn."""

import importlib.util
import warnings
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cache
from typing import Any

import numpy as np

from fusedk.lowering.configs import predictor
from fusedk.lowering.configs.choice import Choice
from fusedk.lowering.configs.results import Result, Results
from fusedk.lowering.configs.trees import LEAF, Trees
from fusedk.lowering.runtime.controls import CONTROLS

_FEWEST_TREES, _MOST_TREES = 200, 600
_GROWTH_TO_REFIT = 1.25
_LEAST_SHARE = 0.6  # How much slower the hopeless are is not worth learning.
_SAMPLES_CHECKED, _MOST_EXPORT_ERROR = 256, 1e-6


def refit(tuned: Iterable[Choice[Any]], only_if_outgrown: bool) -> None:
    """Store new trees for the kinds of those problems that now have a result.

    A fit takes seconds, so a quick search leaves trees alone until they are `outgrown`.
    """
    measured = (x for x in tuned if x.key in x.results.of_kind(x.key.kind))
    for choice in {(x.family, x.related_kinds): x for x in measured}.values():
        results = lessons(choice, choice.results)
        if len(results) < predictor.FEWEST_PROBLEMS or not importlib.util.find_spec("sklearn"):
            continue
        model = predictor.stored_model(choice) if only_if_outgrown else None
        if model and len(results) <= _GROWTH_TO_REFIT * model.trees.problems:
            continue
        try:
            trees = fit(choice, results)
        except Exception as error:  # A broken or an old scikit-learn can raise anything.
            _warn_once(f"{type(error).__name__}: {error}")
        else:
            predictor.store(choice, trees)
            CONTROLS.forget_plans()


def lessons(choice: Choice[Any], results: Results) -> list[Result]:
    """The results of related problems. Another version may have had other sizes or parameters."""
    return [
        result
        for kind in choice.related_kinds
        for result in results.of_kind(kind).values()
        if dict(result.key.sizes).keys() == choice.sizes.keys()
        and all(size for _, size in result.key.sizes)
        and result.timings[0][0].keys() == vars(choice.default).keys()
    ]


def samples(choice: Choice[Any], results: Sequence[Result]) -> Iterator[tuple[list[float], float]]:
    """The features of each timed configuration, and its share of the best speed."""
    for result in results:
        best = result.timings[0][1]
        for parameters, time in result.timings:
            try:
                config = replace(choice.default, **parameters)
                features = predictor.features(choice, result.key, config)
            except (ArithmeticError, LookupError, TypeError, ValueError):
                continue  # Another version may have had other values.
            yield features, min(max(best / time, _LEAST_SHARE), 1.0)


def fit(choice: Choice[Any], results: Sequence[Result]) -> Trees:
    from sklearn.ensemble import HistGradientBoostingRegressor  # Takes a second to import.
    from threadpoolctl import threadpool_limits

    if not (taught := list(samples(choice, results))):
        raise ValueError(f"no stored result of {choice.family} has valid parameters")
    features, speeds = zip(*taught, strict=True)
    count = min(max(len(results), _FEWEST_TREES), _MOST_TREES)
    regressor = HistGradientBoostingRegressor(
        max_iter=count, max_features=0.3, early_stopping=False, random_state=0
    )
    checked = features[:: len(features) // _SAMPLES_CHECKED + 1]
    # The work is too small to share, and OpenMP's threads would wait for busy cores.
    with threadpool_limits(limits=1, user_api="openmp"):
        expected = regressor.fit(features, speeds).predict(checked)
    trees = _exported(regressor, results)
    if not np.allclose(trees.predict(checked), expected, rtol=0, atol=_MOST_EXPORT_ERROR):
        raise ValueError("this version lays its trees out in an unknown way")
    return trees


def _exported(regressor: Any, results: Sequence[Result]) -> Trees:
    """scikit-learn has no public view of these trees, so the caller checks what they predict."""
    fitted = [tree.nodes for (tree,) in regressor._predictors]
    shape = len(fitted), max(map(len, fitted))
    numbers, right = np.zeros(shape), np.zeros(shape, np.uint8)
    tested = np.full(shape, LEAF, np.int16)
    for row, nodes in enumerate(fitted):
        used, is_leaf = np.s_[row, : len(nodes)], nodes["is_leaf"].astype(bool)
        # Rounded leaves pack smaller. A rounded threshold could send a sample the other way.
        numbers[used] = np.where(is_leaf, nodes["value"].astype(np.float32), nodes["num_threshold"])
        tested[used] = np.where(is_leaf, LEAF, nodes["feature_idx"])
        right[used] = nodes["right"]
    sizes = [dict(result.key.sizes) for result in results]
    ranges = {
        name: [extreme(x[name] for x in sizes) for extreme in (min, max)] for name in sizes[0]
    }
    features, baseline = regressor.n_features_in_, regressor._baseline_prediction.item()
    return Trees(len(results), ranges, features, baseline, numbers, tested, right)


@cache
def _warn_once(reason: str) -> None:
    warnings.warn(f"fusedk cannot fit its predictor with scikit-learn: {reason}", stacklevel=1)
