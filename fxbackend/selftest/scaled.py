"""Samples of the block-scaled GEMMs."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fusedk.lowering import ops
from fusedk.lowering.library.fp8.gemm import gapped_gemm, scaled_einsum, scaled_gemm
from fusedk.lowering.library.fp8.grouped import (
    scaled_grouped_gemm,
    scaled_k_grouped_gemm,
    scaled_masked_grouped_gemm,
    scaled_prefix_grouped_gemm,
)
from fusedk.lowering.library.fp8.scale_layouts import (
    column_major_scales,
    pack_grouped_scales,
    pack_scales,
)
from fusedk.lowering.ops.blocks import FP8
from fusedk.selftest.sample import ints, sample

_BF16 = [torch.bfloat16]


def _numbers(*shape: int, dtype: torch.dtype = FP8) -> Callable[[], Tensor]:
    """Small and whole, so that tensor cores add them exactly. As bytes, any two fp4 numbers."""
    low, high = (0, 256) if dtype == torch.uint8 else (-4, 5)
    return lambda: torch.randint(low, high, shape).to(dtype)


def _scales(*shape: int) -> Callable[[], Tensor]:
    return lambda: torch.rand(shape) / 8


def _exponents(*shape: int) -> Callable[[], Tensor]:
    return lambda: torch.randint(123, 127, (*shape, 4), dtype=torch.uint8).view(torch.int32)[..., 0]


@sample(
    _BF16,
    a=_numbers(20, 144),
    sa=_scales(20, 2),
    b=_numbers(2, 24, 144),
    sb=_scales(2, 1, 2),
    out=(4, 20, 24),
    ends=ints(0, 20),
    groups=ints(*[1] * 20),
)
def scaled_groups_of_rows(
    a: Tensor, sa: Tensor, b: Tensor, sb: Tensor, out: Tensor, ends: Tensor, groups: Tensor
) -> None:
    scaled_grouped_gemm(a, sa, b, sb, out[0], groups)
    scaled_prefix_grouped_gemm(a, sa, b, sb, out[1], ends)
    scaled_masked_grouped_gemm(a.expand(2, -1, -1), sa.expand(2, -1, -1), b, sb, out[2:], ends)


@sample(
    _BF16,
    a=_numbers(20, 72, dtype=torch.uint8),
    sa=_exponents(20, 1),
    b=_numbers(24, 144),
    sb=_scales(1, 2),
    out=(2, 20, 32),
)
def scaled_product_of_fp4(a: Tensor, sa: Tensor, b: Tensor, sb: Tensor, out: Tensor) -> None:
    scaled_gemm(a, sa, b, sb, out[0, :, :24])
    gapped_gemm(a, sa, b, sb, out[1], (8, 4, 4))


@sample(
    [torch.float32], a=_numbers(256, 16), sa=_scales(2, 16), out=(3, 16, 16), lengths=ints(128, 128)
)
def scaled_groups_along_the_sum(a: Tensor, sa: Tensor, out: Tensor, lengths: Tensor) -> None:
    scaled_k_grouped_gemm(a, sa, a, sa, out[:2], lengths)
    scaled_einsum("bhd,bhr->hdr", a[:, None], sa[:, None], a[:, None], sa[:, None], out[2:])


@sample(
    x=(20, 128),
    fp8=_numbers(24, 128),
    int8=_numbers(24, 128, dtype=torch.int8),
    scales=_scales(24, 2),
)
def quantised_weights(x: Tensor, fp8: Tensor, int8: Tensor, scales: Tensor) -> Any:
    few = ops.scaled_linear(x[:2], None, fp8, scales[:, :1])
    return (
        few,
        ops.scaled_linear(x[:1], None, int8, scales),
        ops.scaled_linear(x, None, int8, scales),
    )


@sample(
    x=(2, 128),
    nibbles=lambda: torch.randint(256, (24, 64), dtype=torch.uint8),
    scales=_scales(24, 2),
    zeros=lambda: torch.randint(16, (24, 2), dtype=torch.uint8),
)
def packed_weights(x: Tensor, nibbles: Tensor, scales: Tensor, zeros: Tensor) -> Any:
    return ops.scaled_linear(x, None, nibbles, scales, zeros=zeros, packing="nibbles")


@sample(
    _BF16,
    x=_numbers(20, 144),
    sx=_scales(20, 1),
    offsets=ints(0, 3, 20),
    weight=_numbers(2, 24, 144),
    scales=_scales(2, 24, 1),
)
def experts_in_fp8(x: Tensor, sx: Tensor, offsets: Tensor, weight: Tensor, scales: Tensor) -> Any:
    return ops.scaled_expert_linear(x, sx, offsets, weight, scales, torch.bfloat16)


@sample([torch.float32], scales=lambda: 2.0 ** torch.randint(-9, 9, (5, 6)), lengths=ints(128, 512))
def layouts_of_scales(scales: Tensor, lengths: Tensor) -> Any:
    grouped = pack_grouped_scales(scales, lengths, [128, 512])
    return column_major_scales(scales), pack_scales(scales), grouped


@sample(_BF16, x=(20, 128), codes=_numbers(24, 64, dtype=torch.uint8), scales=_scales(24, 2))
def nf4_layers(x: Tensor, codes: Tensor, scales: Tensor) -> Any:
    layers = (ops.scaled_linear(x[:n], None, codes, scales, packing="nf4") for n in (2, 20))
    return *layers, ops.expand_weight(x.dtype, codes, scales, packing="nf4")


@sample(
    _BF16,
    x=(20, 256),
    tiles=lambda: torch.randint(2**31, (3, 2, 32, 4), dtype=torch.int32),
    scales=lambda: (torch.rand(2, 24, 2) / 64).bfloat16(),
)
def tiled_int4_layers(x: Tensor, tiles: Tensor, scales: Tensor) -> Any:
    given = None, tiles, scales[..., 0].T
    coding: Any = {
        "zeros": scales[..., 1].T,
        "zero_point": 8,
        "packing": "tiles",
        "adds_zeros": True,
    }
    return tuple(ops.scaled_linear(x[:n], *given, **coding) for n in (2, 20))
