"""A pointwise expression as one op, perhaps with a reduction after it.

The argument `expression` is an `Expression`, serialised.
"""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from fusedk.lowering.checks import FLOATS, INDICES, expect, expect_choice, expect_dtype
from fusedk.lowering.expression.ir import Expression
from fusedk.lowering.expression.pytorch import evaluate
from fusedk.lowering.ops.definition import op
from fusedk.lowering.shapes import inverse_order

READABLE = (*FLOATS, *INDICES, torch.bool, torch.uint8)
REDUCTIONS: dict[str, Callable[..., Tensor]] = {
    "sum": torch.sum,
    "mean": torch.mean,
    "amax": torch.amax,
    "amin": torch.amin,
}


def _evaluate(expression: str, operands: list[Tensor]) -> Tensor:
    return evaluate(Expression.parse(expression), operands).expand(common_shape(operands))


def common_shape(operands: Sequence[Tensor]) -> Sequence[int]:
    expect(operands, "operands is empty")
    for index, x in enumerate(operands):
        expect_dtype(f"operands[{index}]", x.dtype, READABLE)
    return torch.broadcast_tensors(*operands)[0].shape  # type: ignore[no-any-return]


def _map_layout(
    expression: str, operands: list[Tensor], dtype: torch.dtype, order: list[int]
) -> Tensor:
    shape = common_shape(operands)
    dense = operands[0].new_empty([shape[axis] for axis in order], dtype=dtype)
    return torch.empty_like(dense.permute(inverse_order(order)))


@op(_map_layout)
def map_expression(
    expression: str, operands: list[Tensor], dtype: torch.dtype, order: list[int]
) -> Tensor:
    """A pointwise expression of operands that broadcast, with its axes in `order` in memory."""
    return _evaluate(expression, operands).to(dtype, copy=True)


def _reduce_layout(
    expression: str,
    operands: list[Tensor],
    dtype: torch.dtype,
    reduction: str,
    dims: list[int],
    keepdim: bool,
) -> Tensor:
    expect_choice("reduction", reduction, REDUCTIONS)
    sizes = enumerate(common_shape(operands))
    shape = [1 if dim in dims else n for dim, n in sizes if keepdim or dim not in dims]
    return operands[0].new_empty(shape, dtype=dtype)


@op(_reduce_layout)
def reduce_expression(
    expression: str,
    operands: list[Tensor],
    dtype: torch.dtype,
    reduction: str,
    dims: list[int],
    keepdim: bool,
) -> Tensor:
    """A pointwise expression, reduced in float32 over `dims`, which count from the first axis."""
    return REDUCTIONS[reduction](_evaluate(expression, operands), dims, keepdim).to(dtype)
