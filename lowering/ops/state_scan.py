"""The serial part of linear attention: carrying a state from chunk to chunk.

It is an op of its own, with a gradient that is the same op, so that no compiler unrolls its loop.
"""

from typing import Any

import torch
from torch import Tensor


@torch.library.custom_op("fusedk::scan_states", mutates_args=())
def scan_states(
    first: Tensor,
    decays: Tensor,
    addends: Tensor,
    left: Tensor | None,
    right: Tensor | None,
    carries: Tensor | None,
) -> Tensor:
    """`first`, and the state after each chunk: `decay * S + left.mT @ right @ S + addend`.

    Chunks lie along the first axis. One whose flag in `carries` is off gives only its addend.
    """
    states = first.new_empty(len(addends) + 1, *first.shape)
    states[0] = first
    for chunk, state in enumerate(states[:-1]):
        carried = decays[chunk] * state
        if left is not None and right is not None:
            carried += left[chunk].mT @ (right[chunk] @ state)
        kept = carried if carries is None else carried.where(carries[chunk], 0)
        torch.add(kept, addends[chunk], out=states[chunk + 1])
    return states


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    _, decays, _, left, right, carries = inputs
    ctx.save_for_backward(output, decays, left, right, carries)


def _gradients(ctx: Any, incoming: Tensor) -> tuple[Tensor | None, ...]:
    states, decays, left, right, carries = ctx.saved_tensors
    backwards = (
        None if x is None else x.flip(0) for x in (decays, incoming[:-1], right, left, carries)
    )
    totals = scan_states(incoming[-1], *backwards).flip(0)
    before, after = states[:-1], totals[1:]
    if carries is not None:
        before, after = before.where(carries, 0), after.where(carries, 0)
    of_decays = (before * after).sum_to_size(decays.shape)
    of_left = of_right = None
    if left is not None:
        of_left, of_right = right @ before @ after.mT, left @ after @ before.mT
    return totals[0], of_decays, totals[1:], of_left, of_right, None


scan_states.register_fake(
    lambda first, _, addends, *__: first.new_empty(addends.shape[0] + 1, *first.shape)
)
scan_states.register_autograd(_gradients, setup_context=_save)
