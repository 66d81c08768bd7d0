"""Keeping eager's strides, since a later `view` or the caller may depend on them.

Where an op lays its result out otherwise than the nodes it replaces, the matcher adds a copy.
Most of these copies turn out to be invisible, and go again.
"""

import heapq
from typing import Any

import torch
from torch import Tensor, fx

from fusedk.lowering import ops
from fusedk.lowering.graph.effects import all_writes, erase_unused, exposed_storages, writes
from fusedk.lowering.graph.nodes import VALUE, aten, is_tensor, is_view, storages, value_of
from fusedk.lowering.ops.definition import LIBRARY, OPS
from fusedk.lowering.shapes import dense_in_order, same_strides
from fusedk.lowering.torch_internals import OpOverload
from fusedk.patterns.recorder import bypass, replay

LIBRARY.define("relayout(Tensor x, int[] order) -> Tensor")
LIBRARY.impl("relayout", dense_in_order, "CompositeImplicitAutograd")
RELAYOUT = torch.ops.fusedk.relayout.default

_MAY_COPY = (aten.contiguous.default, aten.reshape.default, aten.flatten.using_ints, RELAYOUT)
# The other ops' results have one layout, whatever their operands have.
_FOLLOW_THEIR_OPERANDS = (
    ops.rms_norm.opaque,
    ops.rotary.opaque,
    ops.rotary_pair.opaque,
    ops.einsum.opaque,
)
_LIKE_POINTWISE = (aten.to.dtype, aten.cat.default, aten.pad.default, ops.rms_norm.opaque)


def drop_invisible_copies(graph: fx.Graph) -> None:
    visible = all_writes(graph.nodes) | exposed_storages(graph)
    for copy in graph.find_nodes(op="call_function", target=RELAYOUT):
        source = copy.all_input_nodes[0]
        values = _values_without(copy, value_of(source))
        if values is None or storages([copy, *values]) & visible:
            continue
        copy.replace_all_uses_with(source)
        erase_unused([copy])
        del values[copy]
        for node, value in values.items():
            node.meta[VALUE] = value
        for node in values:
            operand = node.all_input_nodes[0]
            if node.target is aten.contiguous.default and value_of(operand).is_contiguous():
                bypass(node, operand)


def _values_without(copy: fx.Node, source: Tensor) -> dict[fx.Node, Any] | None:
    """The new example values of the nodes after a copy, if nothing else would notice its loss."""
    values: dict[fx.Node, Any] = {copy: source}
    mode = source.fake_mode  # type: ignore[attr-defined]

    def has_changed(node: fx.Node) -> bool:
        if node not in values:
            return False
        return not (isinstance(values[node], Tensor) and same_strides(values[node], value_of(node)))

    # In the graph's order, so that a node is replayed once, with all of its new operands.
    pending, seen = sorted(copy.users), set(copy.users)
    while pending:
        node = heapq.heappop(pending)
        changed = any(map(has_changed, node.all_input_nodes))
        if is_view(node) or node.target in _MAY_COPY:
            try:
                values[node] = replay(node, mode, values)
            except (RuntimeError, ValueError):  # A `view` that the new strides do not allow.
                return None
        elif changed and _can_be_replayed(node):
            old, new = value_of(node), replay(node, mode, values)
            if same_strides(new, old):
                continue
            # Any other layout might cost its readers a copy. Autocast may have chosen the dtype.
            if not new.is_contiguous() or new.dtype != old.dtype:
                return None
            values[node] = new
        elif changed and (node.target not in OPS or node.target in _FOLLOW_THEIR_OPERANDS):
            return None
        for user in node.users.keys() - seen if node in values else ():
            seen.add(user)
            heapq.heappush(pending, user)
    return values


def _can_be_replayed(node: fx.Node) -> bool:
    """Whether its operands' strides decide those of the node's fresh result, and nothing else."""
    target = node.target
    if not isinstance(target, OpOverload) or not is_tensor(node) or writes(node):
        return False
    return target in _LIKE_POINTWISE or torch.Tag.pointwise in target.tags
