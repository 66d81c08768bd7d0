"""The backend's options. docs/options.md describes them."""

import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, fields
from difflib import get_close_matches
from typing import Any, Literal, get_args

from fusedk.lowering.checks import expect, expect_choice
from fusedk.lowering.ops.policy import POLICIES, Policy, default_policy
from fusedk.lowering.passes import DROPOUT
from fusedk.lowering.torch_internals import (
    falls_back_random,
    inductor_modes,
    inductor_option_names,
    inductor_settings,
)
from fusedk.registry import pattern_names

Mode = Literal["default", "reduce-overhead", "max-autotune", "max-autotune-no-cudagraphs"]
Precision = Literal["default", "fp8"]
Strictness = bool | Literal["misses"]

_CHOICES = {
    "kernels": POLICIES,
    "precision": get_args(Precision),
    "remainder": ("inductor", "aten"),
    "strict": (False, True, "misses"),
}
_OF_TORCH_COMPILE = ("guard_filter_fn", "use_aoti")  # It takes these out before a backend runs.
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


def _check_is_inductors(name: object, ours: list[str]) -> None:
    theirs, spelt = inductor_option_names(), str(name).replace("-", "_")
    if spelt not in theirs:
        hint = "".join(f". Did you mean {x!r}?" for x in get_close_matches(spelt, ours + theirs, 1))
        raise ValueError(f"fusedk has no option {name!r}; it has {ours}, and Inductor's{hint}")


@dataclass(frozen=True)
class Options:
    """The backend's options. Torch's compile caches key on the repr, so `disable` is sorted."""

    mode: Mode = "default"
    kernels: Policy = field(default_factory=default_policy)
    precision: Precision = "default"
    remainder: str = "inductor"
    disable: tuple[str, ...] = ()
    strict: Strictness = field(default_factory=_default_strictness)
    # Its own options. It keys its caches on them itself, and knows how to for a custom pass.
    inductor: Mapping[str, Any] = field(default_factory=dict, repr=False)

    @staticmethod
    def parse(given: Mapping[str, Any]) -> "Options":
        known = [option.name for option in fields(Options) if option.name != "inductor"]
        ours = {name: value for name, value in given.items() if name in known}
        theirs = {name: x for name, x in given.items() if name not in (*known, *_OF_TORCH_COMPILE)}
        for name in theirs:
            _check_is_inductors(name, known)
        for name in ours.keys() & _CHOICES:
            expect_choice(f"fusedk's option {name}", ours[name], _CHOICES[name])
        if ours.get("mode", "default") not in get_args(Mode):
            expect_choice("fusedk's option mode", ours["mode"], inductor_modes())
        # The variable adds to the option, so that any program can be bisected from outside.
        disabled = _patterns_in("fusedk's option disable", given.get("disable", ()))
        disabled |= _patterns_in("FUSEDK_DISABLE", os.environ.get("FUSEDK_DISABLE", ""))
        settings = inductor_settings(theirs) if theirs else {}
        if ours.get("remainder") == "aten" or settings.get("fallback_random", falls_back_random()):
            disabled.add(DROPOUT)  # These two promise eager's random numbers.
        ours |= {"disable": tuple(sorted(disabled)), "inductor": settings}
        options = Options(**ours)
        expect(
            options.remainder == "inductor" or options.mode == "default",
            f"the mode {options.mode!r} is Inductor's work, so it needs the remainder 'inductor'",
        )
        expect(
            options.remainder == "inductor" or not theirs,
            f"the options {list(theirs)} are Inductor's, so they need the remainder 'inductor'",
        )
        return options
