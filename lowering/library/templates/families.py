"""The elementwise, reduction and product kernels: what each computes, and on which templates."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from fusedk.lowering.checks import (
    ArgumentError,
    expect,
    expect_broadcasts,
    expect_choice,
    expect_tensor,
)
from fusedk.lowering.kernels.templates.elementwise import elementwise_templates
from fusedk.lowering.kernels.templates.reduction import Reduction, reduction_template
from fusedk.lowering.kernels.templates.template import Template
from fusedk.lowering.library.templates.kernel import Argument, Kernel, Traced
from fusedk.lowering.library.templates.product import Product

_REDUCTIONS: dict[str, Callable[..., Tensor]] = {
    "sum": torch.sum,
    "max": torch.amax,
    "min": torch.amin,
}


class ElementwiseKernel(Kernel):
    def _layout(self, value: Tensor) -> Tensor:
        return torch.empty_like(value)

    def _templates(self, traced: Traced) -> Sequence[Template[Any]]:
        return elementwise_templates(traced.problem)


class ReductionKernel(Kernel):
    def __init__(
        self, function: Callable[..., Tensor], op: Reduction, dim: int | Sequence[int] | None
    ) -> None:
        super().__init__(function)
        expect_choice("op", op, _REDUCTIONS)
        dims: Any = [dim] if isinstance(dim, int) else dim
        listed = isinstance(dims, Sequence) and dims and all(type(x) is int for x in dims)
        expect(dim is None or listed, f"dim is {dim!r}, expected None, or one or more integers")
        self._op, self._dims = op, None if dim is None else tuple(dims)

    def _reduced(self, rank: int) -> list[int]:
        if self._dims is None:
            return list(range(rank))
        dims = {dim % rank for dim in self._dims if -rank <= dim < rank}
        expect(len(dims) == len(self._dims), f"dim {self._dims} is not distinct axes among {rank}")
        return sorted(dims)

    def _layout(self, value: Tensor) -> Tensor:
        dims = self._reduced(value.ndim)
        defined = self._op == "sum" or all(value.shape[dim] for dim in dims)
        expect(defined, f"an empty axis has no {self._op}")
        return value.new_empty([n for dim, n in enumerate(value.shape) if dim not in dims])

    def _templates(self, traced: Traced) -> Sequence[Template[Any]]:
        dims = self._dims and self._reduced(traced.problem.inputs[0].ndim)
        return [reduction_template(traced.problem, self._op, dims)]

    def _finish(self, value: Tensor) -> Tensor:
        return _REDUCTIONS[self._op](value, self._reduced(value.ndim))


class ProductKernel(Kernel):
    def _operands(self, arguments: Sequence[Argument]) -> tuple[list[str], Sequence[Argument]]:
        a, b, *others = arguments if len(arguments) > 1 else [*arguments, 0.0]
        if not (isinstance(a, Tensor) and isinstance(b, Tensor)):
            raise ArgumentError("the first two arguments of a product must be its factors")
        expect_tensor("a", a, ("m", "k"))
        expect_tensor("b", b, (a.shape[1], "n"), [a.dtype])
        for index, x in enumerate(others, 2):
            if isinstance(x, Tensor):
                expect_broadcasts(f"argument {index}", x, (a.shape[0], b.shape[1]))
        return ["product"], [a @ b, *others]

    def _layout(self, value: Tensor) -> Tensor:
        return value.new_empty(value.shape)

    def _templates(self, traced: Traced) -> Sequence[Template[Any]]:
        return [Product(traced.problem, *traced.tensors[:2])]
