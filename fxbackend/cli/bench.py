"""Timing one call of a workload under eager PyTorch, Inductor and fusedk."""

import platform
from collections.abc import Callable, Mapping
from statistics import median
from time import perf_counter
from typing import Any

import torch

from fusedk.backend import backend
from fusedk.cli.errors import failing_as
from fusedk.cli.terminal import progress
from fusedk.cli.workload import Workload
from fusedk.lowering.graph.nodes import tensors_in
from fusedk.report.wording import counted

_WARM_UP_CALLS = 3  # CUDA graphs are recorded on the second call.
_FEWEST_CALLS, _SECONDS = 5, 1.0


def bench(workload: Workload, options: Mapping[str, Any]) -> dict[str, Any]:
    model = workload.model
    compilers: dict[str, Callable[[], Callable[..., Any]]] = {
        "eager": lambda: model,
        "inductor": lambda: torch.compile(model, mode=options["mode"]),
        "fusedk": lambda: torch.compile(model, backend=backend, options=dict(options)),
    }
    device = workload.device()
    timings = {}
    for name, compiler in compilers.items():
        torch.compiler.reset()
        with progress(f"Timing {name}"), failing_as(f"the model failed under {name}"):
            timings[name] = time_calls(compiler(), workload)
    return {"hardware": hardware(device), "mode": options["mode"], "timings": timings}


def hardware(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    if device.type == "mps":
        return torch.backends.mps.get_name()
    threads = f", {counted(torch.get_num_threads(), 'thread')}" if device.type == "cpu" else ""
    return f"{device.type} ({platform.machine()}{threads})"


def timed_call(model: Callable[..., Any], workload: Workload) -> float:
    """In seconds, with the backward pass if the workload trains."""
    synchronize = torch.get_device_module(workload.device()).synchronize
    with workload.running():
        workload.rewind()
        for x in workload.tensors() if workload.train else ():
            x.grad = None
        torch.compiler.cudagraph_mark_step_begin()
        synchronize()
        start = perf_counter()
        outputs = model(*workload.args, **workload.kwargs)
        if workload.train:
            torch.autograd.backward([y.sum() for y in tensors_in(outputs) if y.requires_grad])
        synchronize()
        return perf_counter() - start


def time_calls(model: Callable[..., Any], workload: Workload) -> dict[str, float]:
    first, *_ = (timed_call(model, workload) for _ in range(_WARM_UP_CALLS))
    seconds: list[float] = []
    end = perf_counter() + _SECONDS
    while len(seconds) < _FEWEST_CALLS or perf_counter() < end:
        seconds.append(timed_call(model, workload))
    return {"first_call_seconds": first, "median_seconds": median(seconds)}
