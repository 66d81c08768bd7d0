"""Dropout that is switched off gives back its very operand. Tracing takes it for a copy."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, fx

from fusedk.lowering.graph.nodes import VALUE, aten, is_tensor, storages, tensors_in, value_of
from fusedk.patterns.recorder import below_autograd, set_requires_grad

_DROPOUTS = (F.dropout, torch.dropout, aten.dropout, aten.dropout.default)


def bypass_inactive_dropout(graph: fx.Graph) -> None:
    """Otherwise a write to its result would not reach its operand."""
    for node in [x for x in graph.nodes if x.op == "call_function" and x.target in _DROPOUTS]:
        if _is_inactive(*node.args, **node.kwargs):
            source = node.all_input_nodes[0]
            aliases = _aliases_of(node) if is_tensor(node) else []
            node.replace_all_uses_with(source)
            graph.erase_node(node)
            for alias in aliases:
                alias.meta[VALUE] = _traced_again(alias, value_of(source))


def _is_inactive(
    input: Any, p: Any = 0.5, training: Any = True, inplace: Any = False, train: Any = True
) -> bool:
    return training is False or train is False or (isinstance(p, int | float) and p == 0)


def _aliases_of(node: fx.Node) -> list[fx.Node]:
    """The later nodes whose examples lie in this one's memory."""
    memory, found = storages([node]), [node]
    for earlier in found:
        found += [x for x in earlier.users if storages([x]) & memory and x not in found]
    return sorted(found[1:])


def _traced_again(node: fx.Node, source: Any) -> Any:
    args, kwargs = fx.map_arg((node.args, node.kwargs), value_of)
    call: Any = getattr(Tensor, node.target) if isinstance(node.target, str) else node.target
    with below_autograd(source.fake_mode):
        result = call(*args, **kwargs)
    set_requires_grad(result, any(x.requires_grad for x in tensors_in(value_of(node))))
    return result
