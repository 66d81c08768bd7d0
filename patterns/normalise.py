"""Leave one spelling of each idea in a respelt graph, and drop what does nothing."""

import operator
from typing import Any

import torch
from torch import fx

from fusedk.lowering.graph.effects import (
    SIZE_READERS,
    Scopes,
    all_writes,
    erase_unused,
    exposed_storages,
    is_pure,
    is_random,
    scopes_of,
)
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
from fusedk.lowering.shapes import same, same_layout
from fusedk.lowering.torch_internals import OpOverload, is_erased
from fusedk.patterns.recorder import bypass, replay
from fusedk.patterns.temporaries import drop_writes_to_temporaries

_CASTS = {aten.to.device, aten.to.dtype, aten.to.dtype_layout, aten.to.other, aten.type_as.default}
_SYNONYMS: dict[Any, Any] = {
    aten.concat.default: aten.cat.default,
    aten.concatenate.default: aten.cat.default,
    aten.divide.Tensor: aten.div.Tensor,
    aten.linalg_matmul.default: aten.matmul.default,
    aten.max.other: aten.maximum.default,
    aten.multiply.Tensor: aten.mul.Tensor,
    aten.negative.default: aten.neg.default,
    aten.special_erf.default: aten.erf.default,
    aten.special_expit.default: aten.sigmoid.default,
    aten.special_softmax.default: aten.softmax.int,
    aten.subtract.Tensor: aten.sub.Tensor,
    aten.swapaxes.default: aten.transpose.int,
    aten.swapdims.default: aten.transpose.int,
    aten.true_divide.Tensor: aten.div.Tensor,
}
_SHAPED_LIKE: dict[Any, Any] = {
    aten.expand_as.default: aten.expand.default,
    aten.reshape_as.default: aten.reshape.default,
    aten.view_as.default: aten.view.default,
}
_NEUTRAL = {aten.mul.Tensor: 1, aten.div.Tensor: 1, aten.add.Tensor: 0, aten.sub.Tensor: 0}


def normalise(graph: fx.Graph) -> None:
    sizes = Sizes(graph)
    _detach_sizes(graph, sizes)
    for node in list(graph.nodes):
        node.target = _SYNONYMS.get(node.target, node.target)
        if node.target in _SHAPED_LIKE:
            _spell_shape(node, sizes)
        elif node.target in _CASTS:
            _spell_cast(node)
        elif node.target is aten.dropout_.default and not is_random(node):
            graph.erase_node(node)
    drop_writes_to_temporaries(graph)
    for node in graph.find_nodes(op="call_function", target=aten.addmm.default):
        _clean_ignored_addend(node)
    _drop_dead_ops(graph)
    _drop_identities(graph, scopes_of(graph))


def _detach_sizes(graph: fx.Graph, sizes: Sizes) -> None:
    """Reading a size would make a node a user of the tensor, which then could not be fused."""
    readers = [node for node in graph.nodes if node.target in SIZE_READERS]
    readers += [user for node in readers for user in node.users if user.target is operator.getitem]
    for node in readers:
        try:
            with graph.inserting_before(node):
                size = sizes.node_for(value_of(node))
        except Inexpressible:
            continue
        for user in list(node.users):
            if user.op != "output" or isinstance(size, fx.Node):
                user.replace_input_with(node, size)
    erase_unused(readers)


def _spell_shape(node: fx.Node, sizes: Sizes) -> None:
    try:
        with node.graph.inserting_before(node):
            shape = [sizes.node_for(size) for size in value_of(node).shape]
    except Inexpressible:
        return
    node.target, node.args, node.kwargs = _SHAPED_LIKE[node.target], (node.args[0], shape), {}


def _spell_cast(node: fx.Node) -> None:
    source, result = value_of(node.args[0]), value_of(node)
    if source.device == result.device and source.dtype != result.dtype:
        formats = (None, torch.preserve_format)
        if named_arguments(node).get("memory_format") in formats:
            others = node.all_input_nodes
            node.target, node.args, node.kwargs = aten.to.dtype, (node.args[0], result.dtype), {}
            erase_unused(others)


def _clean_ignored_addend(node: fx.Node) -> None:
    """Inductor may multiply the addend by a `beta` of 0, which would let its NaN through."""
    arguments, result = named_arguments(node), value_of(node)
    if arguments["beta"] != 0 or not is_tensor(node) or not result.is_floating_point():
        return
    with node.graph.inserting_before(node):
        finite = node.graph.call_function(aten.nan_to_num.default, (arguments["self"], 0, 0, 0))
    finite.meta = origin_of(node) | {VALUE: replay(finite, result.fake_mode)}
    node.update_arg(0, finite)


def _drop_dead_ops(graph: fx.Graph) -> None:
    """Such as attention weights that a layer returns and its caller ignores."""
    for node in reversed(graph.nodes):
        stock = getattr(node.target, "namespace", None) == "aten" or node.target is operator.getitem
        if stock and not node.users and is_pure(node) and not node.meta.get("unbacked_bindings"):
            graph.erase_node(node)


def _drop_identities(graph: fx.Graph, scopes: Scopes) -> None:
    written = all_writes(graph.nodes)
    exposed = exposed_storages(graph)
    firsts: dict[Any, fx.Node] = {}

    def first_like(node: fx.Node) -> fx.Node | None:
        key = (scopes[node], node.target, repr(node.args), repr(node.kwargs))
        first = firsts.setdefault(key, node)
        return None if first is node or is_erased(first) else first

    for node in list(graph.nodes):
        if is_erased(node) or not isinstance(node.target, OpOverload) or not is_tensor(node):
            continue
        # A hook, a mode switch or the caller could tell two tensors apart.
        if not all(isinstance(u.target, OpOverload) for u in node.users) or any(
            scopes[user] != scopes[node] for user in node.users
        ):
            continue
        if is_view(node):
            source = first_like(node) or node.all_input_nodes[0]
            if _same_tensor(node, source):
                bypass(node, source)
            continue
        is_upcast = node.target is aten.to.dtype and value_of(node).dtype == torch.float32
        equal = first_like(node) if is_upcast else _copied_by(node)
        if equal and _same_tensor(node, equal, offset=False):
            changed = storages([node, equal, *node.all_input_nodes]) & written
            if not changed and not storages([node]) & exposed:
                bypass(node, equal)


def _copied_by(node: fx.Node) -> fx.Node | None:
    """The operand whose values the node leaves as they are, if there is one."""
    source, *rest = named_arguments(node).values()
    if node.target in _NEUTRAL:
        unchanged = isinstance(rest[0], int | float) and rest[0] == _NEUTRAL[node.target]
    elif node.target is aten.dropout.default:  # That within `multi_head_attention_forward`.
        unchanged = not is_random(node)
    else:
        unchanged = node.target is aten.clone.default
    return source if unchanged and is_tensor(source) else None


def _same_tensor(node: fx.Node, source: fx.Node, offset: bool = True) -> bool:
    a, b = value_of(node), value_of(source)
    return (
        is_tensor(source)
        and same_layout(a, b)
        and (not offset or same(a.storage_offset(), b.storage_offset()))
        and not _permutes(node, source)
    )


def _permutes(node: fx.Node, source: fx.Node) -> bool:
    """A transposed expansion can look like its source, yet send gradients elsewhere."""
    value = value_of(node)
    expanded = any(same(s, 0) for s in value.stride())
    return expanded and node.args[0] is source and node.target is not aten.slice.Tensor
