"""What a kernel family declares of a problem, and how its configuration is then chosen."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Generic, Literal, TypeVar

import torch

from fusedk.lowering.checks import expect
from fusedk.lowering.configs import predictor
from fusedk.lowering.configs.results import Key, Parameters, Result, Results, results_for
from fusedk.lowering.runtime.platform import Device

Family = Literal[
    "attention",
    "attention gradients",
    "contest",
    "decode attention",
    "elementwise 1-D",
    "elementwise 2-D",
    "few columns",
    "few rows",
    "gemm",
    "indexer",
    "norm",
    "pre-norm product",
    "product",
    "reduce 1-D",
    "reduce columns",
    "reduce rows",
    "skinny gemm",
]
Origin = Literal["forced", "measured", "predicted", "heuristic"]
Space = Mapping[str, Sequence[Any]]  # The values worth trying for each parameter, in order.
Rules = Iterator[tuple[bool, str]]  # Conditions, each with what to say if it does not hold.
MOST_WORKSPACE_BYTES = 2**28  # That a tuned configuration may ask for.
# A smaller gain is within the noise of a prediction or of one measurement.
LEAST_GAIN = 1.03
C = TypeVar("C", bound=Any)  # A frozen dataclass of integers, flags and words.


@dataclass(eq=False)
class Choice(Generic[C]):
    """One problem of a family on one device. `default` is what its rules of thumb choose."""

    family: Family
    kind: Mapping[str, Any]
    sizes: Mapping[str, int]
    device: Device
    default: C
    space: Space
    rules: Callable[[C], Rules] = lambda _: iter(())
    # Keeps a search from valid configurations that cannot win.
    is_sensible: Callable[[C], bool] = lambda _: True
    # Good places to start a search, the likeliest first.
    hints: Callable[[], Iterable[C]] = tuple
    # Positive numbers that tell a predictor about a configuration, from sizes and one of `related`.
    traits: Callable[[Mapping[str, Any], C], Iterable[float]] = lambda *_: ()
    # Changes to `kind` that give similar problems. One predictor learns from all.
    related: Sequence[Mapping[str, Any]] = ({},)

    @cached_property
    def key(self) -> Key:
        return Key(self.family, in_words(self.kind), tuple(sorted(self.sizes.items())))

    @cached_property
    def related_kinds(self) -> tuple[str, ...]:
        """The kinds that share a predictor with this one."""
        return tuple(in_words({**self.kind, **change}) for change in self.related)

    @property
    def config(self) -> C:
        return self.decision[0]

    @cached_property
    def decision(self) -> tuple[C, Origin]:
        forced = dict(self.device.forced)
        if forced and self.key in forced:  # A candidate that is being tried.
            return replace(self.default, **dict(forced[self.key])), "forced"
        config, origin = self._tuned() if self.device.name else (self.default, "heuristic")
        if self.family in forced:
            return self._forced(config, dict(forced[self.family])), "forced"
        return config, origin

    @property
    def is_settled(self) -> bool:
        """Whether its configuration is forced or has been measured."""
        measured = self.device.name and self.key in self.results.of_kind(self.key.kind)
        return bool(measured) or not {self.key, self.family}.isdisjoint(dict(self.device.forced))

    def reason(self, config: C) -> str | None:
        """Why it cannot run."""
        return next((reason for holds, reason in self.rules(config) if not holds), None)

    def is_candidate(self, config: C) -> bool:
        return config == self.default or (self.reason(config) is None and self.is_sensible(config))

    def values_of(self, name: str) -> Sequence[Any]:
        """The space's, and those that the rules of thumb have worked out for this problem."""
        return self._values.get(name, ())

    def steps_from(self, config: C, name: str) -> list[Any]:
        """The parameter's next smaller and next larger value."""
        values = list(self.values_of(name))
        place = values.index(getattr(config, name))
        return [*values[max(place - 1, 0) : place], *values[place + 1 : place + 2]]

    def neighbours(self, config: C) -> Iterator[C]:
        for name in self.space:
            yield from (replace(config, **{name: x}) for x in self.steps_from(config, name))

    def promising(self) -> list[C]:
        """The likeliest first, if that can be predicted."""
        return list(self._predictions) or self.winners

    @cached_property
    def results(self) -> Results:
        return results_for(self.device, self.family)

    def related_results(self) -> Iterator[Result]:
        return (x for kind in self.related_kinds for x in self.results.of_kind(kind).values())

    @cached_property
    def _values(self) -> Space:
        suggested, values = [self.default, *self.hints()], {}
        for name in vars(self.default):
            listed = self.space.get(name, ())
            others = {getattr(config, name) for config in suggested}.difference(listed)
            values[name] = sorted([*listed, *others]) if others else listed
        return values

    def _tuned(self) -> tuple[C, Origin]:
        measured = self.results.of_kind(self.key.kind).get(self.key)
        for parameters, _ in measured.timings if measured else ():
            config = self._adapted(parameters)
            if vars(config) == parameters and self.is_candidate(config):
                return config, "measured"
        # Each of a predictor's many favourites would be compiled for a few lengths.
        if not self.device.tokens_vary and (speeds := self._predictions):
            best = next(iter(speeds))
            is_clear = speeds[best] > LEAST_GAIN * speeds[self.default]
            return (best if is_clear else self.default), "predicted"
        return self.default, "heuristic"

    @cached_property
    def winners(self) -> list[C]:
        """The rules of thumb, and what has won at other sizes and suits this problem."""
        distinct = dict.fromkeys(tuple(x.timings[0][0].items()) for x in self.related_results())
        winners = (self._adapted(dict(pairs)) for pairs in distinct)
        return list(
            filter(self.is_candidate, dict.fromkeys([self.default, *self.hints(), *winners]))
        )

    @cached_property
    def _predictions(self) -> predictor.Ranking:
        return predictor.ranking(self)

    def _adapted(self, parameters: Parameters) -> C:
        """The default, with those of the parameters that this problem's space has."""
        return replace(self.default, **{k: v for k, v in parameters.items() if self._has(k, v)})

    def _has(self, name: str, value: Any) -> bool:
        return type(value) is type(vars(self.default).get(name)) and value in self.values_of(name)

    def _forced(self, config: C, parameters: Parameters) -> C:
        for name, value in parameters.items():
            names = list(vars(config))
            expect(name in names, f"{self.family} has no parameter {name!r}; it has {names}")
            values = list(self.values_of(name))
            expect(self._has(name, value), f"{name} is {value!r}, and {self.key} takes {values}")
        config = replace(config, **parameters)
        reason = self.reason(config)
        expect(reason is None, f"{self.key} cannot run as {config}: {reason}")
        return config


def in_words(kind: Mapping[str, Any]) -> str:
    return ", ".join(_phrase(name, value) for name, value in kind.items() if value)


def _phrase(name: str, value: Any) -> str:
    if isinstance(value, torch.dtype):  # The two 16-bit formats are equally fast.
        value = f"{8 * value.itemsize}-bit"
    return name if value is True else f"{name} {value}"


def powers_of_two(least: int, most: int) -> tuple[int, ...]:
    return tuple(least << shift for shift in range((most // least).bit_length()))
