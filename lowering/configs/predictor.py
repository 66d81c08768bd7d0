"""Stored trees, from sizes and a configuration to its share of the best speed at those sizes."""

import hashlib
import math
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any
from weakref import WeakKeyDictionary

from fusedk.lowering.configs.results import Key, Results
from fusedk.lowering.configs.trees import Trees, read_trees
from fusedk.lowering.memo import Memo
from fusedk.lowering.runtime.disk_cache import newest_copy, publish

if TYPE_CHECKING:
    from fusedk.lowering.configs.choice import Choice

FEWEST_PROBLEMS = 24
_REACH = 2  # Trees cannot extrapolate, so they only speak for sizes this close to those seen.
_WINNERS_VARIED = 4
_RANKINGS_KEPT = 256
Ranking = dict[Any, float]  # Configurations with their predicted speeds.
_LOADED: WeakKeyDictionary[Results, dict[str, "Model | None"]] = WeakKeyDictionary()


class Model:
    def __init__(self, trees: Trees) -> None:
        self.trees = trees
        self._rankings: Memo[Key, Ranking] = Memo(_RANKINGS_KEPT)

    def reaches(self, choice: "Choice[Any]") -> bool:
        return all(
            least <= choice.sizes[name] * _REACH <= most * _REACH**2
            for name, (least, most) in self.trees.ranges.items()
        )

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
        samples = [features(choice, choice.key, config) for config in configs]
        return dict(zip(configs, self.trees.predict(samples), strict=True))


def ranking(choice: "Choice[Any]") -> Ranking:
    """Empty without stored trees, or if too few problems like this one were measured."""
    if len(choice.results.of_kind(choice.key.kind)) < FEWEST_PROBLEMS:
        return {}
    model = stored_model(choice)
    return model.ranking(choice) if model and model.reaches(choice) else {}


def stored_model(choice: "Choice[Any]") -> Model | None:
    """The user's, or else the shipped one."""
    if not all(choice.sizes.values()):  # An empty problem has no features.
        return None
    models, name = _LOADED.setdefault(choice.results, {}), _name(choice)
    if name not in models:
        found = (_read(newest_copy(x), choice) for x in reversed(files(choice, choice.results)))
        models[name] = next(filter(None, found), None)
    return models[name]


def store(choice: "Choice[Any]", trees: Trees) -> None:
    _LOADED.setdefault(choice.results, {})[_name(choice)] = Model(trees)
    publish(files(choice, choice.results)[-1], trees.as_bytes())


def files(choice: "Choice[Any]", results: Results) -> list[Path]:
    """One in each folder of the results. None ends in `.json`, which would be read as results.

    Trees that also learnt from the shipped results have their own name, to be ignored with those.
    """
    first, *later = results.folders
    name = _name(choice)
    return [first / f"{name}.trees", *(folder / f"{name}-with-shipped.trees" for folder in later)]


def features(choice: "Choice[Any]", key: Key, config: Any) -> list[float]:
    """A configuration's features at the sizes of `key`, whose kind is one of `related_kinds`."""
    sizes, related = dict(key.sizes), choice.related_kinds.index(key.kind)
    parameters = [
        list(choice.values_of(name)).index(value) if isinstance(value, str) else value
        for name, value in vars(config).items()
    ]
    counts = (*sizes.values(), *parameters, *(related == x for x in range(1, len(choice.related))))
    traits = choice.traits({**sizes, **choice.related[related]}, config)
    return [*map(math.log1p, counts), *map(math.log, traits)]


def _name(choice: "Choice[Any]") -> str:
    """A version of fusedk with other sizes or parameters looks for another file."""
    subject = choice.related_kinds, sorted(choice.sizes), list(vars(choice.default))
    return hashlib.sha256(repr(subject).encode()).hexdigest()[:32]


def _read(path: Path, choice: "Choice[Any]") -> Model | None:
    count = len(features(choice, choice.key, choice.default))
    try:
        trees = read_trees(path)
        if trees.features != count or trees.ranges.keys() != choice.sizes.keys():
            raise ValueError("it was fitted on other features")
        return Model(trees)
    except (FileNotFoundError, NotADirectoryError):
        pass
    except (OSError, ValueError) as error:
        warnings.warn(f"fusedk ignores the predictor in {str(path)!r}: {error}", stacklevel=1)
    return None
