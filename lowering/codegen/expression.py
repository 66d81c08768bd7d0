"""A small pointwise PyTorch function as C++. Only numbers reach the text, never a name."""

import ctypes
import math
from collections.abc import Callable, Sequence
from string import Formatter
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from fusedk.lowering.codegen.source import Expression
from fusedk.lowering.ops.checks import FLOATS, expect, expect_dtype

# By ATen's names for ops and their arguments. Truth values are the floats 0 and 1.
# portable/templates/functions.h has the functions that the platform lacks.
FORMULAS = {
    "add": "{self} + {alpha} * {other}",
    "sub": "{self} - {alpha} * {other}",
    "rsub": "{other} - {alpha} * {self}",
    "mul": "{self} * {other}",
    "div": "{self} / {other}",
    "neg": "-{self}",
    "reciprocal": "1.0f / {self}",
    "pow": "power({self}, {exponent})",
    "abs": "fabsf({self})",
    "rsqrt": "inverse_root({self})",
    "round": "rintf({self})",
    "ceil": "-floorf(-{self})",
    **{name: f"{name}f({{self}})" for name in ("sqrt", "exp", "log", "sin", "cos", "erf", "floor")},
    "expm1": "exp_less_one({self})",
    "tanh": "tanhf({self})",
    "relu": "{self} < 0.0f ? 0.0f : {self}",
    "sigmoid": "logistic<SHORT>({self})",
    "silu": "{self} * logistic<SHORT>({self})",
    "gelu": "{self} * normal_below<SHORT>({self})",
    "leaky_relu": "{self} > 0.0f ? {self} : {self} * {negative_slope}",
    "maximum": "maximum({self}, {other})",
    "minimum": "minimum({self}, {other})",
    "clamp": "minimum(maximum({self}, {min}), {max})",
    "clamp_min": "maximum({self}, {min})",
    "clamp_max": "minimum({self}, {max})",
    "hardtanh": "minimum(maximum({self}, {min_val}), {max_val})",
    "where": "{condition} != 0.0f ? {self} : {other}",
    "masked_fill": "{mask} != 0.0f ? {value} : {self}",
    "isnan": "{self} != {self}",
    **dict.fromkeys(("logical_and", "bitwise_and"), "{self} != 0.0f && {other} != 0.0f"),
    **dict.fromkeys(("logical_or", "bitwise_or"), "{self} != 0.0f || {other} != 0.0f"),
    **dict.fromkeys(("logical_not", "bitwise_not"), "{self} == 0.0f"),
    **dict.fromkeys(("_to_copy", "clone", "detach", "alias"), "{self}"),
    "scalar_tensor": "{s}",
    "full_like": "{fill_value}",
    "zeros_like": "0.0f",
    "ones_like": "1.0f",
}
_COMPARISONS = {"lt": "<", "le": "<=", "gt": ">", "ge": ">=", "eq": "==", "ne": "!="}
FORMULAS |= {name: f"{{self}} {sign} {{other}}" for name, sign in _COMPARISONS.items()}
# Arguments that a formula may ignore. A dtype shows in the traced result.
_NO_EFFECT = {"self", "dtype", "layout", "device", "pin_memory", "memory_format", "non_blocking"}
_NO_BOUND = {"min": -math.inf, "max": math.inf}
# Where an argument has this value, torch takes another formula.
_SPECIAL_CASES = {
    ("gelu", "approximate", "tanh"): (
        "{self} * logistic<SHORT>({self} * (1.59576912f + 0.07135482f * {self} * {self}))"
    ),
    ("pow", "exponent", 0.5): FORMULAS["sqrt"],
    ("pow", "exponent", -0.5): FORMULAS["rsqrt"],
}
_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd
_CONVERSIONS = {
    torch.float32: "{}",
    torch.float16: "rounded_to<f16>({})",
    torch.bfloat16: "rounded_to<bf16>({})",
    torch.bool: "({}) ? 1.0f : 0.0f",
}


def generate(
    function: Callable[..., Any], examples: Sequence[Tensor], names: Sequence[str]
) -> Expression:
    """`names` are what the C++ calls the `examples`. Each op rounds to the dtype it gives them."""
    expression, dtype = trace(function, examples, names)
    expect_dtype("the function's result", dtype, FLOATS)
    return expression


def trace(
    function: Callable[..., Any], examples: Sequence[Tensor], names: Sequence[str]
) -> tuple[Expression, torch.dtype]:
    """The same with the result's dtype, which may be `bool`."""
    with _disable_current_modes(), torch._C._DisableAutocast(), _Writer(examples, names) as writer:
        result = function(*examples)
    statements = [*writer.statements, f"  return {writer.operand(result)};"]
    return Expression("\n".join(statements)), result.dtype


def scaled(expression: Expression) -> Expression:
    """The expression times the first of its numbers."""
    return Expression(expression.body.removesuffix(";") + " * numbers[0];")


class _Writer(TorchDispatchMode):
    """Writes a statement for each op. FX's tracers would disturb other threads, and are slower."""

    def __init__(self, examples: Sequence[Tensor], names: Sequence[str]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.statements: list[str] = []
        self._texts = dict(zip(examples, names, strict=True))

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, schema = kwargs or {}, func._schema
        if func.has_kernel_for_dispatch_key(_COMPOSITE):
            with self:  # Without autograd, as inside an op, these arrive whole.
                return func._op_dk(_COMPOSITE, *args, **kwargs)
        name = schema.name.removeprefix("aten::")
        self._check_known(*args, *kwargs.values())
        expect(name in FORMULAS, f"the function calls {name}, which is not a known pointwise op")
        result = func(*args, **kwargs)
        expect_dtype(f"the result of {name}", result.dtype, _CONVERSIONS)
        defaults = {argument.name: argument.default_value for argument in schema.arguments}
        formula = self._formula(name, dict(zip(defaults, args, strict=False)) | kwargs, defaults)
        variable = self._texts[result] = f"v{len(self.statements)}"
        rounded = _CONVERSIONS[result.dtype].format(formula)
        self.statements.append(f"  const float {variable} = {rounded};")
        return result

    def _formula(self, name: str, given: dict[str, Any], defaults: dict[str, Any]) -> str:
        formula, given = FORMULAS[name], defaults | given
        for (op, key, value), special in _SPECIAL_CASES.items():
            if op == name and not isinstance(given[key], Tensor) and given[key] == value:
                formula = special
                del given[key]
                break
        used = {field for _, field, _, _ in Formatter().parse(formula) if field}
        for key in given.keys() - used - _NO_EFFECT:
            expect(given[key] == defaults[key], f"the function calls {name} with `{key}`")
        operands = {
            key: self.operand(_NO_BOUND[key] if given[key] is None else given[key]) for key in used
        }
        if name in _COMPARISONS:  # Torch first rounds both sides to their common dtype.
            conversion = _CONVERSIONS.get(torch.result_type(given["self"], given["other"]), "{}")
            operands = {key: f"({conversion.format(text)})" for key, text in operands.items()}
        return formula.format_map(operands)

    def operand(self, value: Tensor | float) -> str:
        self._check_known(value)
        return self._texts[value] if isinstance(value, Tensor) else _literal(value)

    def _check_known(self, *values: Any) -> None:
        known = all(x in self._texts for x in values if isinstance(x, Tensor))
        expect(known, "the function holds a tensor; pass it as an argument")


def _literal(value: float) -> str:
    number = ctypes.c_float(value)
    if math.isfinite(number.value):
        return f"({number.value!r}f)"
    return f"bits_as_float({ctypes.c_uint32.from_buffer(number).value:#x}u)"
