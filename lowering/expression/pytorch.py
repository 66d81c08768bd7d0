"""An expression in PyTorch ops."""

from collections.abc import Sequence

import torch
from torch import Tensor

from fusedk.lowering.expression.ir import CONSTANT, Expression, Node, value_of_bits
from fusedk.lowering.expression.primitives import PRIMITIVES


def evaluate(expression: Expression, tensors: Sequence[Tensor]) -> Tensor:
    """Compute the expression in float32. The result broadcasts to the tensors' common shape."""
    arguments = [x.float() for x in tensors]

    def visit(node: Node, operands: list[Tensor]) -> Tensor:
        if node.primitive == CONSTANT:
            return arguments[0].new_full((), value_of_bits(node.number))
        value = PRIMITIVES[node.primitive].pytorch(*operands)
        return value if node.dtype == torch.float32 else value.to(node.dtype).float()

    return expression.fold(arguments, visit)[-1]
