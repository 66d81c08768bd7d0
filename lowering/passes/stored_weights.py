"""Where no kernel of ours reads a quantised weight, it is dequantised for a plain layer."""

import torch
from torch import Tensor, fx

from fusedk.lowering import ops
from fusedk.lowering.graph.nodes import VALUE, named_arguments, value_of
from fusedk.lowering.graph.sites import origin_of
from fusedk.lowering.ops import mxfp4
from fusedk.lowering.ops.blocks import FP4
from fusedk.lowering.ops.definition import LIBRARY, OPS
from fusedk.lowering.ops.scaled_layers import as_scaled
from fusedk.lowering.shapes import same


def _dequantise(weight: Tensor, scales: Tensor, dtype: torch.dtype) -> Tensor:
    """Dequantise as cheaply as a model would: no wider than need be, with no scale repeated."""
    if weight.dtype == FP4:
        return mxfp4.dequantise(weight, scales, dtype)
    if weight.stride(0) == 1 != weight.stride(1):
        return _dequantise(weight.t(), scales.t(), dtype).t()
    scaled = as_scaled("scales", weight, scales)
    (rows, depth), (down, across) = weight.shape, scales.shape
    if not all(
        same(n % (block or 1), 0) for n, block in zip((rows, depth), scaled.block, strict=True)
    ):
        return scaled.values().to(dtype)
    numbers = weight.to(torch.promote_types(dtype, scales.dtype))
    blocks = numbers.reshape(down, rows // down, across, depth // across) * scales[:, None, :, None]
    return blocks.to(dtype).reshape(rows, depth)


LIBRARY.define("dequantise_weight(Tensor weight, Tensor scales, ScalarType dtype) -> Tensor")
LIBRARY.impl("dequantise_weight", _dequantise, "CompositeImplicitAutograd")
_DEQUANTISE = torch.ops.fusedk.dequantise_weight.default


def reads_stored_weights(node: fx.Node) -> bool:
    return OPS[node.target] is ops.scaled_linear and named_arguments(node)["x_scales"] is None


def dequantise_weights(node: fx.Node) -> None:
    """Turn a `scaled_linear` on stored weights into a `linear` or a `gated_linear`."""
    given, dtype = named_arguments(node), value_of(node).dtype

    def dequantised(prefix: str) -> fx.Node:
        arguments = (given[f"{prefix}weight"], given[f"{prefix}scales"], dtype)
        with node.graph.inserting_before(node):
            weight = node.graph.call_function(_DEQUANTISE, arguments)
        with value_of(node).fake_mode, torch.no_grad():
            weight.meta = origin_of(node) | {VALUE: _dequantise(*value_of(arguments))}
        return weight

    x, bias, activation = given["x"], given["bias"], given["activation"]
    if given["gate_weight"] is None:
        node.target = ops.linear.opaque
        node.args = (x, dequantised(""), bias, activation, given["residual"])
    else:
        node.target = ops.gated_linear.opaque
        node.args = (x, dequantised("gate_"), dequantised(""), given["gate_bias"], bias, activation)
    node.kwargs = {}
