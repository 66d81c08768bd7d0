"""Weights that are stored in a byte or less each, and the numbers that they stand for."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from fusedk.lowering.checks import FLOATS, expect, expect_choice, expect_tensor
from fusedk.lowering.ops import mxfp4
from fusedk.lowering.ops.blocks import FP8, block_of, spread
from fusedk.lowering.shapes import same

# How unsigned integers lie in the elements of a row, and the bits of each. But for the last, the
# first number has the lowest bits. None stands for int8, fp8 and MXFP4.
PACKINGS = {None: 8, "bytes": 8, "nibbles": 4, "high_nibbles_first": 4}
STORAGE = ("zero_point", "packing", "adds_zeros")  # Arguments that a gated pair's weights share.
ZERO_DTYPES = (torch.int8, torch.uint8, *FLOATS)


@dataclass(frozen=True)
class NarrowWeight:
    """[..., N, K]. A stored number `q` stands for `(q - zero_point - zeros) * scales`.

    With `adds_zeros` that is `(q - zero_point) * scales + zeros`. Scales and zeros are one for
    each block whose sides are powers of two, or whole axes. Scales in uint8 make it MXFP4.
    """

    data: Tensor
    scales: Tensor
    zeros: Tensor | None = None
    zero_point: int = 0
    packing: str | None = None
    adds_zeros: bool = False

    @staticmethod
    def of(arguments: Mapping[str, Any], prefix: str = "") -> "NarrowWeight":
        """The weight that an op's arguments describe."""
        tensors = (arguments[f"{prefix}weight"], arguments[f"{prefix}scales"])
        shared = {name: arguments[name] for name in STORAGE if name in arguments}
        return NarrowWeight(*tensors, arguments.get(f"{prefix}zeros"), **shared)

    @property
    def is_mxfp4(self) -> bool:
        return self.scales.dtype == torch.uint8

    @property
    def is_symmetric(self) -> bool:
        """Whether each element is one signed number, or the weight is MXFP4."""
        return self.zeros is None and self.packing is None and not self.zero_point

    @property
    def bits(self) -> int:
        return 4 if self.is_mxfp4 else PACKINGS[self.packing]

    @property
    def shape(self) -> tuple[Any, ...]:
        *leading, elements = self.data.shape
        if self.is_mxfp4:
            return *leading[:-1], leading[-1] * mxfp4.BLOCK
        return *leading, elements * (8 * self.data.itemsize // self.bits if self.packing else 1)

    @property
    def block(self) -> tuple[int, int]:
        """The rows and the K that share a scale. 0 is a whole axis."""
        if self.is_mxfp4:
            return 1, mxfp4.BLOCK
        rows, depth = (block_of("scales", self.shape[i], self.scales.shape[i]) for i in (-2, -1))
        return rows, depth

    def check(self, prefix: str, rows: list[Any], depth: Any) -> None:
        expect_choice("packing", self.packing, PACKINGS)
        expect(abs(self.zero_point) <= 256, f"zero_point is {self.zero_point}, expected up to 256")
        if self.is_mxfp4 or self.data.dtype == FP8:
            expect(self.is_symmetric, "only integer weights have zero points or a packing")
        if self.is_mxfp4:
            return mxfp4.check(prefix, self.data, self.scales, rows, depth)
        words = [torch.int32] if self.packing in ("bytes", "nibbles") else []
        dtypes = [torch.uint8, *words] if self.packing else [FP8, torch.int8]
        expect_tensor(f"{prefix}weight", self.data, [*rows, "elements"], dtypes)
        found = self.shape[-1]
        expect(found == depth, f"a row of {prefix}weight has {found} numbers, expected {depth}")
        expect_tensor(f"{prefix}scales", self.scales, [*self.data.shape[:-2], "blocks", "blocks"])
        expect_tensor(f"{prefix}zeros", self.zeros, self.scales.shape, ZERO_DTYPES)
        for axis in (-2, -1):
            block_of(f"{prefix}scales", self.shape[axis], self.scales.shape[axis])

    def values(self, dtype: torch.dtype) -> Tensor:
        """Dequantise as cheaply as a model would: no wider than need be, and repeating no scale."""
        if self.is_mxfp4:
            return mxfp4.dequantise(self.data, self.scales, dtype)
        if self.is_symmetric and self.data.stride(-2) == 1 != self.data.stride(-1):
            return replace(self, data=self.data.mT, scales=self.scales.mT).values(dtype).mT
        numbers = unpacked(self.data, self.packing) if self.packing else self.data
        numbers = numbers.to(torch.promote_types(dtype, self.scales.dtype))
        *leading, rows, depth = self.shape
        if all(same(n % (side or 1), 0) for n, side in zip((rows, depth), self.block, strict=True)):
            down, across = self.scales.shape[-2:]
            sides = rows // (down or 1), depth // (across or 1)
            numbers = numbers.reshape(*leading, down, sides[0], across, sides[1])
            scales, zeros = (_per_block(x) for x in (self.scales, self.zeros))
        else:
            scales, zeros = (self._per_number(x) for x in (self.scales, self.zeros))
        assert scales is not None
        numbers = numbers - self.zero_point if self.zero_point else numbers
        if zeros is None:
            values = numbers * scales
        else:
            values = numbers * scales + zeros if self.adds_zeros else (numbers - zeros) * scales
        return values.to(dtype).reshape(self.shape)

    def _per_number(self, x: Tensor | None) -> Tensor | None:
        return None if x is None else spread(x, self.shape, self.block)


def _per_block(x: Tensor | None) -> Tensor | None:
    return None if x is None else x[..., :, None, :, None]


def unpacked(elements: Tensor, packing: str) -> Tensor:
    """The unsigned integers in the elements of the last axis."""
    bits = PACKINGS[packing]
    shifts = torch.arange(0, 8 * elements.itemsize, bits, device=elements.device)
    shifts = shifts.flip(0) if packing == "high_nibbles_first" else shifts
    numbers: Tensor = (elements[..., None] >> shifts.to(elements.dtype)) & (2**bits - 1)
    return numbers.flatten(-2)
