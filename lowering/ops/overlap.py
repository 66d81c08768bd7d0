"""Whether strided tensors share an address. Slices of one buffer may interleave and share none."""

from collections.abc import Collection, Mapping, Sequence
from functools import lru_cache

from torch import Tensor

from fusedk.lowering.checks import expect, expect_writable
from fusedk.lowering.shapes import example_size
from fusedk.lowering.torch_internals import storage_of

Axes = tuple[tuple[int, int], ...]  # The stride in bytes and the last index of each.
Term = tuple[int, int, int]  # A stride, and the least and the most times that it may be taken.


def expect_apart(arguments: Mapping[str, object], written: Collection[str]) -> None:
    """Check that no written element shares its address with any other element."""
    tensors = {name: x for name, x in arguments.items() if isinstance(x, Tensor)}
    for name in (name for name in written if name in tensors):
        x = tensors[name]
        expect_writable(name, x)
        expect(not (_is_placed(x) and _repeats(_axes(x))), f"elements of {name} overlap")
        for other, y in tensors.items():
            expect(other == name or not overlap(x, y), f"{name} overlaps {other} in memory")


def overlap(a: Tensor, b: Tensor) -> bool:
    """Whether they share an address. Symbolic layouts pass unguarded, to be checked at run time."""
    if storage_of(a) != storage_of(b) or not (_is_placed(a) and _is_placed(b)):
        return False
    start_a, start_b = (int(x.storage_offset()) * x.element_size() for x in (a, b))
    return _meet(_axes(a), _axes(b), start_b - start_a)


def overlaps_itself(x: Tensor) -> bool:
    """Whether two elements have one address. Symbolic sizes are taken as the example has them."""
    sizes, strides = ([example_size(n) for n in part] for part in (x.shape, x.stride()))
    steps = [(stride, n - 1) for n, stride in zip(sizes, strides, strict=True) if n and n > 1]
    known = sorted((step for step in steps if step[0] is not None), reverse=True)
    return 0 not in sizes and (any(not stride for stride, _ in known) or _repeats(tuple(known)))


def _is_placed(x: Tensor) -> bool:
    known = all(isinstance(n, int) for n in (*x.shape, *x.stride(), x.storage_offset()))
    return known and x.numel() > 0


def _axes(x: Tensor) -> Axes:
    """Describe `x` by byte strides, largest first, with an element's bytes as one more axis."""
    size = x.element_size()
    steps = ((stride * size, n - 1) for n, stride in zip(x.shape, x.stride(), strict=True))
    return tuple(sorted((step for step in (*steps, (1, size - 1)) if all(step)), reverse=True))


@lru_cache(1024)
def _repeats(axes: Axes) -> bool:
    """Whether steps along one axis can be undone along those with smaller strides."""
    terms = [(stride, -last, last) for stride, last in axes]
    return any(
        _reaches([(stride, 1, last), *terms[i + 1 :]], 0) for i, (stride, last) in enumerate(axes)
    )


@lru_cache(1024)
def _meet(a: Axes, b: Axes, distance: int) -> bool:
    def steps(axes: Axes, stride: int) -> int:
        return sum(last for each, last in axes if each == stride)

    strides = sorted({stride for stride, _ in a + b}, reverse=True)
    return _reaches([(s, -steps(b, s), steps(a, s)) for s in strides], distance)


def _reaches(terms: Sequence[Term], distance: int) -> bool:
    """Whether the strides, largest first, can add up to the distance."""
    if not terms:
        return distance == 0
    (stride, least, most), *rest = terms
    low, high = sum(s * n for s, n, _ in rest), sum(s * n for s, _, n in rest)
    counts = range(
        max(least, -((high - distance) // stride)), min(most, (distance - low) // stride) + 1
    )
    return any(_reaches(rest, distance - count * stride) for count in counts)
