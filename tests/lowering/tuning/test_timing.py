"""Times from events that a GPU gives in the wrong order."""

import math
from itertools import cycle
from types import SimpleNamespace

import pytest
import torch

from fusedk.lowering.tuning import timing

REVERSED = RuntimeError("End event 2 was not recorded after start event 1")


def microseconds(monkeypatch, *readings):
    """Each run has its own readings, in milliseconds, which its events give in turn."""
    events = []

    class Event:
        def __init__(self, enable_timing):
            events.append(self)

        record = query = lambda _: False

        def elapsed_time(self, end):
            if isinstance(end.reading, Exception):
                raise end.reading
            return end.reading

    class Run:
        launch_count, rewind = 1, list

        def __init__(self, own):
            self.own = cycle(own)

        def __call__(self):
            events[-1].reading = next(self.own)

    gpu = SimpleNamespace(Event=Event, synchronize=lambda: None)
    monkeypatch.setattr(torch, "get_device_module", lambda _: gpu)
    monkeypatch.setattr(timing, "_FILLER_BYTES", 4)
    return timing.microseconds(list(map(Run, readings)), torch.device("cpu"))


@pytest.mark.parametrize("wrong", [REVERSED, -0.5, 0.0], ids=["refused", "negative", "equal"])
def test_reversed_events_are_left_out(monkeypatch, wrong):
    times = microseconds(monkeypatch, [1.0], [wrong, 2.0], [wrong, wrong, 1.125], [wrong])
    assert times == [1000, 2000, 1125, math.inf]
    assert microseconds(monkeypatch, [wrong]) == [math.inf]


def test_other_errors_are_not_hidden(monkeypatch):
    with pytest.raises(RuntimeError, match="illegal address"):
        microseconds(monkeypatch, [RuntimeError("illegal address")])
