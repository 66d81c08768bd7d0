"""Dropout that is switched off gives back its very operand. Tracing takes it for a copy."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import fx

from fusedk.lowering.graph.nodes import (
    VALUE,
    aten,
    graphs_in,
    is_tensor,
    storages,
    value_of,
)
from fusedk.patterns.recorder import replay

_DROPOUTS = (F.dropout, torch.dropout, aten.dropout, aten.dropout.default)


def bypass_inactive_dropout(module: fx.GraphModule) -> None:
    """Otherwise a write to its result would not reach its operand."""
    for body in graphs_in(module):
        for node in [x for x in body.graph.nodes if x.target in _DROPOUTS]:
            source = _passed_through(*node.args, **node.kwargs)
            # The body of a conditional or a checkpoint may neither write nor return its input.
            if source is not None and (body is module or not _is_input(source)):
                _bypass(node, source)


def _passed_through(
    input: fx.Node, p: Any = 0.5, training: Any = True, inplace: Any = False, train: Any = True
) -> fx.Node | None:
    """Given the arguments of any spelling of dropout."""
    is_off = training is False or train is False or (isinstance(p, int | float) and p == 0)
    return input if is_off else None


def _is_input(node: fx.Node) -> bool:
    return not storages([node]).isdisjoint(storages(node.graph.find_nodes(op="placeholder")))


def _bypass(node: fx.Node, source: fx.Node) -> None:
    aliases = _aliases_of(node) if is_tensor(node) else []
    node.replace_all_uses_with(source)
    node.graph.erase_node(node)
    for alias in aliases:
        alias.meta[VALUE] = replay(alias, value_of(source).fake_mode)


def _aliases_of(node: fx.Node) -> list[fx.Node]:
    """The later nodes whose examples lie in this one's memory."""
    memory, found = storages([node]), [node]
    for earlier in found:
        found += [x for x in earlier.users if storages([x]) & memory and x not in found]
    return sorted(found[1:])
