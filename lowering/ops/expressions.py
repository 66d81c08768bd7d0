"""Pointwise ATen ops as one op, perhaps with a reduction after them. The compiler makes these.

A formula is JSON: a list of calls, each an overload's name and its arguments by name. "$3" stands
for the fourth value, where the operands come first and each call adds one. The last is the result.
"""

import json
from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

import torch
from torch import Tensor

from fusedk.lowering.ops.checks import expect, expect_choice, expect_dtype
from fusedk.lowering.ops.definition import op
from fusedk.lowering.ops.shapes import inverse_order

REDUCTIONS: dict[str, Callable[..., Tensor]] = {
    "sum": torch.sum,
    "mean": torch.mean,
    "amax": torch.amax,
    "amin": torch.amin,
}


def evaluate(formula: str, *operands: Tensor) -> Tensor:
    values = list(operands)

    def resolved(name: str, item: Any) -> Any:
        if name == "dtype":
            return getattr(torch, item)
        return values[int(item[1:])] if isinstance(item, str) and item.startswith("$") else item

    for overload, arguments in json.loads(formula):
        call: Any = reduce(getattr, overload.split("."), torch.ops.aten)
        values.append(call(**{name: resolved(name, item) for name, item in arguments.items()}))
    return values[-1]


def common_shape(operands: Sequence[Tensor]) -> Sequence[int]:
    expect(operands, "operands is empty")
    for index, x in enumerate(operands):
        expect_dtype(f"operands[{index}]", x.dtype)
    return torch.broadcast_tensors(*operands)[0].shape  # type: ignore[no-any-return]


def _map_layout(
    formula: str, operands: list[Tensor], dtype: torch.dtype, order: list[int]
) -> Tensor:
    shape = common_shape(operands)
    dense = operands[0].new_empty([shape[axis] for axis in order], dtype=dtype)
    return torch.empty_like(dense.permute(inverse_order(order)))


@op(_map_layout)
def map_expression(
    formula: str, operands: list[Tensor], dtype: torch.dtype, order: list[int]
) -> Tensor:
    """The formula of operands that broadcast, with its axes in this `order` in memory."""
    return evaluate(formula, *operands).to(dtype, copy=True)


def _reduce_layout(
    formula: str,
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
    formula: str,
    operands: list[Tensor],
    dtype: torch.dtype,
    reduction: str,
    dims: list[int],
    keepdim: bool,
) -> Tensor:
    """The formula, reduced in float32 over `dims`, which are counted from the first axis."""
    return REDUCTIONS[reduction](evaluate(formula, *operands).float(), dims, keepdim).to(dtype)
