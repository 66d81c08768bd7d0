"""GPU kernels from small pointwise PyTorch functions. docs/templates.md is the manual."""

from collections.abc import Callable, Sequence

from torch import Tensor

from fusedk.lowering.kernels.templates.configs import Config1D, Config2D, ProductConfig
from fusedk.lowering.kernels.templates.reduction import Reduction
from fusedk.lowering.kernels.templates.template import Description
from fusedk.lowering.library.templates import families
from fusedk.lowering.library.templates.kernel import Kernel

__all__ = [
    "Config1D",
    "Config2D",
    "Description",
    "Kernel",
    "ProductConfig",
    "elementwise",
    "product",
    "reduce",
]


def elementwise(function: Callable[..., Tensor]) -> Kernel:
    """A kernel for `function(*arguments)`."""
    return families.ElementwiseKernel(function)


def reduce(
    function: Callable[..., Tensor], op: Reduction = "sum", dim: int | Sequence[int] | None = None
) -> Kernel:
    """A kernel for the sum, maximum or minimum of `function(*arguments)` over `dim`, or all."""
    return families.ReductionKernel(function, op, dim)


def product(function: Callable[..., Tensor] = lambda ab: ab) -> Kernel:
    """A kernel that is called with `a, b, *others`, for `function(a @ b, *others)`."""
    return families.ProductKernel(function)
