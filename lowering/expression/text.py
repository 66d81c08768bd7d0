"""An expression as text for people to read. It leaves the rounding out."""

from collections import Counter
from collections.abc import Sequence

from fusedk.lowering.expression.ir import CAST, CONSTANT, Expression, Node, value_of_bits
from fusedk.lowering.expression.primitives import PRIMITIVES

# How tightly each symbol binds. Names and calls bind most, and comparisons least.
_BINDING = {"+": 1, "-": 1, "*": 2, "/": 2, "**": 3}
_ATOM = 4
_Text = tuple[str, int]


def as_text(expression: Expression, names: Sequence[str]) -> str:
    """Write it as in `t1 = y * a; t1 * sigmoid(t1)`, where what is used twice gets a name."""
    uses = Counter(expression.nodes[place] for x in expression.nodes for place in x.operands)
    statements: list[str] = []

    def visit(node: Node, operands: list[_Text]) -> _Text:
        if node.primitive == CONSTANT:
            return f"{value_of_bits(node.number):.6g}", _ATOM
        text, binding = _spelt(node, operands)
        if uses[node] < 2 or text.isidentifier():
            return text, binding
        name = f"t{len(statements) + 1}"
        statements.append(f"{name} = {text}")
        return name, _ATOM

    result, _ = expression.fold([(name, _ATOM) for name in names], visit)[-1]
    return "; ".join([*statements, result])


def _spelt(node: Node, operands: list[_Text]) -> _Text:
    if node.primitive == CAST:
        return operands[0]
    if node.primitive == "neg":
        return f"-{_bracketed(operands[0], _ATOM)}", _BINDING["*"]
    if symbol := PRIMITIVES[node.primitive].symbol:
        binding = _BINDING.get(symbol, 0)
        left = _bracketed(operands[0], binding + (symbol not in "+-*/"))
        return f"{left} {symbol} {_bracketed(operands[1], binding + 1)}", binding
    return f"{node.primitive}({', '.join(text for text, _ in operands)})", _ATOM


def _bracketed(operand: _Text, least_binding: int) -> str:
    text, binding = operand
    return text if binding >= least_binding else f"({text})"
