"""What Dynamo knows of a compilation and does not tell its backend."""

import logging
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import PurePath
from typing import Any
from unittest.mock import patch

from torch._guards import TracingContext

from fusedk.expert_loops import advice

_BREAK = re.compile(r"in user code at (?P<path>.*):(?P<line>\d+)\nGraph Break Reason: ")
_CAUSE = re.compile(r"(?:Graph Break Reason: )?(.+)\n  Explanation: (.+)")
_FIRST_SENTENCE = re.compile(r".+?(?<!e\.g)(?<!i\.e)\.(?= [A-Z])|.+")


@contextmanager
def graph_breaks() -> Iterator[list[dict[str, Any]]]:
    """Collect each place where Dynamo stops tracing.

    Only its log has them all: a break inside a loop, or before any op, ends no graph.
    """
    found: list[dict[str, Any]] = []
    log = logging.getLogger("torch._dynamo.symbolic_convert.__graph_breaks")
    is_wanted, handle = log.isEnabledFor, log.handle

    def collect(record: logging.LogRecord) -> None:
        entry = _parse(record.getMessage())
        if entry and entry not in found:
            found.append(entry)
        if is_wanted(record.levelno):
            handle(record)

    # A handler would not do: the program may have switched logging off.
    with patch.multiple(log, isEnabledFor=lambda _: True, handle=collect):
        yield found


def _parse(message: str) -> dict[str, Any] | None:
    if not (where := _BREAK.search(message)):
        return None
    reason = message[where.end() :].strip().partition("\n")[0]
    if (cause := _CAUSE.search(message)) and (detail := _FIRST_SENTENCE.match(cause[2])):
        reason = f"{cause[1].rstrip('.')}: {detail[0].strip()}"
    reason += advice(reason, where["path"], int(where["line"]))
    return {"reason": reason, "source": f"{PurePath(where['path']).name}:{where['line']}"}


def frame_owner() -> object:
    """The `self` of the function that is being compiled."""
    from torch._dynamo.symbolic_convert import InstructionTranslator  # Takes a second to import.

    return InstructionTranslator.current_tx().f_locals.get("self")


def guard_forward_mode() -> None:
    """Have the frame compiled again if it is called within another `forward_ad.dual_level`."""
    from torch._dynamo.guards import GuardBuilder, install_guard
    from torch._dynamo.source import GlobalStateSource

    if TracingContext.try_get():
        install_guard(GlobalStateSource().make_guard(GuardBuilder.DUAL_LEVEL))
