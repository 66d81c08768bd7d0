"""Leave one spelling of each idea in a respelt graph, and drop what does nothing."""

import operator
from itertools import accumulate
from typing import Any

import torch
from torch import fx
from torch._ops import OpOverload

from fusedk.lowering.graph.effects import all_writes, erase_unused, is_barrier, is_random
from fusedk.lowering.graph.nodes import (
    VALUE,
    aten,
    is_tensor,
    is_view,
    named_arguments,
    storages,
    value_of,
)
from fusedk.lowering.graph.sites import origin_of
from fusedk.lowering.graph.sizes import Inexpressible, Sizes
from fusedk.lowering.ops.shapes import same, same_shape, same_strides
from fusedk.patterns.recorder import bypass, replay

_CASTS = {aten.to.device, aten.to.dtype, aten.to.dtype_layout, aten.to.other, aten.type_as.default}
_OUT_OF_PLACE = {
    aten.add_.Tensor: aten.add.Tensor,
    aten.div_.Tensor: aten.div.Tensor,
    aten.index_put_.default: aten.index_put.default,
    aten.masked_fill_.Scalar: aten.masked_fill.Scalar,
    aten.masked_fill_.Tensor: aten.masked_fill.Tensor,
    aten.mul_.Tensor: aten.mul.Tensor,
    aten.relu_.default: aten.relu.default,
    aten.sigmoid_.default: aten.sigmoid.default,
    aten.silu_.default: aten.silu.default,
    aten.sub_.Tensor: aten.sub.Tensor,
    aten.tanh_.default: aten.tanh.default,
}
_NEUTRAL = {aten.mul.Tensor: 1, aten.div.Tensor: 1, aten.add.Tensor: 0, aten.sub.Tensor: 0}

Regions = dict[fx.Node, int]


def normalise(graph: fx.Graph) -> None:
    _detach_sizes(graph)
    _drop_writes_to_temporaries(graph, _regions(graph))
    for node in list(graph.nodes):
        if node.target in _CASTS:
            _spell_cast(node)
        elif node.target in (aten.add.Tensor, aten.sub.Tensor):
            _spell_alpha(node)
    _drop_identities(graph, _regions(graph))


def _regions(graph: fx.Graph) -> Regions:
    """A number for each stretch between two barriers."""
    return dict(zip(graph.nodes, accumulate(map(is_barrier, graph.nodes), initial=0), strict=False))


def _detach_sizes(graph: fx.Graph) -> None:
    """Reading a size would make a node a user of the tensor, which then could not be fused."""
    sizes = Sizes(graph)
    for node in list(graph.nodes):
        readers = (node, *node.all_input_nodes) if node.target is operator.getitem else (node,)
        if any(n.op == "call_method" and n.target == "size" for n in readers):
            try:
                with graph.inserting_before(node):
                    size = sizes.node_for(value_of(node))
            except Inexpressible:
                continue
            for user in list(node.users):
                if user.op != "output" or isinstance(size, fx.Node):
                    user.replace_input_with(node, size)
    erase_unused(
        user
        for node in graph.find_nodes(op="call_method", target="size")
        for user in (node, *node.users)
    )


def _drop_writes_to_temporaries(graph: fx.Graph, regions: Regions) -> None:
    """Spell `t.add_(y)` as `t = t + y` where no other name could see `t` change."""
    for node in list(graph.nodes):
        if node.target not in _OUT_OF_PLACE:
            continue
        target = node.args[0]
        assert isinstance(target, fx.Node)
        if not _is_private(target, node) or regions[target] != regions[node]:
            continue
        written, in_place = value_of(target), node.target
        node.target = _OUT_OF_PLACE[in_place]
        result = replay(node, written.fake_mode)
        if result.dtype != written.dtype or not same_strides(result, written):
            node.target = in_place
            continue
        target.replace_all_uses_with(node, lambda user, write=node: user > write)  # type: ignore[misc]
        # Later views share the written value's storage, so that value goes to the new result.
        node.meta[VALUE], target.meta[VALUE] = written, result


