"""Whether a kernel's result is that of stock ops, but for rounding."""

from dataclasses import dataclass

import torch
from torch import Tensor

# Of a row's mean error, relative to the row's mean magnitude plus the tensor's. Stock ops round
# more often than a fused kernel, and a broken kernel is off by far more than either.
TOLERANCE = {torch.float32: 5e-3, torch.float16: 2e-2, torch.bfloat16: 5e-2}
COARSE_TOLERANCE = 1e-1  # For 8-bit floats, and the like.
_ELEMENT_MULTIPLE = 6  # One element's error can be far above its row's mean.
_ELEMENTS_AT_ONCE = 2**24  # A comparison makes several float32 copies.


@dataclass(frozen=True)
class Expected:
    values: Tensor
    tolerance: float = 0.0  # That of the operands' dtypes, if it is more than the values' own.
    noise: float = 0.0  # Values that are all below this may be what rounding left of zero.


def agrees(got: Tensor, expected: Expected) -> bool:
    """What should not be finite is ignored."""
    wanted = expected.values
    if wanted.numel() > _ELEMENTS_AT_ONCE:
        longest = max(range(wanted.ndim), key=wanted.size)
        halves = zip(got.chunk(2, longest), wanted.chunk(2, longest), strict=True)
        return all(agrees(x, Expected(y, expected.tolerance, expected.noise)) for x, y in halves)
    if not wanted.is_floating_point() or not wanted.numel():
        return torch.equal(got, wanted)
    exact = wanted.float()
    sizes, errors = (
        torch.atleast_2d(x.where(exact.isfinite(), 0).abs()) for x in (exact, got.float() - exact)
    )
    if torch.maximum(sizes, errors).max() <= expected.noise:
        return True
    tolerance = max(TOLERANCE.get(wanted.dtype, COARSE_TOLERANCE), expected.tolerance)
    floor = torch.finfo(wanted.dtype).tiny  # Some GPUs flush smaller numbers to zero.

    # A row's mean shows a small error throughout, as from a wrong scale.
    row_sizes = sizes.mean(-1)
    rows_agree = errors.mean(-1) <= tolerance * (row_sizes + row_sizes.mean()) + floor
    # It would hide a few wrong elements, as from a dropped tile.
    allowed = _ELEMENT_MULTIPLE * tolerance * (sizes + _surrounding_rms(sizes)) + floor
    return bool(rows_agree.all() & (errors <= allowed).all())


def _surrounding_rms(x: Tensor) -> Tensor:
    """Rounding errors follow the largest operands, which may be a row's or a column's."""
    squares = x.square()
    rows, columns = squares.mean(-1, keepdim=True), squares.mean(-2, keepdim=True)
    return torch.maximum(rows.clamp(min=rows.mean()), columns).sqrt()
