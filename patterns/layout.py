"""Keeping eager's strides, since a later `view` or the caller may depend on them.

Where an op lays its result out otherwise than the nodes it replaces, the matcher adds a copy.
Most of these copies turn out to be invisible, and go again.
"""

from typing import Any

import torch
from torch import Tensor, fx

from fusedk.lowering import ops
from fusedk.lowering.graph.effects import all_writes, erase_unused
from fusedk.lowering.graph.nodes import VALUE, aten, is_view, storages, value_of
from fusedk.lowering.ops.definition import LIBRARY, OPS
from fusedk.lowering.shapes import dense_in_order, same_strides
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


def drop_invisible_copies(graph: fx.Graph) -> None:
    visible = all_writes(graph.nodes) | storages(graph.output_node().all_input_nodes)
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
    """The new example values of the views after a copy, if nothing else would notice its loss."""
    values: dict[fx.Node, Any] = {copy: source}
    pending = [copy]
    for node in pending:
        old, new = value_of(node), values[node]
        unchanged = isinstance(new, Tensor) and same_strides(new, old)
        for user in node.users:
            if is_view(user) or user.target in _MAY_COPY:
                if user.target is aten.view.default and not unchanged:
                    return None
                values[user] = replay(user, source.fake_mode, values)  # type: ignore[attr-defined]
                pending.append(user)
            elif not unchanged and (
                user.target not in OPS or user.target in _FOLLOW_THEIR_OPERANDS
            ):
                return None
    return values
