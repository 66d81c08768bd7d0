"""Taking autocast's casts into the launch list.

Left to Inductor, they would all run ahead of the list and be alive at once, or else cut it.
"""

from contextlib import suppress
from typing import Any

import torch
from torch import fx

from fusedk.lowering.graph.building import replace_with_equal
from fusedk.lowering.graph.effects import all_writes, scopes_of
from fusedk.lowering.graph.nodes import is_stored, readers_of, value_of
from fusedk.lowering.kernels.table import is_anchor
from fusedk.lowering.ops.definition import OPS
from fusedk.lowering.ops.policy import Policy
from fusedk.lowering.passes.expression_calls import CASTS, become, expression_call, is_expressible
from fusedk.lowering.passes.op_nodes import device_of, is_intact, is_joinable
from fusedk.lowering.passes.select import accept_like
from fusedk.lowering.runtime.platform import Unsupported


def _readers(cast: fx.Node) -> list[fx.Node]:
    """A forward graph also returns the cast, to be saved for the backward pass."""
    return [reader for reader in readers_of(cast) if reader.op != "output"]


def _narrowing_casts(graph: fx.Graph) -> list[fx.Node]:
    """The narrowing casts that only fusedk's GPU kernels read, of tensors that nothing writes."""
    casts = sorted(x for op in CASTS for x in graph.find_nodes(op="call_function", target=op))
    written = all_writes(graph.nodes) if casts else set()

    def is_ours(reader: fx.Node) -> bool:
        taken = is_joinable(reader) and is_anchor(OPS[reader.target])
        return taken and device_of(reader).architecture.is_gpu

    return [
        node
        for node in casts
        if (readers := _readers(node)) and all(map(is_ours, readers)) and is_expressible(node)
        if value_of(node.args[0]).dtype == torch.float32 and value_of(node).itemsize == 2
        if is_intact(node, written)
    ]


def share_casts(graph: fx.Graph) -> None:
    """Merge the casts that autocast repeats for each layer that reads an activation."""
    firsts: dict[Any, fx.Node] = {}
    casts = _narrowing_casts(graph)
    scopes = scopes_of(graph) if casts else {}
    for node in (cast for cast in casts if _readers(cast) == readers_of(cast)):
        key = (scopes[node], node.args[0], value_of(node).dtype, repr(value_of(node).stride()))
        if (first := firsts.setdefault(key, node)) is not node:
            replace_with_equal(node, first)


def claim_weight_casts(graph: fx.Graph, policy: Policy) -> None:
    for node in _narrowing_casts(graph):
        if is_stored(node.all_input_nodes[0]) and (readers := _readers(node)):
            with suppress(Unsupported):
                become(node, expression_call([node]))
                accept_like(node, readers[0], policy)
