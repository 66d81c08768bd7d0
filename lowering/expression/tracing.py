"""A pointwise PyTorch function as an expression, in which each op rounds as it does in eager."""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache
from typing import Any

import torch
from torch import Tensor

from fusedk.lowering.checks import FLOATS, expect, expect_dtype
from fusedk.lowering.expression.aten import COMPARISONS, LOWERINGS
from fusedk.lowering.expression.ir import Expression, Term, call, inputs, term
from fusedk.lowering.torch_internals import (
    TorchDispatchMode,
    decomposition_table,
    is_composite,
    run_composite,
    schema_of,
    tree_leaves,
    without_autocast,
    without_dispatch_modes,
)

# Arguments that a lowering may ignore. A dtype shows in the traced result.
_NO_EFFECT = {"self", "dtype", "layout", "device", "pin_memory", "memory_format", "non_blocking"}
# These are pointwise, though torch does not tag them so in every version.
_UNTAGGED = {"celu", "elu", "hardshrink", "hardsigmoid", "hardswish", "softshrink", "threshold"}


def is_pointwise(op: Any) -> bool:
    name = op.overloadpacket.__name__
    return torch.Tag.pointwise in op.tags or name in LOWERINGS or name in _UNTAGGED


def example_of(dtype: torch.dtype, has_axes: bool = True) -> Tensor:
    """A stand-in with all that type promotion knows of a tensor: its dtype, and if it has axes."""
    with without_dispatch_modes():
        return torch.ones([1] * has_axes, dtype=dtype, device="cpu")


def trace(
    function: Callable[..., Any], examples: Sequence[Tensor]
) -> tuple[Expression, torch.dtype]:
    """The expression and its dtype, which may be `bool`. Raises `ArgumentError` if it has none."""
    with without_dispatch_modes(), without_autocast(), _Tracer(examples) as tracer:
        result = function(*examples)
    return Expression.of(tracer.term_of(result), len(examples)), result.dtype


class _Tracer(TorchDispatchMode):
    """Records ops as terms. FX's tracers would disturb other threads, and are slower."""

    def __init__(self, examples: Sequence[Tensor]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._terms = dict(zip(examples, inputs(len(examples)), strict=True))

    def term_of(self, x: Tensor) -> Term:
        expect(x in self._terms, "the function holds a tensor; pass it as an argument")
        return self._terms[x]

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, func.overloadpacket.__name__
        for x in tree_leaves((args, kwargs)):
            if isinstance(x, Tensor):
                self.term_of(x)
        if name == "log_sigmoid_forward":  # It also gives a buffer for its gradient.
            result, buffer = func(*args)
            return self._noted("log_sigmoid", {"self": args[0]}, result), buffer
        if is_composite(func):
            with self:  # Without autograd, as inside an op, these arrive whole.
                return run_composite(func, *args, **kwargs)
        known = is_pointwise(func) and not schema_of(func).is_mutable
        if known and name not in LOWERINGS and func in decomposition_table:
            with self:
                return decomposition_table[func](*args, **kwargs)
        known = known and name in LOWERINGS
        expect(known, f"the function calls {name}, which is not a known pointwise op")
        defaults = {argument.name: argument.default_value for argument in schema_of(func).arguments}
        given = defaults | dict(zip(defaults, args, strict=False)) | kwargs
        used = _parameters(name)
        expect(not given.pop("size", None), f"the function calls {name} for more than a number")
        for key in given.keys() - used - _NO_EFFECT:
            expect(given[key] == defaults[key], f"the function calls {name} with `{key}`")
        return self._noted(name, {k: given[k] for k in used & given.keys()}, func(*args, **kwargs))

    def _noted(self, name: str, given: dict[str, Any], result: Tensor) -> Tensor:
        dtype = result.dtype
        expect_dtype(f"the result of {name}", dtype, (*FLOATS, torch.bool))
        # Torch first converts the operands to the dtype that it computes in.
        compared = (
            torch.result_type(given["self"], given["other"]) if name in COMPARISONS else dtype
        )
        expect_dtype(f"what {name} compares", compared, (*FLOATS, torch.bool))
        operands = {
            key: self._converted(x, compared, name in COMPARISONS) for key, x in given.items()
        }
        value = term(LOWERINGS[name](**operands))
        if dtype == torch.bool:
            value = value if value.primitive in COMPARISONS else call("ne", value, 0)
        elif dtype != torch.float32:
            value = self._rounded(value, dtype, list(operands.values()))
        self._terms[result] = value
        return result

    def _converted(self, x: Any, dtype: torch.dtype, with_numbers: bool) -> Any:
        """Convert an operand. Arithmetic keeps a number in float32, but a comparison rounds it."""
        if isinstance(x, Tensor):
            exact = dtype == torch.bool or x.dtype in (dtype, torch.bool)
            return self.term_of(x) if exact else self.term_of(x).rounded_to(dtype)
        expect(not isinstance(x, complex), "the function has a complex number")
        return term(x).rounded_to(dtype) if with_numbers and dtype != torch.bool else x

    def _rounded(self, value: Term, dtype: torch.dtype, operands: list[Any]) -> Term:
        """Round one op's value to 16 bits. The primitives within it need be no more exact."""
        if any(value is x for x in operands):
            return value  # It is converted already.
        if not value.operands:
            return value.rounded_to(dtype)

        def roughly(x: Term) -> Term:
            if not x.operands or any(x is y for y in operands):
                return x
            return replace(x, operands=tuple(map(roughly, x.operands)), rough=True)

        return replace(roughly(value), dtype=dtype)


@cache
def _parameters(name: str) -> set[str]:
    return set(inspect.signature(LOWERINGS[name]).parameters)
