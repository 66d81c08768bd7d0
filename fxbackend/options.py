"""The backend's options. docs/options.md describes them."""

import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, fields
from typing import Any, Literal, get_args

from fusedk.lowering.checks import expect, expect_choice
from fusedk.lowering.ops.policy import POLICIES, Policy, default_policy
from fusedk.registry import pattern_names

Mode = Literal["default", "reduce-overhead", "max-autotune", "max-autotune-no-cudagraphs"]
Precision = Literal["default", "fp8"]
Strictness = bool | Literal["misses"]

_CHOICES = {
    "mode": get_args(Mode),
    "kernels": POLICIES,
    "precision": get_args(Precision),
    "remainder": ("inductor", "aten"),
    "strict": (False, True, "misses"),
}
_STRICTNESS: dict[str, Strictness] = {"0": False, "1": True, "misses": "misses"}


def _default_strictness() -> Strictness:
    word = os.environ.get("FUSEDK_STRICT") or "0"
    expect_choice("FUSEDK_STRICT", word, _STRICTNESS)
    return _STRICTNESS[word]


def _patterns_in(origin: str, given: Any) -> set[str]:
    """The patterns in a collection of names, or in one string of them."""
    expect(isinstance(given, Iterable), f"{origin} is {given!r}, expected names of patterns")
    names = given.replace(",", " ").split() if isinstance(given, str) else list(given)
    known = pattern_names()
    for name in names:
        expect(name in (*known, "all"), f"{origin} names {name!r}; the patterns are {known}")
    return set(known if "all" in names else names)


@dataclass(frozen=True)
class Options:
    """The backend's options. Torch's compile caches key on the repr, so `disable` is sorted."""

    mode: Mode = "default"
    kernels: Policy = field(default_factory=default_policy)
    precision: Precision = "default"
    remainder: str = "inductor"
    disable: tuple[str, ...] = ()
    strict: Strictness = field(default_factory=_default_strictness)

    @staticmethod
    def parse(given: Mapping[str, Any]) -> "Options":
        known = [option.name for option in fields(Options)]
        for name, value in given.items():
            expect(name in known, f"fusedk has no option {name!r}; it has {known}")
            if name in _CHOICES:
                expect_choice(f"fusedk's option {name}", value, _CHOICES[name])
        # The variable adds to the option, so that any program can be bisected from outside.
        disabled = _patterns_in("fusedk's option disable", given.get("disable", ()))
        disabled |= _patterns_in("FUSEDK_DISABLE", os.environ.get("FUSEDK_DISABLE", ""))
        options = Options(**{**given, "disable": tuple(sorted(disabled))})
        expect(
            options.remainder == "inductor" or options.mode == "default",
            f"the mode {options.mode!r} is Inductor's work, so it needs the remainder 'inductor'",
        )
        return options
