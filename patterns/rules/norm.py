"""RMS norm and layer norm: the core, then the casts, weight and bias around it."""

from typing import Any

import torch
from torch import Tensor

from fusedk.lowering import ops
from fusedk.lowering.graph.nodes import aten
from fusedk.patterns.language import Call, Pattern, argument, call, number, one_of, tensor
from fusedk.patterns.matcher import require, rule
from fusedk.patterns.spellings import (
    as_vector,
    cast,
    is_last,
    maybe_cast,
    maybe_upcast,
    require_floats,
    specialised,
    square,
    upcast,
)

x = maybe_upcast(tensor("x"))
weight = maybe_upcast(tensor("weight"))


def _mean(of: Pattern, name: str) -> Pattern:
    """An average. The rule passes the captured call to `_require_row_mean`."""
    total = call(aten.sum.dim_IntList, of, dtype=None, keep=name)
    return one_of(
        call(aten.mean.dim, of, dtype=None, keep=name),
        total / number("count"),
        total * number("share"),
        total,
    )


def _require_row_mean(reduction: Call, count: Any, share: Any) -> None:
    rows, axes = reduction["self"], reduction["dim"]
    require(axes is not None and is_last(axes, rows), f"it reduces over {axes}, not the last axis")
    require(reduction["keepdim"] or rows.ndim == 1, "it drops the reduced axis; pass keepdim=True")
    if reduction.target is aten.sum.dim_IntList:
        divisor = count if share is None or not share else 1 / share
        require(divisor is not None, "it takes a sum, not a mean")
        require(abs(divisor - rows.shape[-1]) < 1e-6, "it divides the sum by other than the width")


def _divided_by_root(rows: Pattern, moment: Pattern) -> Pattern:
    """`rows / sqrt(moment + eps)`, perhaps with the weight applied first."""

    def root(of: Pattern) -> Pattern:
        return call(aten.sqrt.default, of) | of**0.5

    padded = moment + number("eps") | moment
    divisor = maybe_cast(root(padded) | root(moment) + number("eps_outside"))
    factor = maybe_cast(
        call(aten.rsqrt.default, padded) | padded**-0.5 | call(aten.reciprocal.default, divisor)
    )
    return one_of(
        factor * rows,
        rows / divisor,
        factor * (rows * weight),
        (factor * weight) * rows,
        (rows * weight) / divisor,
    )


def _core_arguments(
    x: Tensor, weight: Tensor | None, eps: Any, eps_outside: Any, result: Tensor
) -> dict[str, Any]:
    require_floats(x, result)
    require(eps_outside is None, "eps is added after the square root, not before")
    return {
        "weight": None if weight is None else as_vector(weight, x, "the weight"),
        "eps": specialised(eps),
        "dtype": result.dtype,
    }


@rule(_divided_by_root(x, _mean(square(x), "moment")), site="rmsnorm")
def recognise_rms_norm(
    x: Tensor,
    moment: Call,
    result: Tensor,
    weight: Tensor | None = None,
    eps: Any = 0.0,
    eps_outside: Any = None,
    count: Any = None,
    share: Any = None,
) -> Tensor:
    _require_row_mean(moment, count, share)
    return ops.rms_norm(x, **_core_arguments(x, weight, eps, eps_outside, result))


_centred = x - _mean(x, "centre")
_variance = one_of(
    *(call(var, x | _centred, keep="moment") for var in (aten.var.dim, aten.var.correction)),
    _mean(square(_centred), "moment"),
)


@rule(_divided_by_root(_centred, _variance), site="layernorm")
def recognise_layer_norm(
    x: Tensor,
    centre: Call,
    moment: Call,
    result: Tensor,
    weight: Tensor | None = None,
    eps: Any = 0.0,
    eps_outside: Any = None,
    count: Any = None,
    share: Any = None,
) -> Tensor:
    _require_row_mean(centre, count, share)
    _require_row_mean(moment, count, share)
    correction = moment.arguments.get("correction", moment.arguments.get("unbiased", 0))
    require(correction == 0, "the variance is unbiased; pass correction=0")
    return ops.layer_norm(x, **_core_arguments(x, weight, eps, eps_outside, result))


def _require_last_axis(stock: Call) -> None:
    require_floats(stock["input"])
    axes = len(stock["normalized_shape"])
    require(axes == 1, f"it normalises over {axes} axes, not one")


@rule(call(aten.rms_norm.default, keep="stock"), site="rmsnorm")
def recognise_stock_rms_norm(stock: Call, result: Tensor) -> Tensor:
    _require_last_axis(stock)
    eps = torch.finfo(torch.float32).eps if stock["eps"] is None else specialised(stock["eps"])
    return ops.rms_norm(stock["input"], stock["weight"], eps, dtype=result.dtype)


@rule(call(aten.layer_norm.default, keep="stock"), site="layernorm")
def recognise_stock_layer_norm(stock: Call, result: Tensor) -> Tensor:
    _require_last_axis(stock)
    x, eps = stock["input"], specialised(stock["eps"])
    return ops.layer_norm(x, stock["weight"], stock["bias"], eps, dtype=result.dtype)


def _norm(unbiased: bool = False, **arguments: Any) -> Pattern:
    bias = {"bias": None} if unbiased else {}
    return call(ops.rms_norm, keep="norm", **arguments) | call(
        ops.layer_norm, keep="norm", **arguments, **bias
    )


def _dtype(norm: Call) -> torch.dtype:
    return norm.result.dtype  # type: ignore[no-any-return]


@rule(_norm(x=upcast(tensor("x"))))
def absorb_upcast(norm: Call, x: Tensor) -> Any:
    return norm(x=x, dtype=_dtype(norm))


@rule(cast(_norm()))
def absorb_downcast(norm: Call, result: Tensor) -> Any:
    require(_dtype(norm) == torch.float32, "the rows are rounded already")
    return norm(dtype=result.dtype)


@rule(_norm(unbiased=True, weight=None, rounding=None) * tensor("weight"))
def absorb_weight(norm: Call, weight: Tensor, result: Tensor) -> Any:
    rounding = None if _dtype(norm) == torch.float32 else _dtype(norm)
    return norm(
        weight=as_vector(weight, result, "the weight"), rounding=rounding, dtype=result.dtype
    )


@rule(_norm(weight=upcast(tensor("weight"))))
def absorb_weight_upcast(norm: Call, weight: Tensor) -> Any:
    return norm(weight=weight)


@rule(
    _norm(weight=(tensor("weight") + number("offset")).shared(), weight_offset=argument("so_far"))
)
def absorb_weight_offset(norm: Call, weight: Tensor, offset: Any, so_far: float) -> Any:
    require(weight.ndim == 1, "the weight is broadcast")
    return norm(weight=weight, weight_offset=so_far + specialised(offset))


@rule(call(ops.layer_norm, keep="norm", bias=None) + maybe_upcast(tensor("bias")))
def absorb_bias(norm: Call, bias: Tensor, result: Tensor) -> Any:
    return norm(bias=as_vector(bias, result, "the addend"), dtype=result.dtype)


# A layer norm is an RMS norm of centred rows, so it is tried first.
RECOGNISE = (
    recognise_layer_norm,
    recognise_rms_norm,
    recognise_stock_layer_norm,
    recognise_stock_rms_norm,
)
ABSORB = (
    absorb_upcast,
    absorb_downcast,
    absorb_weight,
    absorb_weight_upcast,
    absorb_weight_offset,
    absorb_bias,
)
