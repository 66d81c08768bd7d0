"""When calls are tuned before they run, and with what effort."""

import math
import os
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any

import torch

from fusedk.lowering.configs.choice import Origin
from fusedk.lowering.configs.results import Key, Parameters
from fusedk.lowering.ops.checks import expect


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


# By thread, or by minus the number of a backward pass. Empty nearly always.
SESSIONS: dict[int, Session] = {}
_SECONDS_AT_COMPILE_TIME = "1"


def compile_time_session() -> Session:
    seconds: Any = os.environ.get("FUSEDK_TUNE_SECONDS") or _SECONDS_AT_COMPILE_TIME
    with suppress(ValueError):
        seconds = float(seconds)
    expect(isinstance(seconds, float), f"FUSEDK_TUNE_SECONDS is {seconds!r}, expected a number")
    return Session(seconds, keeps_measured=True, probes=True)


def current_session() -> Session | None:
    return SESSIONS.get(threading.get_ident()) or SESSIONS.get(_backward_pass())


def _backward_pass() -> int:
    return -2 - torch._C._current_graph_task_id()  # Outside one, the number is -1.


@contextmanager
def tuning(session: Session) -> Iterator[Session]:
    """Tune this thread's calls. An enclosing session goes on instead."""
    thread = threading.get_ident()
    try:
        yield SESSIONS.setdefault(thread, session)
    finally:
        if SESSIONS[thread] is session:
            del SESSIONS[thread]


def tune_backward_pass(session: Session) -> None:
    """Tune the rest of the backward pass that is running, on whichever threads it runs."""
    number = _backward_pass()
    SESSIONS[number] = session

    def end() -> None:
        SESSIONS.pop(number, None)

    torch.autograd.Variable._execution_engine.queue_callback(end)
