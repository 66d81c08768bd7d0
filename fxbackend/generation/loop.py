"""The loop: the host queues steps, and reads their results a few steps late."""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

# The steps that are queued beyond the last one read. It is fixed, so that a call draws the same
# random numbers each time.
LAG = {"cuda": 2}


@dataclass
class _Pending:
    tokens: Tensor
    status: Tensor  # On the host, once `copied` has happened.
    copied: torch.Event | None

    @staticmethod
    def of(status: Tensor, may_wait: bool) -> "_Pending":
        if may_wait or status.is_cpu:
            return _Pending(status[0], status.cpu(), None)
        on_host, copied = status.to("cpu", non_blocking=True), torch.Event(status.device)
        copied.record(torch.accelerator.current_stream(status.device))
        return _Pending(status[0], on_host, copied)


def run_steps(
    step: Callable[[], Tensor], most: int, lag: int, emit: Callable[[Tensor], None] | None
) -> Tensor:
    """The new tokens, `[batch, steps]`, up to the step at which the last row has finished.

    `step` gives what `next_tokens` does. `emit` gets each step's tokens on the host.
    """
    queue: deque[_Pending] = deque()
    kept: list[Tensor] = []
    while len(kept) < most:
        while len(queue) <= lag and len(kept) + len(queue) < most:
            queue.append(_Pending.of(step(), may_wait=not lag))
        pending = queue.popleft()
        if pending.copied:
            pending.copied.synchronize()
        _, unfinished, broken = pending.status.tolist()
        if any(broken):
            raise RuntimeError("cannot sample: the probabilities of the next token are NaN")
        kept.append(pending.tokens)
        if emit:
            emit(pending.status[0].clone())
        if not any(unfinished):
            break
    return torch.stack(kept, 1)
