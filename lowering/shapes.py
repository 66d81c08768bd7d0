"""Questions about sizes and strides, answered without adding a guard to a symbolic size."""

from collections.abc import Sequence
from typing import Any, TypeVar

from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true

Size = TypeVar("Size", int, Tensor)


def ceil_div(size: Size, divisor: int) -> Size:
    return (size + divisor - 1) // divisor


def same(a: Any, b: Any) -> bool:
    """Whether two sizes are equal for every input."""
    return statically_known_true(a == b)


def same_shape(a: Sequence[Any], b: Sequence[Any]) -> bool:
    return len(a) == len(b) and all(map(same, a, b))


def same_strides(a: Tensor, b: Tensor) -> bool:
    """Whether two tensors of one shape are laid out alike. A stride never taken does not count."""
    steps = zip(a.shape, a.stride(), b.stride(), strict=True)
    return same(a.numel(), 0) or all(same(n, 1) or same(s, t) for n, s, t in steps)


def same_layout(a: Tensor, b: Tensor) -> bool:
    return a.dtype == b.dtype and same_shape(a.shape, b.shape) and same_strides(a, b)


def example_size(size: Any) -> int | None:
    """The value of a size in the example being traced; None if it depends on data."""
    return size if isinstance(size, int) else size.node.hint


def axis_order(x: Tensor) -> list[int]:
    """The axes of `x`, from the outermost in memory to the innermost."""
    strides = [example_size(stride) for stride in x.stride()]
    if None in strides:
        return list(range(x.ndim))
    return sorted(range(x.ndim), key=lambda axis: -(strides[axis] or 0))


def as_matrix(x: Tensor) -> Tensor:
    """`x` with its leading axes merged. A size of -1 would be ambiguous where `x` is empty."""
    return x.reshape(x.shape[:-1].numel(), x.shape[-1])


def inverse_order(order: Sequence[int]) -> list[int]:
    return sorted(range(len(order)), key=order.__getitem__)


def dense_in_order(x: Tensor, order: Sequence[int]) -> Tensor:
    """`x` with its axes in this order in memory, copied if they are not."""
    return x.permute(*order).contiguous().permute(*inverse_order(order))


def with_strides(x: Tensor, like: Tensor) -> Tensor:
    """`x`, laid out as the dense tensor `like`."""
    return x if same_strides(x, like) else dense_in_order(x, axis_order(like))
