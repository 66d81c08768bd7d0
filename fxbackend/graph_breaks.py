"""The graph breaks of a compilation, which Dynamo does not tell its backend."""

import logging
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import PurePath
from typing import Any
from unittest.mock import patch

from fusedk.expert_loops import advice
from fusedk.lowering.torch_internals import GRAPH_BREAK_LOGGER

_BREAK = re.compile(r"in user code at (?P<path>.*):(?P<line>\d+)\nGraph Break Reason: ")
_CAUSE = re.compile(r"(?:Graph Break Reason: )?(.+)\n  Explanation: (.+)")
_FIRST_SENTENCE = re.compile(r".+?(?<!e\.g)(?<!i\.e)\.(?= [A-Z])|.+")


@contextmanager
def graph_breaks() -> Iterator[list[dict[str, Any]]]:
    """Collect each place where Dynamo stops tracing.

    Only its log has them all: a break inside a loop, or before any op, ends no graph.
    """
    found: list[dict[str, Any]] = []
    log = logging.getLogger(GRAPH_BREAK_LOGGER)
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
