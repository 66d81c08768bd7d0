"""Joining tensors along an axis. The compiler makes this op, so that kernels store into slices."""

import torch
from torch import Tensor

from fusedk.lowering.checks import expect, expect_tensor
from fusedk.lowering.ops.definition import op


def _layout(pieces: list[Tensor], axis: int) -> Tensor:
    expect(pieces and 0 <= axis < pieces[0].ndim, f"the pieces have no axis {axis}")
    before, after = pieces[0].shape[:axis], pieces[0].shape[axis + 1 :]
    for index, x in enumerate(pieces):
        expect_tensor(f"pieces[{index}]", x, [*before, "length", *after], [pieces[0].dtype])
    return pieces[0].new_empty(*before, sum(x.shape[axis] for x in pieces), *after)


@op(_layout)
def concatenate(pieces: list[Tensor], axis: int) -> Tensor:
    """`torch.cat`, with a contiguous result."""
    return torch.cat(pieces, axis)
