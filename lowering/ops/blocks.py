"""Matrices of 8-bit and 4-bit floats, with a scale for each block of them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from fusedk.lowering.checks import expect, expect_dtype, expect_tensor
from fusedk.lowering.ops import mxfp4
from fusedk.lowering.shapes import ceil_div

FP8, FP4 = torch.float8_e4m3fn, torch.uint8
EXPONENTS = torch.int32  # Scales that are powers of two, four to a word.


def block_of(name: str, size: Any, count: Any) -> int:
    """Infer the block size that gives `count` blocks: a power of two, or 0 for the whole axis."""
    if count == 1 or size == 0:
        return 0
    block = 1 << (int(ceil_div(size, count)) - 1).bit_length() if count > 0 else 1
    expect(
        ceil_div(size, block) == count,
        f"{name} has {count} scales for {size} numbers, which no power of two for a block gives",
    )
    return block


def spread(scales: Tensor, shape: Sequence[Any], block: Sequence[int]) -> Tensor:
    """Repeat block scales until they broadcast to `shape`. A block of 0 is a whole axis."""
    for axis in (-2, -1):
        if block[axis] > 1 and scales.shape[axis] != 1:
            scales = scales.repeat_interleave(block[axis], axis)
        if scales.shape[axis] != 1:
            scales = scales.narrow(axis, 0, shape[axis])
    return scales


def powers_in(words: Tensor) -> Tensor:
    """Unpack int32 words of four UE8M0 exponents into float32 scales."""
    exponents = torch.stack([words >> shift & 255 for shift in (0, 8, 16, 24)], -1).flatten(-2)
    return mxfp4.powers(exponents)


@dataclass(frozen=True)
class Scaled:
    """A block-scaled matrix, [..., row, K]. Each byte along `packed_axis` holds two fp4 values."""

    data: Tensor
    scales: Tensor
    packed_axis: int | None = None
    block: tuple[int, int] = (0, 0)

    @staticmethod
    def given(name: str, data: Tensor, scales: Tensor, axes: int) -> "Scaled":
        expect(data.ndim == axes, f"{name} has {data.ndim} axes, expected {axes}")
        expect(scales.ndim == axes, f"{name}_scales has {scales.ndim} axes, expected {axes}")
        if data.dtype != FP4:
            return Scaled(data, scales)
        return Scaled(data, scales, -2 if data.stride(-2) == 1 != data.stride(-1) else -1)

    @property
    def shape(self) -> list[Any]:
        shape = list(self.data.shape)
        if self.packed_axis:
            shape[self.packed_axis] *= 2
        return shape

    def transposed(self, wanted: bool = True) -> "Scaled":
        axis = self.packed_axis and -3 - self.packed_axis
        return Scaled(self.data.mT, self.scales.mT, axis, self.block[::-1]) if wanted else self

    def with_block(self, rows: int, depth: int) -> "Scaled":
        """Set the block size. UE8M0 scales that were repeated for each row get blocks of 1 row."""
        repeated = self.scales.dtype == EXPONENTS and self.scales.shape[-2] == self.shape[-2]
        return replace(self, block=(1 if repeated else rows, depth))

    def check(self, name: str) -> None:
        expect_dtype(name, self.data.dtype, [FP8, FP4])
        expect_dtype(f"{name}_scales", self.scales.dtype, [torch.float32, EXPONENTS])
        *leading, rows, depth = self.shape
        counts = ceil_div(rows, self.block[0]), ceil_div(depth, self.block[1])
        words = ceil_div(counts[1], 4) if self.scales.dtype == EXPONENTS else counts[1]
        what = f"for blocks of {self.block[0]} by {self.block[1]}, with the sum last, {name}_scales"
        expect_tensor(what, self.scales, [*leading, counts[0], words], [self.scales.dtype])

    def outline(self, dtype: torch.dtype) -> Tensor:
        """Return a placeholder with the shape of the dequantised values, for argument checks."""
        return self.data.new_empty((), dtype=dtype).expand(self.shape)

    def values(self) -> Tensor:
        if self.packed_axis:
            numbers = mxfp4.numbers(self.data.movedim(self.packed_axis, -1))
            numbers = numbers.movedim(-1, self.packed_axis)
        else:
            numbers = self.data.float()
        scales = powers_in(self.scales) if self.scales.dtype == EXPONENTS else self.scales
        return numbers * spread(scales.float(), numbers.shape, self.block)