def _is_private(tensor: fx.Node, write: fx.Node) -> bool:
    """Whether an op made `tensor` afresh, and nothing before `write` has kept or viewed it."""
    memory = storages([tensor])
    earlier = [user for user in tensor.users if user < write]
    return all(isinstance(n.target, OpOverload) for n in (tensor, *earlier)) and not (
        memory & storages([*tensor.all_input_nodes, *earlier])
    )


def _spell_cast(node: fx.Node) -> None:
    source, result = value_of(node.args[0]), value_of(node)
    if source.device == result.device and source.dtype != result.dtype:
        formats = (None, torch.preserve_format)
        if named_arguments(node).get("memory_format") in formats:
            others = node.all_input_nodes
            node.target, node.args, node.kwargs = aten.to.dtype, (node.args[0], result.dtype), {}
            erase_unused(others)


def _spell_alpha(node: fx.Node) -> None:
    """Inductor's rewrite of a product and a sum into `addmm` forgets `alpha`."""
    left, right, alpha = named_arguments(node).values()
    result = value_of(node)
    if alpha == 1 or not is_tensor(right) or not result.is_floating_point():
        return
    for target, argument in ((aten.to.dtype, result.dtype), (aten.mul.Tensor, alpha)):
        with node.graph.inserting_before(node):
            right = node.graph.call_function(target, (right, argument))
        right.meta = origin_of(node) | {VALUE: replay(right, result.fake_mode)}
    node.args, node.kwargs = (left, right), {}


def _drop_identities(graph: fx.Graph, regions: Regions) -> None:
    written = all_writes(graph.nodes)
    returned = storages(graph.output_node().all_input_nodes)
    views: dict[Any, fx.Node] = {}
    for node in list(graph.nodes):
        if node._erased or not isinstance(node.target, OpOverload) or not is_tensor(node):
            continue
        # A hook, a mode switch or the caller could tell two tensors apart.
        if not all(isinstance(u.target, OpOverload) for u in node.users) or any(
            regions[user] != regions[node] for user in node.users
        ):
            continue
        if is_view(node):
            twin = views.setdefault(
                (regions[node], node.target, repr(node.args), repr(node.kwargs)), node
            )
            source = node.all_input_nodes[0] if twin is node or twin._erased else twin
            if _same_tensor(node, source):
                bypass(node, source)
        elif (copied := _copied_by(node)) and _same_tensor(node, copied, offset=False):
            if not storages([node, copied]) & written and not storages([node]) & returned:
                bypass(node, copied)


def _copied_by(node: fx.Node) -> fx.Node | None:
    """The operand whose values the node leaves as they are, if there is one."""
    source, *rest = named_arguments(node).values()
    if node.target in _NEUTRAL:
        unchanged = isinstance(rest[0], int | float) and rest[0] == _NEUTRAL[node.target]
    elif node.target is aten.dropout.default:
        unchanged = not is_random(node)
    else:
        unchanged = node.target is aten.clone.default
    return source if unchanged and is_tensor(source) else None


def _same_tensor(node: fx.Node, source: fx.Node, offset: bool = True) -> bool:
    a, b = value_of(node), value_of(source)
    return (
        is_tensor(source)
        and a.dtype == b.dtype
        and same_shape(a.shape, b.shape)
        and same_strides(a, b)
        and (not offset or same(a.storage_offset(), b.storage_offset()))
        and not _permutes(node, source)
    )


def _permutes(node: fx.Node, source: fx.Node) -> bool:
    """A transposed expansion can look like its source, yet send gradients elsewhere."""
    value = value_of(node)
    expanded = any(same(s, 0) for s in value.stride())
    return expanded and node.args[0] is source and node.target is not aten.slice.Tensor
