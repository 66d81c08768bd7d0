"""The precision `fp8`: large layers quantise their rows and their weights on each call."""

import math
from typing import Any

import torch
from torch import Tensor, fx

from fusedk.lowering import ops
from fusedk.lowering.graph.nodes import named_arguments, value_of
from fusedk.lowering.ops.quantisation import ROW_BLOCK, WEIGHT_BLOCK
from fusedk.lowering.shapes import example_size
from fusedk.patterns.language import Call, call
from fusedk.patterns.matcher import require, rule

# In a smaller GEMM, quantising costs more than the narrower numbers save.
LEAST_SIZE = 1024


def _require_worthwhile(layer: Call, *sizes: Any) -> None:
    """A dynamic size is guarded, so that the precision does not depend on which call came first."""
    narrow = layer["x"].dtype in (torch.float16, torch.bfloat16)
    require(narrow and not layer.result.requires_grad)
    require(all(size >= LEAST_SIZE for size in sizes))


def _in_fp8(layer: Call, weight: Tensor, gate_weight: Tensor | None = None, **rest: Any) -> Tensor:
    x = layer["x"]
    _require_worthwhile(layer, x.shape[-1], math.prod(x.shape[:-1]))
    # Weights first, so that the rows are quantised last and are still in the cache.
    if gate_weight is not None:
        rest["gate_weight"], rest["gate_scales"] = ops.quantise(gate_weight, WEIGHT_BLOCK)
    weight, scales = ops.quantise(weight, WEIGHT_BLOCK)
    rows, row_scales = ops.quantise(x, ROW_BLOCK)
    rest |= {"activation": layer["activation"], "dtype": x.dtype}
    return ops.scaled_linear(rows, row_scales, weight, scales, **rest)


def _has_large_sibling(layer: fx.Node) -> bool:
    """Whether a sibling is large. Narrow keys and values stay in one GEMM with their queries."""
    readers = list(layer.all_input_nodes[0].users)
    for quantiser in [node for node in readers if node.target is ops.quantise.opaque]:
        readers += [user for result in quantiser.users for user in result.users]
    return any(
        node.target in (ops.linear.opaque, ops.scaled_linear.opaque)
        and named_arguments(node).get("gate_weight") is None
        and (example_size(value_of(node).shape[-1]) or 0) >= LEAST_SIZE
        for node in readers
    )


@rule(call(ops.linear, keep="layer").where(_has_large_sibling))
def quantise_linear(layer: Call) -> Tensor:
    """A large layer is its own sibling."""
    require(layer["weight"].shape[0] >= WEIGHT_BLOCK[0])
    return _in_fp8(layer, layer["weight"], bias=layer["bias"], residual=layer["residual"])


@rule(call(ops.gated_linear, keep="layer"))
def quantise_gated_pair(layer: Call) -> Tensor:
    require(layer["up_weight"].shape[0] >= LEAST_SIZE)
    biases = {"bias": layer["up_bias"], "gate_bias": layer["gate_bias"]}
    return _in_fp8(layer, layer["up_weight"], layer["gate_weight"], **biases)


@rule(call(ops.experts, keep="layer", fp8=False, up_scales=None, down_scales=None))
def quantise_experts(layer: Call) -> Any:
    _require_worthwhile(layer, *layer["down_weight"].shape[1:], layer["ids"].numel())
    return layer(fp8=True)


IN_FP8 = (quantise_linear, quantise_gated_pair, quantise_experts)
