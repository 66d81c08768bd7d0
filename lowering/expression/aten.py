"""ATen's pointwise ops in primitives. Each function takes the op's arguments, by their names."""

import math
from collections.abc import Callable
from functools import partial

from fusedk.lowering.expression.ir import Operand, Term, call, term, where


def _times(x: Operand, alpha: float) -> Operand:
    return x if alpha == 1 else term(x) * alpha


def _power(self: Operand, exponent: Operand) -> Term:
    """Torch special-cases these exponents, with other results at infinity and -0."""
    x = term(self)
    special: dict[Operand, Term] = {1: x, 2: x * x, 3: x * x * x, -1: 1 / x, -2: 1 / (x * x)}
    special |= {0.5: call("sqrt", x), -0.5: call("rsqrt", x)}
    return special.get(exponent, call("pow", x, exponent))


def _gelu(self: Term, approximate: str) -> Term:
    if approximate == "none":
        return self * call("normal_cdf", self)
    slope = 2 * math.sqrt(2 / math.pi)  # (1 + tanh(u)) / 2 is sigmoid(2 u).
    return self * call("sigmoid", self * (self * (0.044715 * slope) * self + slope))


def _clamp(self: Term, min: Operand | None = None, max: Operand | None = None) -> Term:
    """A value that lies on a bound has its gradient. A bound that is NaN gives NaN."""

    def bounded(x: Term, bound: Operand, is_beyond: Term) -> Term:
        y = where(is_beyond, bound, x)
        may_be_nan = isinstance(bound, Term) or math.isnan(bound)
        return where(call("ne", bound, bound), bound, y) if may_be_nan else y

    x = self if min is None else bounded(self, min, self < min)
    return x if max is None else bounded(x, max, x > max)


def _softplus(self: Term, beta: float = 1, threshold: float = 20) -> Term:
    scaled = term(_times(self, beta))
    # The branch that is not taken must stay finite, or its gradient of 0 would become NaN.
    smooth = call("log1p", call("exp", where(scaled > threshold, 0, scaled)))
    return where(scaled > threshold, self, _times(smooth, 1 / beta))


def _log_sigmoid(self: Term) -> Term:
    return call("minimum", self, 0) - call("log1p", call("exp", -call("abs", self)))


def _sinh(self: Term) -> Term:
    half = call("expm1", call("abs", self) * 0.5)  # Its square would overflow before sinh does.
    size = half * (half * 0.5 + 1) * (1 / ((half + 1) * (half + 1)) + 1)
    return where(self < 0, -size, size)


def _cosh(self: Term) -> Term:
    root = call("exp", call("abs", self) * 0.5)
    return root * 0.5 * root + 0.5 / (root * root)


def _cosine_of_arcsine(x: Term) -> Term:
    return call("sqrt", (1 - x) * (x + 1))


def _remainder(self: Operand, other: Operand) -> Term:
    """The remainder with the sign of the divisor, where C's has that of the dividend."""
    rest = call("fmod", self, other)
    return where(_is_true(rest) * call("ne", rest < 0, term(other) < 0), rest + other, rest)


def _truncated(x: Term) -> Term:
    return where(x < 0, -call("floor", -x), call("floor", x))


def _divide(self: Operand, other: Operand, rounding_mode: str | None = None) -> Term:
    """Divide as torch does. Flooring the rounded quotient would give 1 // 0.1 as 10, not 9."""
    quotient = term(self) / other
    if not rounding_mode and not isinstance(other, Term) and 1e-30 < abs(other) < 1e30:
        return term(self) * (1 / other)  # As torch does on a GPU.
    if rounding_mode != "floor":
        return _truncated(quotient) if rounding_mode else quotient
    whole = call("round", (term(self) - call("fmod", self, other)) / other)
    wraps = call("ne", _remainder(self, other), call("fmod", self, other))
    return where(call("eq", other, 0), quotient, whole - wraps)


def _hypotenuse(self: Term, other: Operand) -> Term:
    """The hypotenuse, scaled so that no square overflows."""
    a, b = call("abs", self), call("abs", other)
    larger, ratio = call("maximum", a, b), call("minimum", a, b) / call("maximum", a, b)
    scaled = where(
        call("eq", a, b), larger * math.sqrt(2), larger * call("sqrt", ratio * ratio + 1)
    )
    return where(call("eq", a, math.inf) + call("eq", b, math.inf), math.inf, scaled)


def _asinh(self: Term) -> Term:
    x = call("abs", self)
    small = call("log1p", x + x * (x / (_hypotenuse(x, 1) + 1)))
    size = where(x > 1e9, call("log", x) + math.log(2), small)
    return where(self < 0, -size, size)


