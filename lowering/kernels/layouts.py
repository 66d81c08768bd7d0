"""Describing strided tensors to kernels."""

import math
from collections.abc import Iterable, Sequence
from itertools import repeat
from typing import Any

import torch
from torch import Tensor

from fusedk.lowering.kernels.records import supported
from fusedk.lowering.runtime.platform import Unsupported
from fusedk.lowering.shapes import axis_order, inverse_order, same_layout
from fusedk.lowering.torch_internals import storage_of

VECTOR_BYTES = 16
REGROUPED = "the rows are regrouped between two steps"
_CACHED_ELEMENTS = 2**18


def power_of_two_above(n: int) -> int:
    """The least power of two that is at least `n`."""
    return 1 << max(n - 1, 0).bit_length()


def bit_mask(flags: Iterable[object]) -> int:
    """The integer whose bit `i` is set if flag `i` is true."""
    return sum(1 << index for index, flag in enumerate(flags) if flag)


def token_count(x: Tensor) -> int:
    return math.prod(x.shape[:-1])


def _leading_strides(x: Tensor) -> list[int]:
    """The strides before the last, of the axes that have more than one element."""
    return [stride for size, stride in zip(x.shape[:-1], x.stride(), strict=False) if size > 1]


def _has_aligned_rows(x: Tensor, elements: int) -> bool:
    """Whether each row is contiguous, and starts at a multiple of so many elements."""
    starts = math.gcd(int(x.storage_offset()), *_leading_strides(x))
    return x.stride(-1) == 1 and starts % elements == 0


