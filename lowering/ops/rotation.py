"""Rotary position embedding from tables of cosines and sines."""

import torch
from torch import Tensor

from fusedk.lowering.ops.checks import (
    expect,
    expect_broadcasts,
    expect_choice,
    expect_dtype,
    expect_rows,
)
from fusedk.lowering.ops.definition import op

# Whether the two channels of a pair are neighbours, in the input and in the result.
PAIRINGS = {"halves": (False, False), "adjacent": (True, True), "adjacent_to_halves": (True, False)}


def _layout(
    x: Tensor, cos: Tensor, sin: Tensor, pairing: str, width: int | None, dtype: torch.dtype | None
) -> Tensor:
    expect_rows("x", x)
    expect_choice("pairing", pairing, PAIRINGS)
    expect_dtype("dtype", dtype or x.dtype)
    width = x.shape[-1] if width is None else width
    expect(
        width % 2 == 0 and 0 < width <= x.shape[-1],
        f"width is {width}, expected an even number from 2 to {x.shape[-1]}, the width of x",
    )
    for name, table in (("cos", cos), ("sin", sin)):
        expect_rows(name, table)
        entries = width if cos.shape[-1] == width else width // 2
        expect(
            table.shape[-1] == entries,
            f"{name} has {table.shape[-1]} entries a row; both tables need one for each of the "
            f"{width} rotated channels, or both one for each pair",
        )
        expect_broadcasts(name, table, [*x.shape[:-1], entries])
    return torch.empty_like(x, dtype=dtype)


@op(_layout)
def rotary(
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    pairing: str = "halves",
    width: int | None = None,
    dtype: torch.dtype | None = None,
) -> Tensor:
    """Turn each pair `(a, b)` of the first `width` channels to `(a·cos - b·sin, b·cos + a·sin)`."""
    width = x.shape[-1] if width is None else width
    adjacent_in, adjacent_out = PAIRINGS[pairing]

    def members(channels: Tensor) -> tuple[Tensor, ...]:
        if channels.shape[-1] != width:
            return channels, channels
        return channels.unflatten(-1, (-1, 2)).unbind(-1) if adjacent_in else channels.chunk(2, -1)

    def channels(first: Tensor, second: Tensor) -> Tensor:
        pair = (first, second)
        return torch.stack(pair, -1).flatten(-2) if adjacent_out else torch.cat(pair, -1)

    head = x[..., :width].float()
    a, b = members(head)
    if adjacent_in == adjacent_out and cos.shape[-1] == width:
        y = head * cos + channels(-b, a) * sin  # Inductor makes one loop of this form.
    else:
        (cos_a, cos_b), (sin_a, sin_b) = members(cos), members(sin)
        y = channels(a * cos_a - b * sin_a, b * cos_b + a * sin_b)
    y = y.to(dtype or x.dtype)
    return y if width == x.shape[-1] else torch.cat((y, x[..., width:].to(y.dtype)), -1)
