"""The threads and backward passes whose calls are tuned before they run."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Protocol, TypeVar, cast

from fusedk.lowering.torch_internals import after_backward_pass, backward_pass_number


class Session(Protocol):
    def tune(self, *call: Any) -> None:
        """Search the problems of a call that is about to run."""


S = TypeVar("S", bound=Session)
# By thread, or by minus the number of a backward pass. Empty nearly always.
SESSIONS: dict[int, Session] = {}


def current_session() -> Session | None:
    return SESSIONS.get(threading.get_ident()) or SESSIONS.get(_backward_pass())


def _backward_pass() -> int:
    return -2 - backward_pass_number()  # Outside one, the number is -1.


@contextmanager
def tuning(session: S) -> Iterator[S]:
    """Tune this thread's calls. An enclosing session goes on instead."""
    thread = threading.get_ident()
    try:
        yield cast(S, SESSIONS.setdefault(thread, session))
    finally:
        if SESSIONS[thread] is session:
            del SESSIONS[thread]


def tune_backward_pass(session: Session) -> None:
    """Tune the rest of the backward pass that is running, on whichever threads it runs."""
    number = _backward_pass()
    SESSIONS[number] = session

    def end() -> None:
        SESSIONS.pop(number, None)

    after_backward_pass(end)
