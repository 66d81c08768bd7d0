"""The backend's options."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from fusedk.lowering.ops.checks import expect, expect_choice
from fusedk.lowering.ops.policy import POLICIES, Policy, default_policy

_CHOICES = {
    "mode": ("default", "reduce-overhead", "max-autotune", "max-autotune-no-cudagraphs"),
    "kernels": POLICIES,
    "remainder": ("inductor", "aten"),
}


@dataclass(frozen=True)
class Options:
    mode: str = "default"
    kernels: Policy = field(default_factory=default_policy)
    remainder: str = "inductor"

    @staticmethod
    def parse(given: Mapping[str, Any]) -> "Options":
        for name, value in given.items():
            expect(name in _CHOICES, f"fusedk has no option {name!r}; it has {list(_CHOICES)}")
            expect_choice(f"fusedk's option {name}", value, _CHOICES[name])
        options = Options(**given)
        expect(
            options.remainder == "inductor" or options.mode == "default",
            f"the mode {options.mode!r} is Inductor's work, so it needs the remainder 'inductor'",
        )
        return options
