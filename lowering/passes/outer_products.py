"""A float32 GEMM with a K of 1, as for a RoPE table's angles, becomes a multiplication.

On a GPU Inductor would call the vendor's library for it, between kernels that it could have fused.
"""

import torch
from torch import fx

from fusedk.lowering.graph.nodes import aten, is_tensor, value_of
from fusedk.lowering.shapes import same


def spell_outer_products(module: fx.GraphModule) -> None:
    graph = module.graph
    for node in graph.find_nodes(op="call_function", target=aten.matmul.default):
        if all(map(is_tensor, (node, *node.args))) and _is_outer(*value_of([*node.args, node])):
            with graph.inserting_before(node):
                product = graph.call_function(aten.mul.Tensor, node.args)
            product.meta = node.meta.copy()
            node.target, node.args = aten.contiguous.default, (product,)
    module.recompile()


def _is_outer(left: torch.Tensor, right: torch.Tensor, result: torch.Tensor) -> bool:
    plain = left.dtype == right.dtype == result.dtype == torch.float32 and not result.requires_grad
    matrices = min(left.ndim, right.ndim) >= 2
    return plain and matrices and same(left.shape[-1], 1) and result.is_contiguous()
