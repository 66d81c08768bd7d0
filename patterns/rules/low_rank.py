"""An adapter beside a linear layer, as in LoRA: `layer(x) + scale * up(down(x))`."""

from typing import Any

import torch
from torch import Tensor, fx

from fusedk.lowering import ops
from fusedk.lowering.graph.nodes import base_of, is_tensor, value_of
from fusedk.lowering.ops.low_rank import MOST_RANK
from fusedk.lowering.shapes import same_layout, same_shape
from fusedk.patterns.language import Call, call, number, tensor
from fusedk.patterns.matcher import require, rule
from fusedk.patterns.spellings import activated, cast, maybe_upcast, specialised, upcast

_LAYERS = (ops.linear.opaque, ops.scaled_linear.opaque, ops.add_low_rank.opaque)


def _is_layer(node: Any) -> bool:
    return is_tensor(node) and base_of(node).target in _LAYERS


def _is_adapted(node: Any) -> bool:
    return is_tensor(node) and node.target is ops.add_low_rank.opaque


def _narrows(layer: fx.Node) -> bool:
    rank, depth = value_of(layer.args[1]).shape
    return bool(0 < 2 * rank <= depth)


def _undoes_its_upcast(node: fx.Node) -> bool:
    return bool(value_of(node).dtype == value_of(node.all_input_nodes[0].args[0]).dtype)


x = tensor("x")
# Under autocast, the rows that were widened for a float32 adapter are narrowed again.
_rows = cast(upcast(x)).where(_undoes_its_upcast) | maybe_upcast(x)
_product = call(ops.linear, call(ops.linear, _rows, tensor("down")).where(_narrows), tensor("up"))
_term = _product * number("scale") | _product


@rule(tensor("y").where(_is_layer) + _term, site="low_rank")
def recognise_adapter(
    y: Tensor, x: Tensor, down: Tensor, up: Tensor, result: Tensor, scale: Any = 1.0
) -> Tensor:
    require(down.shape[0] <= MOST_RANK, f"its rank is over {MOST_RANK}")
    require(down.dtype == up.dtype and torch.promote_types(y.dtype, up.dtype) == result.dtype)
    require(same_shape([*x.shape[:-1], up.shape[0]], y.shape), "one of its terms is broadcast")
    return ops.add_low_rank(y, ops.project_down(x, down), up, specialised(scale), result.dtype)


@rule(cast(call(ops.add_low_rank, dtype=torch.float32, keep="total")))
def absorb_rounding(total: Call, result: Tensor) -> Any:
    return total(dtype=result.dtype)


_gate, _up = (tensor(name).where(_is_adapted) for name in ("gate", "up"))


@rule(activated(_gate) * _up)
def recognise_trained_gate(gate: Tensor, up: Tensor, activation: str, result: Tensor) -> Tensor:
    """One pass then gives both gradients. In inference the gate is its GEMM's epilogue."""
    require(result.requires_grad and same_layout(gate, up) and same_layout(up, result))
    return ops.apply_gate(up, gate, activation)


RECOGNISE = (recognise_adapter, absorb_rounding, recognise_trained_gate)
