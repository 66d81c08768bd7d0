"""Making a strided RoPE table dense, once, so that heads can be rotated a vector at a time."""

import torch
from torch import fx

from fusedk.lowering import ops
from fusedk.lowering.graph.effects import all_writes
from fusedk.lowering.graph.nodes import VALUE, aten, named_arguments, storages, value_of
from fusedk.lowering.ops.definition import OPS
from fusedk.lowering.shapes import example_size, same

_LEAST_ELEMENTS = 2**16  # Of the heads. With fewer, the copy's launch costs more than it saves.


def pack_rotary_tables(graph: fx.Graph) -> None:
    written = all_writes(graph.nodes)
    copies: dict[fx.Node, fx.Node] = {}
    for node in list(graph.nodes):
        if OPS.get(node.target) is not ops.rotary or value_of(node).requires_grad:
            continue
        arguments = named_arguments(node)
        for table in dict.fromkeys(filter(None, (arguments["cos"], arguments["sin"]))):
            if _pays(value_of(table), value_of(node)) and not storages([table]) & written:
                if table not in copies:
                    copies[table] = _dense(table, before=node)
                node.replace_input_with(table, copies[table])


def _pays(table: torch.Tensor, heads: torch.Tensor) -> bool:
    entries, elements = (example_size(x.numel()) or 0 for x in (table, heads))
    return not same(table.stride(-1), 1) and elements >= max(2 * entries, _LEAST_ELEMENTS)


def _dense(table: fx.Node, before: fx.Node) -> fx.Node:
    options = {"memory_format": torch.contiguous_format}
    with before.graph.inserting_before(before):
        copy = before.graph.call_function(aten.clone.default, (table,), {**options})
    with value_of(table).fake_mode:
        copy.meta[VALUE] = value_of(table).detach().clone(**options)
    return copy
