"""Timing launches on a GPU, each from a cold cache."""

import math
import statistics
from collections.abc import Sequence
from typing import Protocol

import torch

# Reading it empties any GPU's cache, and lasts while the host queues so many launches.
_FILLER_BYTES, _LAUNCHES_QUEUED = 2**28, 16
_LEADS = (1, 8, 32)  # How often it is read, in each attempt to stay ahead of the GPU.
_MOST_ROUNDS, _MICROSECONDS_EACH = 11, 10_000
_FEWEST_ROUNDS = 3
_HOPELESS = 1.2  # A run that is this much slower than the best is not repeated.


class Timed(Protocol):
    launch_count: int

    def rewind(self) -> None: ...

    def __call__(self) -> None: ...


def microseconds(runs: Sequence[Timed], device: torch.device) -> list[float]:
    """Medians, or infinity if a run was never timed. Runs take turns, to meet the same clocks."""
    filler = torch.zeros(_FILLER_BYTES // 4, dtype=torch.float32, device=device)
    # Another process can hold one run up, so the better of two decides what is hopeless.
    times = [min(pair, default=math.inf) for pair in _samples(runs, 2, filler)]
    best = min(times)
    close = [i for i, time in enumerate(times) if time <= _HOPELESS * best or time == math.inf]
    rounds = min(max(int(_MICROSECONDS_EACH / best), _FEWEST_ROUNDS), _MOST_ROUNDS)
    for index, samples in zip(
        close, _samples([runs[i] for i in close], rounds, filler), strict=True
    ):
        times[index] = statistics.median(samples or [times[index]])
    return times


def _samples(runs: Sequence[Timed], rounds: int, filler: torch.Tensor) -> list[list[float]]:
    spans = [[_queued(run, filler) for run in runs] for _ in range(rounds)]
    torch.get_device_module(filler.device).synchronize()
    times = ([_between(*span) for span in own] for own in zip(*spans, strict=True))
    return [[time for time in own if time > 0] for own in times]


def _between(start: torch.Event, end: torch.Event) -> float:
    """MPS notes an event's time on the host, so two can be reversed. They then measure nothing."""
    try:
        return 1e3 * start.elapsed_time(end)
    except RuntimeError as error:
        if "was not recorded after" not in str(error):
            raise
        return 0.0


def _queued(run: Timed, filler: torch.Tensor) -> tuple[torch.Event, torch.Event]:
    """Events around a run. If the GPU got there before the host was done, it may have waited."""
    gpu = torch.get_device_module(filler.device)
    for lead in _LEADS:
        start, end = gpu.Event(enable_timing=True), gpu.Event(enable_timing=True)
        run.rewind()
        for _ in range(lead * (1 + run.launch_count // _LAUNCHES_QUEUED)):
            filler.sum()
        start.record()
        run()
        end.record()
        if not start.query():
            break
    return start, end
