"""What fusedk decides outside any graph, for the log and for the report that is being made."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from fusedk.report.wording import printable

log = logging.getLogger("fusedk")
_COLLECTED: ContextVar[list[str] | None] = ContextVar("fusedk_remarks", default=None)


def remark(text: str) -> None:
    log.info("%s", printable(text))
    if (collected := _COLLECTED.get()) is not None and text not in collected:
        collected.append(text)


@contextmanager
def collected_remarks() -> Iterator[list[str]]:
    collected: list[str] = []
    token = _COLLECTED.set(collected)
    try:
        yield collected
    finally:
        _COLLECTED.reset(token)
