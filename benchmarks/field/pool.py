"""Running as many processes as fit in a GPU's memory, and letting each have the machine alone."""

import multiprocessing
import os
import signal
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

_FORK = multiprocessing.get_context("fork")
_CONTEXT_GIB = 1  # What CUDA takes for each process.
_DRAIN_S = 0.3  # For the GPU to finish what paused processes have queued.
_TURN_S = 40
_POLL_S = 0.1


@dataclass
class Task:
    """`work` is given a function to call, which returns once all other tasks are paused."""

    name: str
    work: Callable[[Callable[[], None]], None]
    gib: float


class _Running:
    def __init__(self, task: Task, seconds: float) -> None:
        self.task, self.deadline = task, time.monotonic() + seconds
        self.ready, self.go = _FORK.Event(), _FORK.Event()
        self.process = _FORK.Process(target=task.work, args=(self._await_turn,))
        self.process.start()

    def _await_turn(self) -> None:
        self.ready.set()
        self.go.wait()

    def signal(self, number: int) -> None:
        if self.process.is_alive():
            os.kill(self.process.pid, number)

    def take_turn(self, others: list["_Running"]) -> None:
        start = time.monotonic()
        for other in others:
            other.signal(signal.SIGSTOP)
        try:
            time.sleep(_DRAIN_S)
            self.go.set()
            self.process.join(_TURN_S)
        finally:
            for other in others:
                other.signal(signal.SIGCONT)
                other.deadline += time.monotonic() - start


def run(tasks: Iterable[Task], gib: float, seconds: float) -> Iterator[tuple[str, int | None]]:
    """Yields each task's name and exit status. The largest start first, one on each core.

    A task is killed if it has neither ended nor asked for its turn after running for `seconds`.
    """
    waiting = sorted(tasks, key=lambda task: -task.gib)
    running: list[_Running] = []
    try:
        while waiting or running:
            for task in list(waiting):
                needed = sum(x.gib + _CONTEXT_GIB for x in (task, *(r.task for r in running)))
                if not running or (needed <= gib and len(running) < (os.cpu_count() or 1)):
                    waiting.remove(task)
                    running.append(_Running(task, seconds))
            for each in list(running):
                if each.ready.is_set():
                    each.take_turn([other for other in running if other is not each])
                elif each.process.is_alive() and time.monotonic() < each.deadline:
                    continue
                each.process.kill()
                each.process.join()
                running.remove(each)
                yield each.task.name, each.process.exitcode
            time.sleep(_POLL_S)
    finally:
        for each in running:
            each.process.kill()
