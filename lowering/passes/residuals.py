"""Making an op of each add that stands next to a norm, so that the two can share a pass."""

from torch import fx

from fusedk.lowering import ops
from fusedk.lowering.graph.nodes import aten, is_tensor, value_of
from fusedk.lowering.ops.checks import FLOATS
from fusedk.lowering.ops.definition import OPS
from fusedk.lowering.ops.shapes import same_shape


def claim_residual_adds(graph: fx.Graph) -> None:
    for node in graph.find_nodes(op="call_function", target=aten.add.Tensor):
        neighbours = (OPS.get(n.target) for n in (*node.all_input_nodes, *node.users))
        if any(op in (ops.rms_norm, ops.layer_norm) for op in neighbours) and _is_plain(node):
            node.target = ops.add.opaque


def _is_plain(add: fx.Node) -> bool:
    """Whether it adds two contiguous tensors of one kind, and needs no gradient."""
    if add.kwargs or not all(map(is_tensor, (add, *add.args))):
        return False
    total = value_of(add)
    alike = all(
        (x.dtype, x.device) == (total.dtype, total.device)
        and same_shape(x.shape, total.shape)
        and same_shape(x.stride(), total.stride())
        for x in value_of(add.args)
    )
    dense = total.ndim and same_shape(total.stride(), total.new_empty(total.shape).stride())
    return bool(alike and dense and total.dtype in FLOATS and not total.requires_grad)
