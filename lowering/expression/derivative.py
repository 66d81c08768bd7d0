"""The gradients of an expression, as expressions."""

from functools import lru_cache

import torch

from fusedk.lowering.expression.ir import Expression, Term, inputs, term
from fusedk.lowering.expression.primitives import PRIMITIVES


@lru_cache(256)
def gradient(expression: Expression, index: int) -> Expression:
    """The gradient of one input, as an expression of all inputs and then the result's gradient.

    Rounding counts as the identity, as it does for autograd, and the gradient is not rounded.
    """
    *arguments, incoming = inputs(expression.arity + 1)
    values = expression.terms(arguments)
    gradients: dict[Term, Term] = {values[-1]: incoming}
    for x in reversed(values):
        if x in gradients and x.operands and (rule := PRIMITIVES[x.primitive].gradients):
            for operand, part in zip(x.operands, rule(gradients[x], x, *x.operands), strict=True):
                if part is not None:
                    gradients[operand] = gradients[operand] + part if operand in gradients else part
    found = Expression.of(gradients.get(arguments[index], term(0)), expression.arity + 1)
    calls = [node for node in expression.nodes if node.operands]
    is_rough = calls and all(node.rough and node.dtype == torch.float32 for node in calls)
    return found.roughly() if is_rough else found
