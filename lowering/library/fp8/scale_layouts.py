"""The layouts in which other libraries' block-scaled GEMMs want their scales."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from fusedk.lowering.checks import expect, expect_choice, expect_tensor
from fusedk.lowering.ops.definition import op
from fusedk.lowering.ops.grouped import ALIGNMENT
from fusedk.lowering.shapes import ceil_div
from fusedk.lowering.torch_internals import assert_on_device

_ALIGNED_BYTES = 16
_SIGN_AND_MANTISSA = ~0x7F800000
_LEAST_POWER = 0x00400000  # 2 ** -127, which is subnormal in float32.


def aligned_size(count: int, element_size: int) -> int:
    """Round `count` up, so that so many elements fill whole 16-byte vectors."""
    expect(count >= 0, f"count is {count}, expected 0 or more")
    expect_choice("element_size", element_size, [1, 2, 4, 8, 16])
    unit = _ALIGNED_BYTES // element_size
    return count + -count % unit


def _empty_columns(scales: Tensor, per_word: int, dtype: torch.dtype) -> Tensor:
    groups = scales.shape[: int(scales.ndim == 3)]
    expect_tensor("scales", scales, [*groups, "rows", "blocks"], [torch.float32])
    rows, columns = scales.shape[-2], ceil_div(scales.shape[-1], per_word)
    height = aligned_size(rows, 4)
    strides = [columns * height, 1, height][-scales.ndim :]
    return scales.new_empty_strided([*groups, rows, columns], strides, dtype=dtype)


def _column_major(x: Tensor) -> Tensor:
    rows = x.shape[-2]
    padded = pad(x.mT, (0, aligned_size(rows, 4) - rows))
    return padded.contiguous()[..., :rows].mT


def _packed(scales: Tensor) -> Tensor:
    """Pack the exponents of every four scales along the last axis into one int32."""
    bits = scales.detach().view(torch.int32)
    fits = (bits & _SIGN_AND_MANTISSA == 0) | (bits == _LEAST_POWER) | scales.isnan()
    assert_on_device(fits.all(), "a scale is not a power of two")
    exponents = pad(bits >> 23 & 255, (0, -bits.shape[-1] % 4))
    first, second, third, fourth = (exponents[..., i::4] for i in range(4))
    return first | second << 8 | third << 16 | fourth << 24


@op(lambda scales: _empty_columns(scales, 1, torch.float32))
def column_major_scales(scales: Tensor) -> Tensor:
    """Copy float32 scales `[groups?, rows, blocks]` so that each column is contiguous and aligned.

    The last strides become `(1, aligned_size(rows, 4))`. fusedk's GEMMs take scales in any layout:
    this op and the next three give the layouts that other libraries ask for.
    """
    return _column_major(scales)


@op(lambda scales: _empty_columns(scales, 4, torch.int32))
def pack_scales(scales: Tensor) -> Tensor:
    """Pack float32 scales as UE8M0 `[groups?, rows, ⌈blocks / 4⌉]`, which is column-major too.

    They must be powers of two from `2 ** -127` up. Zero packs as that least power, and infinity as
    NaN. Any other number is an error, which on a GPU is a device-side assertion.
    """
    return _column_major(_packed(scales))


def _grouped_layout(scales: Tensor, lengths: Tensor, host_lengths: Sequence[int]) -> Tensor:
    aligned = all(n >= 0 and n % ALIGNMENT == 0 for n in host_lengths)
    expect(aligned, f"host_lengths are {list(host_lengths)}, expected multiples of {ALIGNMENT}")
    expect_tensor("scales", scales, [sum(host_lengths) // ALIGNMENT, "rows"], [torch.float32])
    expect_tensor("lengths", lengths, [len(host_lengths)], [torch.int32])
    words = sum(ceil_div(n, 4 * ALIGNMENT) for n in host_lengths)
    return lengths.new_empty(words, scales.shape[1])


@op(_grouped_layout, traceable=False)
def pack_grouped_scales(scales: Tensor, lengths: Tensor, host_lengths: Sequence[int]) -> Tensor:
    """`pack_scales` for `scaled_k_grouped_gemm`, where each group starts a new word.

    The scales are `[k / 128, rows]`, and the result is `[Σ ⌈length / 512⌉, rows]`.
    """
    if lengths.tolist() != list(host_lengths):
        raise IndexError("lengths and host_lengths differ")
    groups = torch.split(scales, [n // ALIGNMENT for n in host_lengths] or [0])
    return torch.cat([_packed(group.T).T for group in groups])


def _block(recipe: Sequence[int], operand: str | None) -> tuple[int, int]:
    """Return the number of rows and the extent along K that share one scale."""
    valid = len(recipe) in (2, 3) and all(n > 0 for n in recipe)
    expect(valid, f"recipe is {recipe}, expected positive (gm, gn, gk) or (rows, gk)")
    if len(recipe) == 2:
        expect(operand is None, "operand is given, but a recipe (rows, gk) is for one operand")
    else:
        expect_choice("operand", operand, ["a", "b"])
    return recipe[int(operand == "b")], recipe[-1]


def _wants_packed(scales: Tensor) -> bool:
    on_nvidia = scales.is_cuda and not torch.version.hip
    return on_nvidia and torch.cuda.get_device_capability(scales.device) >= (10, 0)


def _expect_packed(scales: Tensor, shape: Sequence[Any]) -> None:
    expect_tensor("scales", scales, shape, [torch.int32])
    height = aligned_size(shape[-2], 4)
    wanted = [shape[-1] * height, 1, height][-scales.ndim :]
    steps = zip(shape, scales.stride(), wanted, strict=True)
    laid_out = 0 in shape or all(size == 1 or got == step for size, got, step in steps)
    expect(laid_out, f"scales has strides {list(scales.stride())}, expected {wanted}")


def transform_scales(
    scales: Tensor,
    rows: int,
    depth: int,
    recipe: Sequence[int],
    operand: str | None = None,
    groups: int | None = None,
    target: str | None = None,
) -> Tensor:
    """Check the scales of an operand `[groups?, rows, depth]`, and lay them out for the `target`.

    UE8M0 scales are only checked.

    - `recipe`: a block's `(rows, depth)`, or three sizes that go with an `operand` of `"a"` or
      `"b"`.
    - `target`: with `"float32"`, scales for each row become column-major, and those for blocks of
      rows stay. With `"packed"`, scales are repeated for each row and packed. The default is
      `"packed"` on Blackwell and later, and otherwise `"float32"`.
    """
    block_rows, block_depth = _block(recipe, operand)
    expect_choice("target", target, [None, "float32", "packed"])
    leading, blocks = [] if groups is None else [groups], ceil_div(depth, block_depth)
    if scales.dtype == torch.int32:
        _expect_packed(scales, [*leading, rows, ceil_div(blocks, 4)])
        return scales
    shape = [*leading, ceil_div(rows, block_rows), blocks]
    expect_tensor("scales", scales, shape, [torch.float32, torch.int32])
    if not (target == "packed" if target else _wants_packed(scales)):
        return column_major_scales(scales) if block_rows == 1 else scales
    if block_rows > 1:
        scales = scales.repeat_interleave(block_rows, -2)[..., :rows, :]
    return pack_scales(scales)
