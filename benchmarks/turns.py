"""Compiling many cases side by side, and then timing them one at a time on an idle device."""

from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from typing import Any, TypeVar

import torch

C = TypeVar("C")
R = TypeVar("R")


@torch._dynamo.config.patch(recompile_limit=10**6, accumulated_recompile_limit=10**6)
def _work(prepare: Callable[[Any], Callable[[], R]], queue: Any, barrier: Any, turn: Any) -> Any:
    timers = {}
    try:
        for index, case in iter(queue.get, None):
            timers[index] = prepare(case)
            torch.cuda.empty_cache()
    finally:
        barrier.wait()
    with turn:
        results = {index: timer() for index, timer in timers.items()}
        torch.cuda.empty_cache()
    return results


def in_turns(prepare: Callable[[C], Callable[[], R]], cases: Sequence[C], workers: int) -> list[R]:
    """`prepare` compiles a case in a process of the pool, and returns what times it."""
    context = get_context("spawn")
    with context.Manager() as manager, ProcessPoolExecutor(workers, context) as pool:
        shared = manager.Queue(), manager.Barrier(workers), manager.Lock()
        for item in (*enumerate(cases), *[None] * workers):
            shared[0].put(item)
        jobs = [pool.submit(_work, prepare, *shared) for _ in range(workers)]
        results = {index: result for job in jobs for index, result in job.result().items()}
    return [results[index] for index in range(len(cases))]
