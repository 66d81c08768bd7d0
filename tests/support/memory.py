"""The peak memory of a call, under fusedk and under Inductor."""

from itertools import accumulate

import torch


def peak_bytes(call, device):
    """Above what was allocated before. The first call compiles, and is not measured."""
    call()
    if device == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        call()
        return torch.cuda.max_memory_allocated() - before
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        call()
    events = sorted(profile.kineto_results.events(), key=lambda event: event.start_ns())
    return max(accumulate(event.nbytes() for event in events if event.name() == "[memory]"))


def assert_as_lean_as_inductor(compiled, function, inputs, device):
    """A launch list may hold a few intermediates for longer than its ops would."""
    ours, inductor = (
        peak_bytes(lambda run=run: run(*inputs), device)
        for run in (compiled, torch.compile(function, dynamic=False))
    )
    assert ours <= 2 * inductor + 2**19, f"the peak is {ours} bytes, and Inductor's {inductor}"
