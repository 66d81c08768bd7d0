"""Weights that are quantised to 8 or 4 bits, and how they are dequantised."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from fusedk.lowering.checks import FLOATS, expect, expect_choice, expect_tensor
from fusedk.lowering.ops import mxfp4
from fusedk.lowering.ops.blocks import FP8, block_of, spread
from fusedk.lowering.ops.codebooks import CODEBOOKS
from fusedk.lowering.shapes import ceil_div, same

# How unsigned integers lie in the elements of a row, and the bits of each. None stands for int8,
# fp8 and MXFP4. The first number has the lowest bits, unless its packing is one of HIGH_FIRST.
PACKINGS = {None: 8, "bytes": 8, "nibbles": 4, "high_nibbles_first": 4, "tiles": 4}
PACKINGS |= dict.fromkeys(CODEBOOKS, 4)
HIGH_FIRST = ("high_nibbles_first", "nf4", "fp4")
TILE_ROWS, TILE_DEPTH = 8, 128
CODED_SCALES = 256  # The codes, and the scales that share an outer one.
# An op's arguments for each weight, and those that the weights of a gated pair share.
PARTS = ("weight", "scales", "zeros", "outer_scales", "scale_codes", "scale_offset")
STORAGE = ("zero_point", "packing", "adds_zeros")
ZERO_DTYPES = (torch.int8, torch.uint8, *FLOATS)


@dataclass(frozen=True)
class NarrowWeight:
    """A quantised weight, [..., N, K], where `q` stands for `(q - zero_point - zeros) * scales`.

    With `adds_zeros` that is `(q - zero_point) * scales + zeros`. Scales and zeros are one for
    each block whose sides are powers of two, or whole axes. Scales in uint8 make it MXFP4.

    With the packing of a codebook, `q` stands for `codebook[q] * scales`, and the scales may be
    quantised too: fp8 ones times one `outer_scales`, or bytes that stand for
    `scale_codes[byte] * outer_scales + scale_offset`, with an outer scale for each 256 in turn.

    "tiles" is the layout of `torch._weight_int4pack_mm` on CUDA: [N / 8, K / 128, 32, 4].
    """

    data: Tensor
    scales: Tensor
    zeros: Tensor | None = None
    zero_point: int = 0
    packing: str | None = None
    adds_zeros: bool = False
    outer_scales: Tensor | None = None
    scale_codes: Tensor | None = None
    scale_offset: Tensor | None = None

    @staticmethod
    def of(arguments: Mapping[str, Any], prefix: str = "") -> "NarrowWeight":
        """The weight that an op's arguments describe."""
        parts = {name: arguments.get(prefix + name) for name in PARTS[1:]}
        shared = {name: arguments[name] for name in STORAGE if name in arguments}
        return NarrowWeight(arguments[f"{prefix}weight"], **parts, **shared)  # type: ignore[arg-type]

    @property
    def arguments(self) -> dict[str, Any]:
        """The weight as an op's arguments, which `of` reads back."""
        return {"weight": self.data} | {name: getattr(self, name) for name in PARTS[1:] + STORAGE}

    @property
    def is_mxfp4(self) -> bool:
        return self.scales.dtype == torch.uint8 and self.packing is None

    @property
    def is_by_rows(self) -> bool:
        """Whether the weight can be sliced along N by slicing its data, scales and zeros."""
        return self.packing != "tiles" and self.scale_codes is None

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
        if self.packing == "tiles":
            return leading[0] * TILE_ROWS, leading[1] * TILE_DEPTH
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
        if self.packing == "tiles":
            expect_tensor(f"{prefix}weight", self.data, ["n", "k", 32, 4], [torch.int32])
            expect(isinstance(rows[0], str) or rows[0] == self.shape[0], "the weights differ")
        else:
            words = [torch.int32] if self.packing in ("bytes", "nibbles") else []
            dtypes = [torch.uint8, *words] if self.packing else [FP8, torch.int8]
            expect_tensor(f"{prefix}weight", self.data, [*rows, "elements"], dtypes)
        found = self.shape[-1]
        expect(found == depth, f"a row of {prefix}weight has {found} numbers, expected {depth}")
        self._check_scales(prefix)
        expect_tensor(f"{prefix}zeros", self.zeros, self.scales.shape, ZERO_DTYPES)
        for axis in (-2, -1):
            block_of(f"{prefix}scales", self.shape[axis], self.scales.shape[axis])

    def _check_scales(self, prefix: str) -> None:
        is_coded, has_outer = self.scale_codes is not None, self.outer_scales is not None
        dtypes = [torch.uint8] if is_coded else [FP8] if has_outer else FLOATS
        expect_tensor(
            f"{prefix}scales", self.scales, [*self.shape[:-2], "blocks", "blocks"], dtypes
        )
        if self.packing in CODEBOOKS:
            expect(self.zeros is None and not self.zero_point, "a codebook has no zero point")
        else:
            expect(not (has_outer or is_coded), "only a codebook's scales are quantised")
        whole = (self.scale_offset is not None) == is_coded and has_outer >= is_coded
        expect(whole, "scale_codes go with outer_scales and scale_offset")
        outer = ceil_div(self.scales.numel(), CODED_SCALES) if is_coded else 1
        shapes = {"outer_scales": [outer], "scale_codes": [CODED_SCALES], "scale_offset": []}
        for name, shape in shapes.items():
            expect_tensor(prefix + name, getattr(self, name), shape, [torch.float32])

    def _block_scales(self) -> Tensor:
        if self.outer_scales is None:
            return self.scales
        if self.scale_codes is None:
            return self.scales.to(self.outer_scales.dtype) * self.outer_scales
        outer = self.outer_scales.repeat_interleave(CODED_SCALES)[: self.scales.numel()]
        scaled = self.scale_codes[self.scales.long()] * outer.view(self.scales.shape)
        return scaled + self.scale_offset  # type: ignore[operator]

    def values(self, dtype: torch.dtype) -> Tensor:
        """Dequantise as cheaply as a model would: no wider than need be, and repeating no scale."""
        if self.is_mxfp4:
            return mxfp4.dequantise(self.data, self.scales, dtype)
        if self.is_symmetric and self.data.stride(-2) == 1 != self.data.stride(-1):
            return replace(self, data=self.data.mT, scales=self.scales.mT).values(dtype).mT
        numbers = unpacked(self.data, self.packing) if self.packing else self.data
        scales, zeros = self._block_scales(), self.zeros
        wide = torch.promote_types(dtype, scales.dtype)
        if self.packing in CODEBOOKS:
            wide = torch.promote_types(wide, torch.float32)
            numbers = scales.new_tensor(CODEBOOKS[self.packing], dtype=wide)[numbers.long()]
        numbers = numbers.to(wide)
        *leading, rows, depth = self.shape
        if all(same(n % (side or 1), 0) for n, side in zip((rows, depth), self.block, strict=True)):
            down, across = self.scales.shape[-2:]
            sides = rows // (down or 1), depth // (across or 1)
            numbers = numbers.reshape(*leading, down, sides[0], across, sides[1])
            scales = scales[..., :, None, :, None]
            zeros = None if zeros is None else zeros[..., :, None, :, None]
        else:
            scales = spread(scales, self.shape, self.block)
            zeros = None if zeros is None else spread(zeros, self.shape, self.block)
        numbers = numbers - self.zero_point if self.zero_point else numbers
        if zeros is None:
            values = numbers * scales
        else:
            values = numbers * scales + zeros if self.adds_zeros else (numbers - zeros) * scales
        return values.to(dtype).reshape(self.shape)


def unpacked(elements: Tensor, packing: str) -> Tensor:
    """Unpack the unsigned integers that are packed along the last axis."""
    if packing == "tiles":
        return _untiled(unpacked(elements, "nibbles"))
    bits = PACKINGS[packing]
    shifts = torch.arange(0, 8 * elements.itemsize, bits, device=elements.device)
    shifts = shifts.flip(0) if packing in HIGH_FIRST else shifts
    numbers: Tensor = (elements[..., None] >> shifts.to(elements.dtype)) & (2**bits - 1)
    return numbers.flatten(-2)


def _untiled(numbers: Tensor) -> Tensor:
    """Undo the "tiles" layout: four lanes take a row's pairs in turn, each 4 nibbles apart."""
    tiles, across = numbers.shape[:2]
    by_lane = numbers.view(tiles, across, TILE_ROWS, 4, 4, 2, 4)  # Lane, word, member, pair.
    return by_lane.permute(0, 2, 1, 4, 6, 3, 5).reshape(tiles * TILE_ROWS, across * TILE_DEPTH)
