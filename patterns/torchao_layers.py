"""What torchao's linear layer computes for each kind of quantised weight, in fusedk's ops."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fusedk.lowering import ops
from fusedk.lowering.ops.blocks import FP8
from fusedk.lowering.ops.narrow_weights import TILE_DEPTH, TILE_ROWS
from fusedk.patterns.matcher import require

# With more rows, the integer tensor cores that torchao's product runs on are faster.
_MOST_INT8_ROWS = 128


def _prescaled(x: Tensor, weight: Any) -> Tensor:
    factors = getattr(weight, "act_pre_scale", None)
    require(factors is None or factors.dtype == x.dtype, "its activations' scales widen them")
    return x if factors is None else x * factors


def _weight_only(x: Tensor, weight: Any, bias: Tensor | None) -> Tensor:
    # With a scale for each row, torchao's layer ignores zero points.
    has_groups = weight.block_size[-1] < weight.shape[-1]
    zeros = getattr(weight, "zero_point", None) if has_groups else None
    return ops.scaled_linear(x, None, weight.qdata, weight.scale, bias, zeros=zeros)


def _is_by_rows(granularity: Any) -> bool:
    return type(granularity).__name__ == "PerRow" and granularity.dim == -1


def _int8(x: Tensor, weight: Any, bias: Tensor | None) -> Tensor:
    x, rounding = _prescaled(x, weight), weight.act_quant_kwargs
    if rounding is None:
        return _weight_only(x, weight, bias)
    is_plain = rounding.mapping_type.name == "SYMMETRIC" and weight.act_quant_scale is None
    is_plain &= weight.block_size[-1] == weight.shape[-1] and not rounding.reduce_range
    require(is_plain, "its activations' scales are stored, or they have zero points")
    require(x.dtype != torch.float16, "a product of integers could overflow float16")
    require(x.shape[:-1].numel() <= _MOST_INT8_ROWS, "torchao's product is faster for many rows")
    axes = [-1] if _is_by_rows(rounding.granularity) else list(range(x.ndim))
    scales = (x.abs().amax(axes, keepdim=True) / 127.5).clamp(min=torch.finfo().eps).float()
    numbers = (x * scales.reciprocal()).round().clamp(-128, 127).to(x.dtype)
    y = (ops.scaled_linear(numbers, None, weight.qdata, weight.scale) * scales).to(x.dtype)
    return y if bias is None else y + bias


def _float8(x: Tensor, weight: Any, bias: Tensor | None) -> Tensor:
    if (rounding := weight.act_quant_kwargs) is None:
        return _weight_only(x, weight, bias)
    require(rounding.float8_dtype == FP8 and x.ndim > 1, "its activations are not float8_e4m3fn")
    require(rounding.hp_value_ub is None, "its activations' scales have an upper bound")
    least, kind = rounding.hp_value_lb or 0.0, type(rounding.granularity).__name__
    is_shared = kind == "PerTensor"
    require(is_shared or _is_by_rows(rounding.granularity), "its activations are scaled in blocks")
    rows, scales = ops.quantise_rows(x, None, least, shares_scale=is_shared, rounds_scale=True)
    scales = scales[(slice(1),) * x.ndim] if is_shared else scales
    summing = "fast" if weight.mm_config.use_fast_accum else "precise"
    given = rows, scales, weight.qdata, weight.scale, bias
    return ops.scaled_linear(*given, dtype=x.dtype, torch_summing=summing)


def _tiled_int4(x: Tensor, weight: Any, bias: Tensor | None) -> Tensor:
    (outputs, depth), group = weight.shape, weight.block_size[-1]
    require(torch.version.hip is None, "on ROCm its tiles are laid out otherwise")
    is_whole = outputs % TILE_ROWS == 0 and depth % max(TILE_DEPTH, group) == 0
    require(is_whole, "its weight is no whole number of tiles")
    # torchao has padded K.
    tiles = weight.qdata[:, : depth // TILE_DEPTH]
    scales, zeros = (weight.scale_and_zero[: depth // group, :, i].t() for i in (0, 1))
    coding = {"zeros": zeros, "zero_point": 8, "packing": "tiles", "adds_zeros": True}
    return ops.scaled_linear(_prescaled(x, weight), None, tiles, scales, bias, **coding)


# By the weight's class.
LAYERS: dict[str, Callable[[Tensor, Any, Tensor | None], Tensor]] = {
    "Int8Tensor": _int8,
    "Float8Tensor": _float8,
    "Int4TilePackedTo4dTensor": _tiled_int4,
}
