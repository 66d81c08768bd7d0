"""Timing the steps of a whole model. It imports only torch, so a process may still fork."""

import os
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

_LISTED_KERNELS = 12


@dataclass
class Job:
    """`run` does `steps` steps and returns a tensor, whose `rows` are compared.

    `reset` is called before each run, and is not timed.
    """

    run: Callable[[], torch.Tensor]
    steps: int = 1
    rows: Any = ...
    reset: Callable[[], None] = lambda: None


def keep_caches_at(stem: str) -> None:
    """Give this process compile caches of its own, whose paths start with `stem`."""
    for cache in ("TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "FUSEDK_CACHE_DIR"):
        os.environ[cache] = f"{stem}.{cache}"


def tokens(batch: int, length: int) -> torch.Tensor:
    return torch.randint(1000, 30000, (batch, length))


def padded(batch: int, length: int) -> dict[str, torch.Tensor]:
    """A model's inputs, whose rows are between a quarter and all of `length` long."""
    lengths = torch.linspace(length // 4, length, batch)
    mask = (torch.arange(length) < lengths[:, None]).long()
    return {"input_ids": tokens(batch, length), "attention_mask": mask}


def milliseconds(job: Job) -> tuple[float, float]:
    """Time per step until the device is done, and until the host has queued everything."""
    finish = torch.cuda.synchronize if torch.cuda.is_initialized() else lambda: None
    job.reset()
    finish()
    start = time.perf_counter()
    job.run()
    queued = time.perf_counter()
    finish()
    return (time.perf_counter() - start) * 1e3 / job.steps, (queued - start) * 1e3 / job.steps


def busiest_kernels(job: Job) -> list[str]:
    """The GPU's time and launches for a step: in all, and then for its costliest kernels."""
    job.reset()
    activities = [torch.profiler.ProfilerActivity.CUDA]
    with torch.profiler.profile(activities=activities, acc_events=True) as profile:
        job.run()
        torch.cuda.synchronize()
    rows = [row for row in profile.key_averages() if row.device_time_total]
    rows.sort(key=lambda row: -row.device_time_total)

    def line(name: str, summed: list[Any]) -> str:
        microseconds = sum(row.device_time_total for row in summed) / job.steps
        launches = sum(row.count for row in summed) / job.steps
        return f"{microseconds:9.1f} us {launches:6.1f} launches  {name[:90]}"

    return [line("all", rows), *(line(row.key, [row]) for row in rows[:_LISTED_KERNELS])]
