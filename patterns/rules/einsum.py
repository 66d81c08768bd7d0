"""Einsums, and those of them that are linear layers."""

import torch
from torch import Tensor

from fusedk.lowering import ops
from fusedk.lowering.graph.nodes import aten
from fusedk.patterns.language import argument, call, tensor
from fusedk.patterns.matcher import require, rule
from fusedk.patterns.pieces.equations import parse
from fusedk.patterns.spellings import as_dtype, require_floats

equation = argument("equation")


@rule(
    call(
        aten.einsum.default, equation, argument("operands").where(lambda xs: len(xs) > 1), keep="_"
    ),
    site="einsum",
)
def recognise_einsum(equation: str, operands: list[Tensor], result: Tensor) -> Tensor:
    require_floats(*operands)
    # The op picks its own order of contraction, whose intermediates might be out of range.
    require(len(operands) == 2 or result.dtype != torch.float16)
    return ops.einsum(equation, [as_dtype(x, result.dtype) for x in operands])


@rule(call(ops.einsum, equation, [tensor("a"), tensor("b")]))
def spell_as_linear(equation: str, a: Tensor, b: Tensor) -> Tensor:
    first, second, summed, output = parse(equation, a, b)
    x, weight = (first, second) if output[-1:] in second.labels else (second, first)
    rows = output[:-1]
    require(len(output) > 0 and x.labels == rows + summed, "the rows are permuted")
    require(weight.tensor.ndim == 2, "the weight is not a matrix")
    return ops.linear(x.tensor, weight.arranged(output[-1] + summed))


RECOGNISE = (recognise_einsum,)
AS_LINEAR = (spell_as_linear,)
