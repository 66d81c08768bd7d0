"""The product before a hyper-connection's norm, and the squares that the norm will need."""

from itertools import pairwise

import torch
from torch import Tensor

from fusedk.lowering.checks import expect, expect_tensor
from fusedk.lowering.ops.definition import op

SPLIT_UNIT = 64  # Splits start at multiples of this many channels.
MOST_COLUMNS = 32  # That the kernel takes.


def _layout(a: Tensor, b: Tensor, splits: int | None) -> tuple[Tensor, Tensor]:
    expect_tensor("a", a, [*a.shape[:-1], "k"], [torch.bfloat16])
    expect_tensor("b", b, ["n", a.shape[-1]], [torch.float32])
    expect(splits is None or splits > 0, f"splits is {splits}, expected 1 or more")
    rows = a.shape[:-1] if splits is None else (splits, *a.shape[:-1])
    return b.new_empty([*rows, b.shape[0]]), b.new_empty(rows)


@op(_layout)
def prenorm_product(a: Tensor, b: Tensor, splits: int | None = None) -> tuple[Tensor, Tensor]:
    """`a @ b.T` and each row's sum of squares, in float32.

    With `splits`, both have a first axis of that many partial results, which the caller adds up.
    """

    def both(rows: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
        return rows.float() @ weight.T, rows.float().square().sum(-1)

    if splits is None:
        return both(a, b)
    units = -(-a.shape[-1] // SPLIT_UNIT)
    bounds = (split * units // splits * SPLIT_UNIT for split in range(splits + 1))
    parts = (both(a[..., start:end], b[:, start:end]) for start, end in pairwise(bounds))
    products, squares = zip(*parts, strict=True)
    return torch.stack(products), torch.stack(squares)
