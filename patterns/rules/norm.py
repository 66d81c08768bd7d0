"""RMS norm and layer norm: the core, then the casts, weight and bias around it."""

from typing import Any, NoReturn

import torch
from torch import Tensor

from fusedk.lowering import ops
from fusedk.lowering.graph.nodes import aten
from fusedk.lowering.shapes import same, same_shape
from fusedk.patterns.language import Call, Pattern, argument, call, number, one_of, tensor
from fusedk.patterns.matcher import Miss, require, rule
from fusedk.patterns.spellings import (
    as_shape,
    as_vector,
    cast,
    item,
    maybe_cast,
    maybe_upcast,
    require_floats,
    require_last,
    reshaped,
    specialised,
    square,
    upcast,
)

x = maybe_upcast(tensor("x"))
weight = maybe_upcast(tensor("weight"))


_sum = call(aten.sum.dim_IntList, keep="total")


@rule(_sum / number("count") | _sum * number("share"))
def spell_mean(total: Call, result: Tensor, count: Any = None, share: Any = None) -> Tensor:
    rows: Tensor = total["self"]
    require_floats(rows, result)
    require_last(total["dim"], rows, "it sums")
    width = rows.shape[-1]
    if share is None:
        require(same(count, width) or (isinstance(count, float) and count == width))
    else:
        require(abs(specialised(share, width) * width - 1) < 1e-9)
    return rows.mean([-1], total["keepdim"], dtype=result.dtype)


_REDUCTIONS = (aten.mean.dim, aten.var.dim, aten.var.correction)


@rule(reshaped(one_of(*(call(op, keepdim=False, keep="reduction") for op in _REDUCTIONS))))
def spell_keepdim(reduction: Call, result: Tensor) -> Any:
    rows = reduction["self"]
    require_last(reduction["dim"], rows, "it reduces")
    require(same_shape(result.shape, [*rows.shape[:-1], 1]))
    return reduction(keepdim=True)


def _mean(of: Pattern, name: str) -> Pattern:
    """An average, or a sum in its place. The rule passes the call to `_require_row_mean`."""
    return call(aten.mean.dim, of, keep=name) | call(aten.sum.dim_IntList, of, keep=name)


def _require_row_mean(reduction: Call) -> None:
    rows = reduction["self"]
    require_last(reduction["dim"], rows, "it reduces")
    require(reduction["keepdim"] or rows.ndim == 1, "it drops the reduced axis; pass keepdim=True")
    require(reduction.target is not aten.sum.dim_IntList, "it takes a sum, not a mean")


def _divided_by_root(rows: Pattern, moment: Pattern, stock_root: Pattern | None = None) -> Pattern:
    """`rows / sqrt(moment + eps)`, perhaps with the weight applied first."""

    def root(of: Pattern) -> Pattern:
        return call(aten.sqrt.default, of) | of**0.5

    padded = moment + number("eps") | moment + tensor("eps_tensor") | moment
    bare = root(moment) if stock_root is None else root(moment) | stock_root
    divisor = maybe_cast(root(padded) | bare | bare + number("eps_outside"))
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


def _eps(eps: Any, eps_outside: Any, eps_tensor: Tensor | None) -> float:
    require(eps_outside is None, "eps is added after the square root, not before")
    require(eps_tensor is None, "eps is a tensor, not a number")
    return specialised(eps)


def _core(op: Any, x: Tensor, weight: Tensor | None, eps: float, result: Tensor) -> Any:
    require_floats(x, result)
    weight = None if weight is None else as_vector(weight, x, "the weight")
    return op(x, weight, eps=eps, dtype=result.dtype)


@rule(_divided_by_root(x, _mean(square(x), "moment")), site="rmsnorm")
def recognise_rms_norm(
    x: Tensor,
    moment: Call,
    result: Tensor,
    weight: Tensor | None = None,
    eps: Any = 0.0,
    eps_outside: Any = None,
    eps_tensor: Tensor | None = None,
) -> Any:
    _require_row_mean(moment)
    return _core(ops.rms_norm, x, weight, _eps(eps, eps_outside, eps_tensor), result)


_powers = tensor("other") ** number("power") | square(tensor("other"))


@rule(_divided_by_root(x, call(aten.mean.dim, _powers, keep="moment")), site="rmsnorm")
def refuse_other_moment(x: Tensor, other: Tensor, power: Any = 2) -> NoReturn:
    require(same_shape(x.shape, other.shape))
    require(same(power, 2), f"it averages the power {power}, not the square")
    require(x is not other)
    raise Miss("it divides one tensor by the root mean square of another")


def _statistic(op: Any, of: Pattern) -> Pattern:
    return call(op.dim, of, keep="moment") | call(op.correction, of, keep="moment")


_both_moments = _statistic(aten.var_mean, x)
_centred = x - (_mean(x, "centre") | item(_both_moments, 1))
_inner_centre = _mean(x, "inner_centre")  # The same mean, which a model may compute twice.
_variance = one_of(
    _statistic(aten.var, x | x - _inner_centre),
    item(_both_moments, 0),
    _mean(square(x - _inner_centre), "moment"),
    _mean(square(x), "moment") - square(_inner_centre),
)


@rule(_divided_by_root(_centred, _variance, _statistic(aten.std, x)), site="layernorm")
def recognise_layer_norm(
    x: Tensor,
    moment: Call,
    result: Tensor,
    centre: Call | None = None,
    inner_centre: Call | None = None,
    weight: Tensor | None = None,
    eps: Any = 0.0,
    eps_outside: Any = None,
    eps_tensor: Tensor | None = None,
) -> Any:
    for reduction in filter(None, (centre, inner_centre, moment)):
        _require_row_mean(reduction)
    correction = moment.arguments.get("correction", moment.arguments.get("unbiased", 0))
    require(correction == 0, "the variance is unbiased; pass correction=0")
    return _core(ops.layer_norm, x, weight, _eps(eps, eps_outside, eps_tensor), result)


def _over_one_axis(op: Any, stock: Call, names: list[str], eps: float, result: Tensor) -> Tensor:
    """A stock norm, with the axes that it normalises over merged into one."""
    require_floats(stock["input"])
    axes = len(stock["normalized_shape"])
    operands = [
        x if x is None or axes == 1 else x.flatten(-axes) for x in map(stock.arguments.get, names)
    ]
    return as_shape(op(*operands, eps=eps, dtype=result.dtype), result.shape)


@rule(call(aten.rms_norm.default, keep="stock"), site="rmsnorm")
def recognise_stock_rms_norm(stock: Call, result: Tensor) -> Tensor:
    eps = torch.finfo(torch.float32).eps if stock["eps"] is None else specialised(stock["eps"])
    return _over_one_axis(ops.rms_norm, stock, ["input", "weight"], eps, result)


@rule(call(aten.layer_norm.default, keep="stock"), site="layernorm")
def recognise_stock_layer_norm(stock: Call, result: Tensor) -> Tensor:
    eps = specialised(stock["eps"])
    return _over_one_axis(ops.layer_norm, stock, ["input", "weight", "bias"], eps, result)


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


RECOGNISE = (
    spell_mean,
    spell_keepdim,
    recognise_layer_norm,  # Before the next, since it is an RMS norm of centred rows.
    recognise_rms_norm,
    refuse_other_moment,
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
