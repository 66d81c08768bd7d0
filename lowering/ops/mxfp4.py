"""MXFP4 weights: blocks of 32 four-bit numbers in 16 bytes, each block with a power of two."""

import math
from typing import Any

import torch
from torch import Tensor

from fusedk.lowering.checks import expect, expect_tensor

BLOCK = 32
MAGNITUDES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
E2M1 = (*MAGNITUDES, *(-x for x in MAGNITUDES))  # The value of each 4-bit code.


def check(prefix: str, blocks: Tensor, scales: Tensor, rows: list[Any], depth: Any) -> None:
    expect(depth % BLOCK == 0, f"MXFP4 needs a multiple of {BLOCK} channels, but there are {depth}")
    expect_tensor(f"{prefix}weight", blocks, [*rows, depth // BLOCK, BLOCK // 2], [torch.uint8])
    expect_tensor(f"{prefix}scales", scales, blocks.shape[:-1], [torch.uint8])


def numbers(packed: Tensor) -> Tensor:
    """Decode the two fp4 values in each byte of the last axis, without their scales."""
    values = torch.tensor(E2M1, device=packed.device)
    return values[torch.stack((packed & 15, packed >> 4), -1).flatten(-2).int()]


def powers(exponents: Tensor) -> Tensor:
    """Decode UE8M0 scales as OCP's microscaling formats define them: never zero or infinite."""
    return torch.exp2(exponents - 127.0).masked_fill(exponents == 255, math.nan)


def dequantise(blocks: Tensor, scales: Tensor, dtype: torch.dtype) -> Tensor:
    return (numbers(blocks) * powers(scales)[..., None]).flatten(-2).to(dtype)
