"""Preparing RoPE's tables once, for all the layers that read them."""

from typing import Any

import torch
from torch import fx

from fusedk.lowering import ops
from fusedk.lowering.graph.effects import all_writes, writes
from fusedk.lowering.graph.nodes import VALUE, aten, base_of, named_arguments, storages, value_of
from fusedk.lowering.ops.definition import OPS
from fusedk.lowering.runtime.platform import Unsupported, runtime_for
from fusedk.lowering.shapes import example_size, same
from fusedk.lowering.torch_internals import storage_of

_LEAST_ELEMENTS = 2**16  # Of the heads. With fewer, the copy's launch costs more than it saves.


def share_lookups(graph: fx.Graph, platform: str | None) -> None:
    """Look a table's rows up beforehand, where the kernel that rotates the heads cannot.

    Those are the CPU's kernel and the epilogues of GEMMs.
    """
    done: dict[Any, fx.Node] = {}
    for node in list(graph.nodes):
        if written := writes(node):
            done = {key: n for key, n in done.items() if not storages(n.all_input_nodes) & written}
        if OPS.get(node.target) is not ops.rotary or not _is_better_apart(node, platform):
            continue
        arguments = named_arguments(node)
        positions, wraps = arguments["positions"], arguments["out_of_range"] == "wrap"
        for name in ("cos", "sin"):
            key = (_elements(arguments[name]), _elements(positions), wraps)
            if key not in done:
                done[key] = _lookup(arguments[name], positions, wraps, before=node)
            arguments[name] = done[key]
        node.args, node.kwargs = tuple((arguments | {"positions": None}).values()), {}


def _is_better_apart(rotary: fx.Node, platform: str | None) -> bool:
    given, result = value_of(named_arguments(rotary)), value_of(rotary)
    if given["positions"] is None or given["out_of_range"] == "skip" or result.requires_grad:
        return False
    as_rules_give_it = given["offsets"] is given["angles"] is None
    if not as_rules_give_it or given["positions"].ndim != result.ndim - 1:
        return False
    try:
        platform = platform or runtime_for(result.device).device.platform
    except Unsupported:
        return False
    return platform == "cpu" or _follows_a_layer(rotary)


def _follows_a_layer(rotary: fx.Node) -> bool:
    source = base_of(rotary.all_input_nodes[0])
    if OPS.get(source.target) is ops.rms_norm:
        source = base_of(source.all_input_nodes[0])
    return OPS.get(source.target) is ops.linear


def _elements(node: fx.Node) -> Any:
    """A key that is equal for two views of the same elements."""
    x = value_of(node)
    return storage_of(x), repr((x.dtype, x.shape, x.stride(), x.storage_offset()))


def _lookup(table: fx.Node, positions: fx.Node, wraps: bool, before: fx.Node) -> fx.Node:
    target: Any = aten.index.Tensor if wraps else aten.embedding.default
    args = (table, [positions] if wraps else positions)
    with before.graph.inserting_before(before):
        rows = before.graph.call_function(target, args)
    with value_of(table).fake_mode:
        rows.meta[VALUE] = target(value_of(table).detach(), value_of(args[1]))
    return rows


def pack_rotary_tables(graph: fx.Graph) -> None:
    """Make a strided table dense, so that heads can be rotated a vector at a time."""
    written = all_writes(graph.nodes)
    copies: dict[fx.Node, fx.Node] = {}
    for node in list(graph.nodes):
        if OPS.get(node.target) is not ops.rotary or value_of(node).requires_grad:
            continue
        arguments = named_arguments(node)
        for table in dict.fromkeys(filter(None, (arguments["cos"], arguments["sin"]))):
            if _packing_pays(value_of(table), value_of(node)) and not storages([table]) & written:
                if table not in copies:
                    copies[table] = _dense(table, before=node)
                node.replace_input_with(table, copies[table])


def _packing_pays(table: torch.Tensor, heads: torch.Tensor) -> bool:
    entries, elements = (example_size(x.numel()) or 0 for x in (table, heads))
    return not same(table.stride(-1), 1) and elements >= max(2 * entries, _LEAST_ELEMENTS)


def _dense(table: fx.Node, before: fx.Node) -> fx.Node:
    options = {"memory_format": torch.contiguous_format}
    with before.graph.inserting_before(before):
        copy = before.graph.call_function(aten.clone.default, (table,), {**options})
    with value_of(table).fake_mode:
        copy.meta[VALUE] = value_of(table).detach().clone(**options)
    return copy
