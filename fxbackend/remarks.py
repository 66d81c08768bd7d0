"""What fusedk decides outside any graph, for the log and for the report that is being made."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import torch

from fusedk.report.wording import printable

log = logging.getLogger("fusedk")
_COLLECTED: ContextVar[list[str] | None] = ContextVar("fusedk_remarks", default=None)


def remark(text: str) -> None:
    log.info("%s", printable(text))
    if (collected := _COLLECTED.get()) is not None and text not in collected:
        collected.append(text)


def run_while_tracing(make_remarks: Callable[[], None]) -> Callable[[], None]:
    """Dynamo then calls the function where it would trace it, as under `explain`."""
    torch.compiler.assume_constant_result(make_remarks)
    return make_remarks


@contextmanager
def collected_remarks() -> Iterator[list[str]]:
    collected: list[str] = []
    token = _COLLECTED.set(collected)
    try:
        yield collected
    finally:
        _COLLECTED.reset(token)