def is_vectorised(x: Tensor, vector: int) -> bool:
    """Whether each row of `x` can be moved `vector` elements at a time."""
    aligned = min(vector, VECTOR_BYTES // x.element_size())
    return vector == 1 or (x.shape[-1] % vector == 0 and _has_aligned_rows(x, aligned))


def widest_vector(tensors: Sequence[Tensor | None], divides: int = 0) -> int:
    """The most elements that fit in a vector of the first tensor, and that all can be moved by."""
    given = [x for x in tensors if x is not None]
    vector = math.gcd(VECTOR_BYTES // given[0].element_size(), divides)
    while not all(is_vectorised(x, vector) for x in given):
        vector //= 2
    return vector


def reinterpreted(x: Tensor, dtype: torch.dtype) -> Tensor:
    """View aligned rows as another dtype. `Tensor.view` would also check strides never taken."""
    strides = [0 if size == 1 else stride for size, stride in zip(x.shape, x.stride(), strict=True)]
    return x.as_strided(x.shape, [*strides[:-1], 1]).view(dtype)


def fits_tma(x: Tensor) -> bool:
    """Whether a `TensorMap` can describe `x`."""
    return x.element_size() == 2 and x.numel() > 0 and _has_aligned_rows(x, 8)


def strided(x: Tensor | None, names: Sequence[str]) -> dict[str, Any]:
    """A kernel's struct of a pointer and named strides."""
    return {"data": x} | dict(zip(names, x.stride() if x is not None else repeat(0), strict=False))


def viewed(x: Tensor, shape: Sequence[int], refusal: str) -> Tensor:
    """View `x` in this shape, or refuse the problem if its strides do not allow that."""
    try:
        return x.view(shape)
    except (RuntimeError, ValueError):
        raise Unsupported(refusal) from None


def viewed_as_matrix(x: Tensor, name: str) -> Tensor:
    """View `x` with its leading axes merged into one. A refusal calls it `name`."""
    return viewed(x, (token_count(x), x.shape[-1]), f"the rows of {name} are not evenly spaced")


def viewed_alike(x: Tensor, base: Tensor, view: Tensor) -> Tensor:
    """Permute the leading axes of `x`, which has the shape of `base`, as `view` permutes `base`."""
    strides = dict(zip(zip(base.shape[:-1], base.stride(), strict=False), x.stride(), strict=False))
    axes = list(zip(view.shape[:-1], view.stride(), strict=False))
    ends = [(t.numel(), t.storage_offset(), t.shape[-1], t.stride(-1)) for t in (base, view)]
    permuted = ends[0] == ends[1] and all(axis[0] == 1 or axis in strides for axis in axes)
    supported(permuted, REGROUPED)
    return x.as_strided(view.shape, [*(strides.get(axis, 0) for axis in axes), x.stride(-1)])


def as_rows(least_rank: int = 1, /, **tensors: Tensor | None) -> tuple[int, dict[str, Any]]:
    """RANK, and the `Shape` and `Rows` of portable/rows.h, for tensors with equal leading axes.

    Rows are numbered in the order that the first tensor has them in memory.
    """
    given = [x for x in tensors.values() if x is not None]
    sizes: list[int] = []
    axes: list[int] = []  # The innermost of each run of axes that every tensor can step as one.
    for axis in sorted(range(given[0].ndim - 1), key=given[0].stride, reverse=True):
        if (size := given[0].shape[axis]) == 1:
            continue
        if axes and all(x.stride(axes[-1]) == size * x.stride(axis) for x in given):
            sizes[-1], axes[-1] = sizes[-1] * size, axis
        else:
            sizes.append(size)
            axes.append(axis)
    spare = least_rank - len(sizes)
    sizes, axes = [1] * spare + sizes, [0] * spare + axes
    supported(math.prod(sizes) < 2**32, "the tensors have too many rows")
    params: dict[str, Any] = {"shape": {"rows": math.prod(sizes), "sizes": sizes}}
    for name, x in tensors.items():
        strides = [0 if x is None else x.stride(axis) for axis in axes]
        params[name] = {"data": x, "strides": strides, "step": 0 if x is None else x.stride(-1)}
    return len(sizes), params


def row_stride(x: Tensor, name: str) -> int:
    """The distance between the rows of `x`, read as a matrix."""
    rank, params = as_rows(x=x)
    strides = _leading_strides(x)
    supported(strides == sorted(strides, reverse=True), f"the rows of {name} are out of order")
    contiguous = x.stride(-1) == 1 or x.shape[-1] == 1
    supported(rank == 1 and contiguous, f"the rows of {name} are not contiguous and evenly spaced")
    return int(params["x"]["strides"][0])


def in_memory_order(x: Tensor, leader: Tensor) -> Tensor:
    """Permute `x`, which has the shape of `leader`, into the order of `leader`'s axes in memory."""
    return x.permute(axis_order(leader))


def shaped_like(x: Tensor, leader: Tensor) -> Tensor:
    """The inverse of `in_memory_order`, for `x` with any shape that has as many elements."""
    order = axis_order(leader)
    return viewed(x, leader.permute(order).shape, REGROUPED).permute(inverse_order(order))


def is_same_view(a: Tensor, b: Tensor) -> bool:
    starts_alike = storage_of(a) == storage_of(b) and a.storage_offset() == b.storage_offset()
    return starts_alike and same_layout(a, b)


def is_dense(x: Tensor) -> bool:
    return in_memory_order(x, x).is_contiguous()


def covers(view: Tensor, x: Tensor) -> bool:
    """Whether a view of the dense tensor `x` has each of its elements once."""
    alike = view.numel() == x.numel() and view.storage_offset() == x.storage_offset()
    return alike and is_dense(view) and is_dense(x)


def distinct_elements(x: Tensor) -> int:
    return torch.Size(n for n, stride in zip(x.shape, x.stride(), strict=True) if stride).numel()


def is_coalesced(x: Tensor) -> bool:
    """Whether a row kernel reads it well. In a large strided one, each element costs a sector."""
    return distinct_elements(x) <= _CACHED_ELEMENTS or x.stride(-1) <= 1


def check_coalesced(tensors: Sequence[Tensor]) -> None:
    supported(all(map(is_coalesced, tensors)), "a large tensor is transposed or strided")
