"""Torch's own fp8 GEMMs: `_scaled_mm`, `F.scaled_mm` and `_scaled_grouped_mm`."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fusedk.lowering import ops
from fusedk.lowering.checks import FLOATS
from fusedk.lowering.graph.nodes import aten
from fusedk.lowering.ops.blocks import FP8
from fusedk.lowering.shapes import ceil_div, same, same_shape
from fusedk.patterns.language import Call, call
from fusedk.patterns.matcher import require, rule
from fusedk.patterns.spellings import as_dtype, as_shape

_BLOCK = 128
_KINDS = F.ScalingType
# Those whose scales have the shapes that `_scaled_mm` takes.
_RECIPES = [[kind.value] for kind in (_KINDS.TensorWise, _KINDS.RowWise)]
_OTHER_SCALES = "its scales are not one for each tensor, each row, or each 128 numbers of a row"


def _how_torch_sums(product: Call, a_scales: Tensor, b_scales: Tensor) -> str:
    """Also requires the dtypes that our products take."""
    operands = (product["self"].dtype, product["mat2"].dtype)
    require(operands == (FP8, FP8), "its operands are not both float8_e4m3fn")
    require(a_scales.dtype == b_scales.dtype == torch.float32, "its scales are not float32")
    plain = product.result.dtype in FLOATS and product.arguments.get("scale_result") is None
    require(plain, "its result is quantised")
    return "fast" if product["use_fast_accum"] else "precise"


def _layer(product: Call, a_scales: Tensor, b_scales: Tensor) -> Tensor:
    x, weight, dtype = product["self"], product["mat2"].t(), product.result.dtype
    summing = _how_torch_sums(product, a_scales, b_scales)
    if same(a_scales.numel(), 1) and same(b_scales.numel(), 1):
        a_scales, b_scales = (as_shape(scales, (1, 1)) for scales in (a_scales, b_scales))
    else:
        require(a_scales.ndim == 2 and a_scales.shape[0] == x.shape[0], _OTHER_SCALES)
        require(a_scales.shape[1] in (1, ceil_div(x.shape[1], _BLOCK)), _OTHER_SCALES)
    bias = None if product["bias"] is None else as_dtype(product["bias"], dtype)
    bias = bias if bias is None else as_shape(bias, weight.shape[:1])
    return ops.scaled_linear(
        x, a_scales, weight, b_scales.t(), bias, dtype=dtype, torch_summing=summing
    )


@rule(call(aten._scaled_mm.default, keep="product"), site="linear")
def recognise_scaled_mm(product: Call) -> Tensor:
    return _layer(product, product["scale_a"], product["scale_b"])


@rule(call(aten._scaled_mm_v2.default, keep="product"), site="linear")
def recognise_with_recipes(product: Call) -> Tensor:
    known = product["recipe_a"] == product["recipe_b"] and product["recipe_a"] in _RECIPES
    plain = not any([*product["swizzle_a"], *product["swizzle_b"]])
    require(known and plain, "its recipes are neither both TensorWise nor both RowWise")
    require(not product["contraction_dim"], "it names the axes that it sums over")
    return _layer(product, *product["scale_a"], *product["scale_b"])


@rule(call(aten._scaled_grouped_mm.default, keep="product"), site="linear")
def recognise_grouped(product: Call) -> Any:
    x, matrices, x_scales, scales = (product[n] for n in ("self", "mat2", "scale_a", "scale_b"))
    require((x.ndim, matrices.ndim) == (2, 3), "its groups are not runs of rows")
    summing = _how_torch_sums(product, x_scales, scales)
    require(product["bias"] is None and same_shape(x_scales.shape, x.shape[:1]))
    offsets, dtype = F.pad(product["offs"], (1, 0)), product.result.dtype
    return ops.scaled_expert_linear(
        x, x_scales.unsqueeze(1), offsets, matrices.mT, scales.unsqueeze(2), dtype, summing
    )


RECOGNISE = (recognise_scaled_mm, recognise_with_recipes, recognise_grouped)
