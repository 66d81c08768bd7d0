"""Describing strided tensors to kernels."""

import math
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from fusedk.lowering.kernels.records import supported

VECTOR_BYTES = 16


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def power_of_two_above(n: int) -> int:
    """The least power of two that is at least `n`."""
    return 1 << max(n - 1, 0).bit_length()


def is_vectorised(x: Tensor, vector: int) -> bool:
    """Whether each row of `x` can be moved `vector` elements at a time."""
    aligned = min(vector, VECTOR_BYTES // x.element_size())
    outer = (stride for size, stride in zip(x.shape[:-1], x.stride(), strict=False) if size > 1)
    whole = x.stride(-1) == 1 and x.shape[-1] % vector == 0
    return vector == 1 or (whole and math.gcd(int(x.storage_offset()), *outer) % aligned == 0)


def widest_vector(tensors: Sequence[Tensor | None], divides: int = 0) -> int:
    """The most elements that fit in a vector of the first tensor, and that all can be moved by."""
    given = [x for x in tensors if x is not None]
    vector = math.gcd(VECTOR_BYTES // given[0].element_size(), divides)
    while not all(is_vectorised(x, vector) for x in given):
        vector //= 2
    return vector


def as_rows(**tensors: Tensor | None) -> tuple[int, dict[str, Any]]:
    """RANK, and the `Shape` and `Rows` of portable/rows.h for tensors with the same leading axes."""
    given = [x for x in tensors.values() if x is not None]
    sizes: list[int] = []
    axes: list[int] = []  # The innermost of each run of axes that every tensor can step as one.
    for axis, size in enumerate(given[0].shape[:-1]):
        if size == 1:
            continue
        if axes and all(x.stride(axes[-1]) == size * x.stride(axis) for x in given):
            sizes[-1], axes[-1] = sizes[-1] * size, axis
        else:
            sizes.append(size)
            axes.append(axis)
    sizes, axes = sizes or [1], axes or [0]
    supported(math.prod(sizes) < 2**32, "the tensors have too many rows")
    params: dict[str, Any] = {"shape": {"rows": math.prod(sizes), "sizes": sizes}}
    for name, x in tensors.items():
        strides = [0 if x is None else x.stride(axis) for axis in axes]
        params[name] = {"data": x, "strides": strides, "step": 0 if x is None else x.stride(-1)}
    return len(sizes), params


def row_stride(x: Tensor, name: str) -> int:
    """The distance between the rows of `x`, read as a matrix."""
    rank, params = as_rows(x=x)
    contiguous = x.stride(-1) == 1 or x.shape[-1] == 1
    supported(rank == 1 and contiguous, f"the rows of {name} are not contiguous and evenly spaced")
    return int(params["x"]["strides"][0])
