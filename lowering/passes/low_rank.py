"""In a backward graph, an adapter's share of a gradient becomes a term of its layer's GEMM."""

from torch import fx

from fusedk.lowering import ops
from fusedk.lowering.graph.building import add_call, replace_with_equal
from fusedk.lowering.graph.nodes import aten, is_tensor, named_arguments, value_of
from fusedk.lowering.ops.definition import OPS
from fusedk.lowering.ops.low_rank import MOST_RANK
from fusedk.lowering.ops.policy import Policy
from fusedk.lowering.passes.op_nodes import device_of, is_joinable
from fusedk.lowering.passes.select import accept_like
from fusedk.lowering.shapes import example_size, same_layout
from fusedk.lowering.torch_internals import is_erased


def merge_low_rank_products(graph: fx.Graph, policy: Policy) -> None:
    """Autograd sums the products that flow into a tensor one after the other."""
    for total in sorted(graph.find_nodes(op="call_function", target=aten.add.Tensor))[::-1]:
        pairs = [] if is_erased(total) else [x for x in _addends(total) if _is_product(x[1])]
        if pairs and device_of(pairs[0][1]).under(policy).architecture.wgmma:
            _merge(total, *max(pairs, key=lambda pair: _depth(pair[1])), policy)


def _addends(node: fx.Node) -> list[tuple[fx.Node, fx.Node]]:
    """Both orders of a sum's operands, if they are alike and only it reads the second."""
    if node.target is not aten.add.Tensor or node.kwargs or len(node.all_input_nodes) != 2:
        return []
    a, b = node.all_input_nodes
    alike = all(is_tensor(x) and same_layout(value_of(x), value_of(node)) for x in (a, b))
    return [pair for pair in ((a, b), (b, a)) if alike and len(pair[1].users) == 1]


def _is_product(node: fx.Node) -> bool:
    if not (is_joinable(node) and OPS[node.target] is ops.linear and len(node.users) == 1):
        return False
    x, weight, *extras = value_of([*named_arguments(node).values()])
    return all(extra is None for extra in extras) and x.itemsize == weight.itemsize == 2


def _depth(product: fx.Node) -> int:
    return example_size(value_of(product.args[0]).shape[-1]) or 0


def _merge(total: fx.Node, earlier: fx.Node, layer: fx.Node, policy: Policy) -> None:
    def is_thin(node: fx.Node) -> bool:
        return _is_product(node) and 0 < _depth(node) <= min(MOST_RANK, _depth(layer) // 2)

    def with_term(y: fx.Node, thin: fx.Node) -> fx.Node:
        given = y, *thin.args[:2], 1.0, value_of(total).dtype
        node = add_call(total, total, ops.add_low_rank.opaque, *given)
        accept_like(node, layer, policy)
        return node

    result, rest = layer, earlier
    while len(rest.users) == 1 and (
        pair := next((x for x in _addends(rest) if is_thin(x[1])), None)
    ):
        result, rest = with_term(result, pair[1]), pair[0]
    if is_thin(rest):
        replace_with_equal(total, with_term(result, rest))
    elif result is not layer:
        replace_with_equal(total, add_call(total, total, aten.add.Tensor, rest, result))
