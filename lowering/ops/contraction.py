"""Contractions in Einstein notation."""

import torch
from torch import Tensor

from fusedk.lowering.checks import ArgumentError, expect, expect_dtype
from fusedk.lowering.ops.definition import op


def _left_to_right(equation: str, operands: list[Tensor]) -> Tensor:
    """Contract in the written order. `torch.einsum` would search, and specialise symbolic sizes."""
    result: Tensor = torch.ops.aten.einsum(equation, operands)
    return result


def result_of(equation: str, operands: list[Tensor]) -> Tensor:
    expect(len(operands) > 1, f"operands has {len(operands)} tensors, expected two or more")
    expect_dtype("operands[0]", operands[0].dtype)
    for index, operand in enumerate(operands):
        expect_dtype(f"operands[{index}]", operand.dtype, [operands[0].dtype])
    shapes = [x.new_empty_strided(x.shape, x.stride(), device="meta") for x in operands]
    try:
        result = _left_to_right(equation, shapes)
    except RuntimeError as error:
        raise ArgumentError(f"equation {equation!r} does not fit the operands: {error}") from None
    return torch.empty_like(result, device=operands[0].device)


@op(result_of)
def einsum(equation: str, operands: list[Tensor]) -> Tensor:
    """`torch.einsum` of a list of two or more tensors, which have one dtype."""
    return _left_to_right(equation, operands)
