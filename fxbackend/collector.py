"""Keeping Python's garbage collector out of a start."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def collector_paused() -> Iterator[None]:
    """Imports make many objects that all live on, and each full collection walks all of torch's."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if not gc.get_freeze_count():
            # They join the oldest generation unseen, or a full collection would follow at once.
            gc.freeze()
            gc.unfreeze()
        if was_enabled:
            gc.enable()
