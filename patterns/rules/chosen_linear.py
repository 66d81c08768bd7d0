"""Linear layers whose weight is picked by an index for each row: `weight[ids]`, then a GEMV."""

from typing import Any

import torch
from torch import Tensor

from fusedk.lowering import ops
from fusedk.lowering.checks import FLOATS
from fusedk.lowering.graph.nodes import aten, value_of
from fusedk.lowering.ops.blocks import FP8
from fusedk.lowering.ops.routing import MOST_EXPERTS
from fusedk.lowering.shapes import example_size, same, same_shape
from fusedk.patterns.language import ANYTHING, Call, argument, call, tensor
from fusedk.patterns.matcher import require, rule
from fusedk.patterns.pieces.equations import parse
from fusedk.patterns.pieces.packed_integers import converted
from fusedk.patterns.pieces.sorted_rows import ids
from fusedk.patterns.spellings import (
    as_dtype,
    batched_matmul,
    indexed,
    maybe_cast,
    require_floats,
    reshaped,
    transposed,
)

x, equation = tensor("x"), argument("equation")


def _has_experts(node: Any) -> bool:
    """A table of very many small matrices is an embedding, which sorting would only slow."""
    table = value_of(node)
    return table.ndim == 3 and 0 < (example_size(table.shape[0]) or 0) <= MOST_EXPERTS


_stored = tensor("table").where(_has_experts)
_bytes = _stored.where(lambda node: value_of(node).dtype in (torch.int8, FP8))
_picked = indexed(_stored, ids) | converted(indexed(_bytes, ids), *FLOATS)
_matrices = _picked.meaning("flipped", False) | transposed(_picked).meaning("flipped", True)


def _layer(x: Tensor, ids: Tensor, weight: Tensor, result: Tensor) -> Tensor:
    require_floats(x, weight if weight.itemsize > 1 else result)
    require(x.ndim == ids.ndim + 1 and same(x.shape[-1], weight.shape[2]))
    require(all(same(n, 1) or same(n, m) for n, m in zip(x.shape, ids.shape, strict=False)))
    return ops.chosen_linear(as_dtype(x, result.dtype), ids, as_dtype(weight, result.dtype))


_ordered = [x, _picked.named("picked")]


@rule(
    call(ops.einsum, equation, _ordered).meaning("order", 1)
    | call(ops.einsum, equation, _ordered[::-1]).meaning("order", -1),
    site="linear",
)
def recognise_einsum(
    equation: str, order: int, x: Tensor, picked: Tensor, table: Tensor, ids: Tensor, result: Tensor
) -> Tensor:
    *operands, summed, output = parse(equation, *(x, picked)[::order])
    rows, matrices = operands[::order]
    leading, last = matrices.labels[:-2], matrices.labels[-2:]
    require(summed in last and output == leading + last.replace(summed, ""))
    require(set(rows.labels) <= {*leading, summed})
    weight = table if summed == last[1] else table.mT
    return _layer(rows.arranged(leading + summed), ids, weight, result)


@rule(
    batched_matmul(_matrices, x).meaning("axis", -1)
    | batched_matmul(x, _matrices).meaning("axis", -2),
    site="linear",
)
def recognise_product(
    x: Tensor, axis: int, flipped: bool, table: Tensor, ids: Tensor, result: Tensor
) -> Tensor:
    require(x.ndim > 1 and same(x.shape[axis], 1))
    weight = table.mT if flipped == (axis == -1) else table
    return _layer(x.squeeze(axis), ids, weight, result).unsqueeze(axis)


_plain = call(ops.chosen_linear, ids=ids, bias=None, keep="layer")
_widened = call(aten.unsqueeze.default, call(ops.chosen_linear, keep="layer"), ANYTHING)


@rule(
    call(aten.squeeze.dim, _widened, ANYTHING)
    | call(aten.select.int, _widened, ANYTHING, 0)
    | reshaped(_widened)
)
def absorb_squeeze(layer: Call, result: Tensor) -> Any:
    require(same_shape(layer.result.shape, result.shape))
    return layer()


@rule(_plain + indexed(tensor("bias"), ids))
def absorb_bias(layer: Call, bias: Tensor, result: Tensor) -> Any:
    require(same_shape(bias.shape, layer["weight"].shape[:2]), "the bias has another shape")
    return layer(bias=as_dtype(bias, layer["x"].dtype))


_widened_table = converted(_bytes, *FLOATS).shared()
_unscaled = call(ops.chosen_linear, ids=ids, weight=_widened_table, bias=None, keep="layer")


@rule(_unscaled * maybe_cast(indexed(tensor("scales"), ids)).named("factor"), site="dequantise")
def recognise_scales(layer: Call, table: Tensor, scales: Tensor, factor: Tensor) -> Any:
    require(same_shape(scales.shape, table.shape[:2]) and scales.dtype in FLOATS)
    require(factor.dtype == layer.result.dtype)
    return layer(weight=table, scales=scales.unsqueeze(-1))


RECOGNISE = (recognise_einsum, recognise_product, absorb_squeeze, absorb_bias, recognise_scales)
