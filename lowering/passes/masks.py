"""Dropping the terms of attention's mask that hold everywhere.

Transformers spells a padding mask as `(queries >= 0) & padding`, which has a row for each query.
Without the first term one row serves them all, and no square is stored or summarised.
"""

from functools import cache

import torch
from torch import fx

from fusedk.lowering import ops
from fusedk.lowering.graph.building import add_call
from fusedk.lowering.graph.effects import all_writes, erase_unused
from fusedk.lowering.graph.nodes import aten, is_tensor, named_arguments, storages, value_of
from fusedk.lowering.ops.definition import OPS
from fusedk.lowering.passes.integers import Integers
from fusedk.lowering.shapes import same_shape

_ATTENTIONS = (ops.attention, ops.attention_with_dropout)
_ANDS = (aten.__and__.Tensor, aten.bitwise_and.Tensor, aten.logical_and.default)
_DEEPEST = 16


def narrow_masks(graph: fx.Graph) -> None:
    attentions = [node for node in graph.nodes if OPS.get(node.target) in _ATTENTIONS]
    if not attentions:
        return
    masks = _Masks(graph)
    for node in attentions:
        given = named_arguments(node)
        if (mask := given["mask"]) is None or not masks.is_intact(mask):
            continue
        narrow = masks.narrowed(mask, _DEEPEST)
        if narrow is None:
            given |= {"mask": None, "masked_score": None}
        elif _has_fewer_rows(value_of(narrow), value_of(mask)):
            given |= {"mask": narrow}
        else:
            continue
        node.args, node.kwargs = tuple(given.values()), {}
        erase_unused([mask])
    erase_unused(masks.made)


def _has_fewer_rows(narrow: torch.Tensor, mask: torch.Tensor) -> bool:
    has_all_keys = same_shape(narrow.shape[-1:], mask.shape[-1:])
    return has_all_keys and not same_shape(narrow.shape[-2:], mask.shape[-2:])


class _Masks:
    def __init__(self, graph: fx.Graph) -> None:
        self._written = all_writes(graph.nodes)
        self._integers = Integers(self.is_intact)
        self.narrowed = cache(self._narrowed_anew)  # Layers share their mask, and so its summary.
        self.made: list[fx.Node] = []

    def is_intact(self, node: fx.Node) -> bool:
        return self._written.isdisjoint(storages([node]))

    def _narrowed_anew(self, node: fx.Node, depth: int) -> fx.Node | None:
        """A mask that broadcasts to this one, or None if it holds everywhere."""
        if node.target is aten.new_ones.default or self._is_certain(node):
            return None
        terms = [x for x in node.all_input_nodes if is_tensor(x)]
        are_masks = all(value_of(x).dtype == torch.bool and self.is_intact(x) for x in terms)
        is_alike = all(value_of(x).device == value_of(node).device for x in terms)
        if not (depth and are_masks and is_alike and node.target in (aten.expand.default, *_ANDS)):
            return node
        left = [x for term in terms if (x := self.narrowed(term, depth - 1)) is not None]
        if len(left) < 2:
            return left[0] if left else None
        if left == terms:
            return node
        self.made.append(add_call(node, node, aten.logical_and.default, *left))
        return self.made[-1]

    def _is_certain(self, node: fx.Node) -> bool:
        if node.target is not aten.ge.Scalar or not isinstance(bound := node.args[1], int):
            return False
        return self._integers.bounds_of(node.args[0]).low >= bound
