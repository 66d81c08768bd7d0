"""An expression as a C++ function. Only numbers reach the text, never a user's name."""

import math
from collections.abc import Sequence
from functools import lru_cache

import torch

from fusedk.lowering.codegen.source import Function
from fusedk.lowering.expression.ir import CONSTANT, Expression, Node, value_of_bits
from fusedk.lowering.expression.primitives import PRIMITIVES
from fusedk.lowering.torch_internals import without_dispatch_modes

_TYPES = {torch.float16: "f16", torch.bfloat16: "bf16"}
_ON_PAIRS = {"add": "add_pairs", "mul": "multiply_pairs"}


@lru_cache(1024)
def as_cpp(
    expression: Expression, parameters: str, names: Sequence[str], stored: torch.dtype | None = None
) -> Function:
    """The expression in C++, with inputs `names`. If `stored`, the store does the last rounding."""
    statements: list[str] = []

    def visit(node: Node, operands: list[str]) -> str:
        if node.primitive == CONSTANT:
            return _literal(node.number)
        value = PRIMITIVES[node.primitive].cpp.format(*operands, rough=str(node.rough).lower())
        if node.dtype in _TYPES and not (node is expression.nodes[-1] and node.dtype == stored):
            value = f"rounded_to<{_TYPES[node.dtype]}>({value})"
        statements.append(f"const float v{len(statements)} = {value};")
        return f"v{len(statements) - 1}"

    result = expression.fold(names, visit)[-1]
    return Function("float", parameters, (*statements, f"return {result};"))


def works_on_pairs(expression: Expression, dtype: torch.dtype) -> bool:
    """Whether packed instructions on pairs of `dtype` give the very same values."""
    return all(
        _as_pair(node.number, dtype) is not None
        if node.primitive == CONSTANT
        else not node.operands or (node.primitive in _ON_PAIRS and node.dtype == dtype)
        for node in expression.nodes
    )


def as_cpp_on_pairs(
    expression: Expression, parameters: str, names: Sequence[str], dtype: torch.dtype
) -> Function:
    """An expression that `works_on_pairs`, as C++ on words that each hold two 16-bit numbers."""
    statements: list[str] = []

    def visit(node: Node, operands: list[str]) -> str:
        if node.primitive == CONSTANT:
            return f"{_as_pair(node.number, dtype):#x}u"
        value = f"{_ON_PAIRS[node.primitive]}<{_TYPES[dtype]}>({', '.join(operands)})"
        statements.append(f"const u32 v{len(statements)} = {value};")
        return f"v{len(statements) - 1}"

    result = expression.fold(names, visit)[-1]
    return Function("u32", parameters, (*statements, f"return {result};"), "hopper/pairs.h")


def _as_pair(bits: int, dtype: torch.dtype) -> int | None:
    """The number twice in one word, or None unless the dtype holds it exactly."""
    value = value_of_bits(bits)
    with without_dispatch_modes():
        narrow = torch.tensor(value, dtype=dtype, device="cpu")
        return int(narrow.view(torch.uint16)) * 0x10001 if float(narrow) == value else None


def _literal(bits: int) -> str:
    value = value_of_bits(bits)
    return f"({value!r}f)" if math.isfinite(value) else f"bits_as_float({bits:#x}u)"