def _ignoring_nan(primitive: str, self: Term, other: Term) -> Term:
    both = where(call("ne", other, other), self, call(primitive, self, other))
    return where(call("ne", self, self), other, both)


def _is_true(x: Operand) -> Term:
    return call("ne", x, 0)


def _unary(primitive: str, self: Term) -> Term:
    return call(primitive, self)


def _binary(primitive: str, self: Operand, other: Operand) -> Term:
    return call(primitive, self, other)


_UNARY = "neg abs sqrt rsqrt exp expm1 log log1p sin cos tanh sigmoid silu erf erfc floor round"
COMPARISONS: dict[str, Callable[..., Term]] = {
    **{name: partial(_binary, name) for name in ("lt", "le", "eq", "ne")},
    "gt": lambda self, other: term(self) > other,
    "ge": lambda self, other: term(self) >= other,
}
# Torch's own decompositions give the other pointwise ops from these.
LOWERINGS: dict[str, Callable[..., Operand]] = {
    **{name: partial(_unary, name) for name in _UNARY.split()},
    **{name: partial(_binary, name) for name in ("mul", "maximum", "minimum", "atan2", "fmod")},
    **COMPARISONS,
    "add": lambda self, other, alpha: term(self) + _times(other, alpha),
    "sub": lambda self, other, alpha: term(self) - _times(other, alpha),
    "rsub": lambda self, other, alpha: term(other) - _times(self, alpha),
    "div": _divide,
    "floor_divide": lambda self, other: _divide(self, other, "floor"),
    "remainder": _remainder,
    "fmax": partial(_ignoring_nan, "maximum"),
    "fmin": partial(_ignoring_nan, "minimum"),
    "hypot": _hypotenuse,
    "reciprocal": lambda self: 1 / self,
    "pow": _power,
    "exp2": lambda self: call("pow", 2, self),
    "log2": lambda self: call("log", self) * (1 / math.log(2)),
    "log10": lambda self: call("log", self) * (1 / math.log(10)),
    "tan": lambda self: call("sin", self) / call("cos", self),
    "atan": lambda self: call("atan2", self, 1),
    "asin": lambda self: call("atan2", self, _cosine_of_arcsine(self)),
    "acos": lambda self: call("atan2", _cosine_of_arcsine(self), self),
    "sinh": _sinh,
    "cosh": _cosh,
    "asinh": _asinh,
    "atanh": lambda self: (call("log1p", self) - call("log1p", -self)) * 0.5,
    "ceil": lambda self: -call("floor", -self),
    "trunc": lambda self: _truncated(self),
    **dict.fromkeys(("sign", "sgn"), lambda self: (self > 0) - (self < 0)),
    "relu": lambda self: where(self <= 0, 0, self),
    "leaky_relu": lambda self, negative_slope: where(self > 0, self, self * negative_slope),
    "_prelu_kernel": lambda self, weight: where(self > 0, self, self * weight),
    "gelu": _gelu,
    "softplus": _softplus,
    "mish": lambda self: self * call("tanh", _softplus(self)),
    "log_sigmoid": _log_sigmoid,
    **dict.fromkeys(("clamp", "clamp_min", "clamp_max"), _clamp),
    "hardtanh": lambda self, min_val, max_val: where(
        self <= min_val, min_val, where(self >= max_val, max_val, self)
    ),
    "where": lambda condition, self, other: where(condition, self, other),
    "masked_fill": lambda self, mask, value: where(mask, value, self),
    "isnan": lambda self: call("ne", self, self),
    "isinf": lambda self: call("eq", call("abs", self), math.inf),
    **dict.fromkeys(
        ("logical_and", "bitwise_and"), lambda self, other: _is_true(self) * _is_true(other)
    ),
    **dict.fromkeys(
        ("logical_or", "bitwise_or"), lambda self, other: _is_true(self) + _is_true(other)
    ),
    **dict.fromkeys(
        ("logical_xor", "bitwise_xor"), lambda self, other: _is_true(self) - _is_true(other)
    ),
    **dict.fromkeys(("logical_not", "bitwise_not"), lambda self: call("eq", self, 0)),
    **dict.fromkeys(("_to_copy", "clone", "detach", "alias"), lambda self: self),
    "scalar_tensor": lambda s: s,
    **dict.fromkeys(("full_like", "new_full"), lambda fill_value: fill_value),
    **dict.fromkeys(("zeros_like", "new_zeros"), lambda: 0),
    **dict.fromkeys(("ones_like", "new_ones"), lambda: 1),
}
