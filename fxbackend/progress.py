"""Saying on a terminal what a long compilation is doing."""

import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from threading import Timer
from typing import Any

from fusedk.lowering.torch_internals import backend_being_traced_for, watch_tracing
from fusedk.report.wording import printable

PATIENCE_SECONDS = 3.0
_activities: list[str] = []  # Those that are under way. The innermost is shown.
_tracing = ExitStack()


@contextmanager
def shown_if_slow(activity: str, quiet_seconds: float | None = None) -> Iterator[None]:
    """A spinner on standard error, if that is a terminal. It leaves no trace."""
    is_outermost = not _activities
    _activities.append(printable(activity))
    with ExitStack() as ending:
        ending.callback(_activities.remove, printable(activity))
        if is_outermost and _has_terminal():
            display = _spinner()
            wait = PATIENCE_SECONDS if quiet_seconds is None else quiet_seconds
            timer = Timer(wait, display.start, [True])
            timer.start()
            for action in (display.stop, timer.join, timer.cancel):
                ending.callback(action)
        yield


def show_tracing() -> None:
    """Most of a first call passes in Dynamo, before any backend is called."""
    if _has_terminal():
        watch_tracing(_begin_tracing, _end_tracing)


def _begin_tracing(_: object) -> None:
    if getattr(backend_being_traced_for(), "__module__", None) == "fusedk.backend":
        _tracing.enter_context(shown_if_slow("Dynamo is tracing a graph for fusedk"))


def _end_tracing(_: object) -> None:
    _tracing.close()


def _has_terminal() -> bool:
    return sys.stderr is not None and sys.stderr.isatty()


def _spinner() -> Any:
    from rich.console import Console  # Only a terminal needs these.
    from rich.live import Live
    from rich.spinner import Spinner
    from rich.text import Text

    spinner, start = Spinner("dots"), time.monotonic()

    def frame() -> Spinner:
        spinner.update(text=Text(f"{_activities[-1]} ({time.monotonic() - start:.0f} s)"))
        return spinner

    console = Console(stderr=True)
    return Live(console=console, get_renderable=frame, transient=True, redirect_stdout=False)
