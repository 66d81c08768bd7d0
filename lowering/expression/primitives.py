"""The functions that expressions are made of, each in every language and with its derivative."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from fusedk.lowering.expression.ir import CAST, Expression, Term, call, where

# From the gradient of the result, the result and the operands, to the gradient of each operand.
Rule = Callable[..., Sequence[Term | None]]


@dataclass(frozen=True)
class Primitive:
    """A scalar operation. portable/expression/functions.h has the C++ that a platform lacks."""

    cpp: str
    pytorch: Callable[..., Tensor]
    gradients: Rule | None = None  # None where the result is constant nearly everywhere.
    instructions: int = 1  # About so many, for each element on a GPU.
    symbol: str = ""  # If text has it between its two operands.


def _comparison(symbol: str, test: Callable[[Tensor, Tensor], Tensor]) -> Primitive:
    cpp = f"{{0}} {symbol} {{1}} ? 1.0f : 0.0f"
    return Primitive(cpp, lambda a, b: test(a, b).to(a.dtype), symbol=symbol)


def _of_the_larger(incoming: Term, a: Term, b: Term) -> tuple[Term, Term]:
    """The gradients of a maximum, which equal operands share."""
    share = where(call("eq", a, b), incoming * 0.5, incoming)
    return where(a < b, 0, share), where(b < a, 0, share)


def _of_power(incoming: Term, y: Term, x: Term, exponent: Term) -> tuple[Term, Term]:
    of_base = incoming * exponent * call("pow", x, exponent - 1)
    is_flat = call("eq", x, 0) * (exponent >= 0)
    return where(call("eq", exponent, 0), 0, of_base), where(
        is_flat, 0, incoming * y * call("log", x)
    )


def _of_atan2(incoming: Term, _: Term, a: Term, b: Term) -> tuple[Term, Term]:
    scale = incoming / (a * a + b * b)
    return b * scale, -a * scale


def _of_silu(incoming: Term, y: Term, x: Term) -> list[Term]:
    share = call("sigmoid", x)
    return [incoming * (share + y * (1 - share))]


def _bell(x: Term, spread: float, height: float) -> Term:
    return call("exp", x * x * -spread) * height


PRIMITIVES = {
    CAST: Primitive("{0}", lambda x: x, lambda g, y, x: [g], 0),
    "add": Primitive("{0} + {1}", torch.add, lambda g, y, a, b: [g, g], symbol="+"),
    "sub": Primitive("{0} - {1}", torch.sub, lambda g, y, a, b: [g, -g], symbol="-"),
    "mul": Primitive("{0} * {1}", torch.mul, lambda g, y, a, b: [g * b, g * a], symbol="*"),
    "div": Primitive("{0} / {1}", torch.div, lambda g, y, a, b: [g / b, -g * (a / b / b)], 12, "/"),
    "pow": Primitive("powf({0}, {1})", torch.pow, _of_power, 80, "**"),
    "neg": Primitive("-{0}", torch.neg, lambda g, y, x: [-g], 0),
    "abs": Primitive("fabsf({0})", torch.abs, lambda g, y, x: [g * ((x > 0) - (x < 0))], 0),
    "sqrt": Primitive("sqrtf({0})", torch.sqrt, lambda g, y, x: [g / (y * 2)], 12),
    "rsqrt": Primitive("inverse_root({0})", torch.rsqrt, lambda g, y, x: [g * y * y * y * -0.5], 4),
    "exp": Primitive("exponential<{rough}>({0})", torch.exp, lambda g, y, x: [g * y], 6),
    "expm1": Primitive("exp_less_one({0})", torch.expm1, lambda g, y, x: [g * (y + 1)], 40),
    "log": Primitive("logf({0})", torch.log, lambda g, y, x: [g / x], 25),
    "log1p": Primitive("log_one_plus({0})", torch.log1p, lambda g, y, x: [g / (x + 1)], 40),
    "sin": Primitive("sinf({0})", torch.sin, lambda g, y, x: [g * call("cos", x)], 100),
    "cos": Primitive("cosf({0})", torch.cos, lambda g, y, x: [-g * call("sin", x)], 100),
    "atan2": Primitive("atan2f({0}, {1})", torch.atan2, _of_atan2, 60),
    "tanh": Primitive("tanhf({0})", torch.tanh, lambda g, y, x: [g * (1 - y * y)], 16),
    "sigmoid": Primitive(
        "logistic<{rough}>({0})", torch.sigmoid, lambda g, y, x: [g * (y * (1 - y))], 5
    ),
    "silu": Primitive("{0} * logistic<{rough}>({0})", torch.nn.functional.silu, _of_silu, 6),
    "erf": Primitive(
        "erff({0})", torch.erf, lambda g, y, x: [g * _bell(x, 1, 2 / math.sqrt(math.pi))], 25
    ),
    "erfc": Primitive(
        "erfcf({0})", torch.erfc, lambda g, y, x: [g * _bell(x, 1, -2 / math.sqrt(math.pi))], 45
    ),
    "normal_cdf": Primitive(
        "normal_below<{rough}>({0})",
        lambda x: 0.5 + 0.5 * torch.erf(x * math.sqrt(0.5)),
        lambda g, y, x: [g * _bell(x, 0.5, 1 / math.sqrt(math.tau))],
        9,
    ),
    "fmod": Primitive("fmodf({0}, {1})", torch.fmod, lambda g, y, a, b: [g, g * (y - a) / b], 60),
    "floor": Primitive("floorf({0})", torch.floor),
    "round": Primitive("rintf({0})", torch.round),
    "maximum": Primitive(
        "maximum({0}, {1})", torch.maximum, lambda g, y, a, b: _of_the_larger(g, a, b), 3
    ),
    "minimum": Primitive(
        "minimum({0}, {1})", torch.minimum, lambda g, y, a, b: _of_the_larger(g, -a, -b), 3
    ),
    "where": Primitive(
        "{0} != 0.0f ? {1} : {2}",
        lambda condition, a, b: torch.where(condition != 0, a, b),
        lambda g, y, condition, a, b: [None, where(condition, g, 0), where(condition, 0, g)],
    ),
    "lt": _comparison("<", torch.lt),
    "le": _comparison("<=", torch.le),
    "eq": _comparison("==", torch.eq),
    "ne": _comparison("!=", torch.ne),
}


def instructions(expression: Expression) -> int:
    """About how many instructions a GPU needs for each element."""
    calls = [node for node in expression.nodes if node.operands]
    roundings = sum(node.dtype != torch.float32 for node in calls)
    return sum(PRIMITIVES[node.primitive].instructions for node in calls) + 2 * roundings
