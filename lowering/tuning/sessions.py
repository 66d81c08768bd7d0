"""The effort that goes into tuning calls, and what it has found."""

import math
import os
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from fusedk.lowering.checks import expect
from fusedk.lowering.configs.choice import Origin
from fusedk.lowering.configs.results import Key, Parameters


@dataclass(frozen=True)
class Finding:
    """What the search of one problem changed."""

    family: str
    kind: str
    sizes: Mapping[str, int]
    origin: Origin  # Of the parameters before.
    before: Parameters
    after: Parameters
    microseconds_before: float
    microseconds_after: float
    tried: int


@dataclass
class Session:
    seconds: float  # For each problem.
    keeps_measured: bool = False  # And searches only new problems.
    probes: bool = False  # A search ends early if its first generation shows no clear gain.
    stores: bool = True
    findings: list[Finding] = field(default_factory=list)
    met: set[Key] = field(default_factory=set)

    def __post_init__(self) -> None:
        valid = type(self.seconds) in (int, float) and 0 <= self.seconds < math.inf
        expect(valid, f"the time for tuning is {self.seconds!r}, expected 0 or more seconds")

    def tune(self, *call: Any) -> None:
        from fusedk.lowering.tuning.tuner import tune  # Few processes need it.

        tune(self, *call)


_SECONDS_AT_COMPILE_TIME = "1"


def compile_time_session() -> Session:
    seconds: Any = os.environ.get("FUSEDK_TUNE_SECONDS") or _SECONDS_AT_COMPILE_TIME
    with suppress(ValueError):
        seconds = float(seconds)
    expect(isinstance(seconds, float), f"FUSEDK_TUNE_SECONDS is {seconds!r}, expected a number")
    return Session(seconds, keeps_measured=True, probes=True)
