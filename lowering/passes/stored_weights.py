"""Where no kernel of ours reads a quantised weight, it is dequantised for a plain layer."""

from typing import Any

import torch
from torch import Tensor, fx

from fusedk.lowering import ops
from fusedk.lowering.graph.nodes import VALUE, named_arguments, value_of
from fusedk.lowering.graph.sites import origin_of
from fusedk.lowering.ops.definition import LIBRARY, OPS
from fusedk.lowering.ops.narrow_weights import NarrowWeight


def _dequantise(dtype: torch.dtype, *parts: Any) -> Tensor:
    return NarrowWeight(*parts).values(dtype)


# Unlike `expand_weight`, this leaves a transposed weight so.
LIBRARY.define(
    "dequantise_weight(ScalarType dtype, Tensor weight, Tensor scales, Tensor? zeros, "
    "int zero_point, str? packing, bool adds_zeros, "
    "Tensor? outer_scales, Tensor? scale_codes, Tensor? scale_offset) -> Tensor"
)
LIBRARY.impl("dequantise_weight", _dequantise, "CompositeImplicitAutograd")
_DEQUANTISE = torch.ops.fusedk.dequantise_weight.default


def reads_stored_weights(node: fx.Node) -> bool:
    return OPS[node.target] is ops.scaled_linear and named_arguments(node)["x_scales"] is None


def dequantise_weights(node: fx.Node) -> None:
    """Turn a `scaled_linear` on stored weights into a `linear` or a `gated_linear`."""
    given, dtype = named_arguments(node), value_of(node).dtype

    def dequantised(prefix: str) -> fx.Node:
        arguments = (dtype, *vars(NarrowWeight.of(given, prefix)).values())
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
