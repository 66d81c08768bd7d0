"""Keeping a value's own memory, offset and strides, where the program can see them.

Inductor replaces an op that changes no value with its operand, and a GEMM with a slice of a padded
one. The caller notices that in an output, and so does whatever addresses the value by its strides.
"""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any
from unittest.mock import patch

import torch
from torch import fx
from torch._inductor.fx_passes import post_grad
from torch._prims_common import is_non_overlapping_and_dense_or_false

from fusedk.handover.functional import (
    SNAPSHOT,
    base_of,
    bypass,
    home_of,
    interpose,
    is_tensor,
    value_of,
    write_backs,
)
from fusedk.lowering.graph.nodes import aten
from fusedk.lowering.shapes import same, same_layout

_have_same_layout = post_grad.same_meta


@contextmanager
def outputs_kept_apart(graph: fx.Graph) -> Iterator[None]:
    """An output keeps its own memory and its strides, whatever is dropped or padded within this."""
    written = write_backs(graph)
    outputs = filter(is_tensor, graph.output_node().all_input_nodes)
    homes = sorted({home_of(node, written) for node in outputs})
    snapshots = {interpose(SNAPSHOT, x, x.next): x for x in homes if x.op == "call_function"}
    yield
    taken: set[fx.Node] = set()
    for snapshot, original in snapshots.items():
        (source,) = snapshot.all_input_nodes
        home = home_of(source, written)
        has_moved = source is not original and not _lies_alike(source, snapshot)
        if home.op != "call_function" or home in taken or has_moved:
            taken.add(snapshot)
        else:
            taken.add(home)
            bypass(snapshot)


def _lies_alike(source: fx.Node, copy: fx.Node) -> bool:
    """The example value of a view is stale once its base is padded, so that is looked at too."""
    view, whole, wanted = map(value_of, (source, base_of(source), copy))
    has_only_more_rows = whole.ndim == wanted.ndim and all(
        map(same, whole.stride(), wanted.stride())
    )
    return same_layout(view, wanted) and (has_only_more_rows or same(whole.numel(), wanted.numel()))


@contextmanager
def addressed_values_kept(graph: fx.Graph) -> Iterator[None]:
    """A value that `as_strided` or a write addresses keeps its layout, whatever replaces it."""
    bases = sorted({base_of(x) for node in graph.nodes for x in _addressed_by(node)})
    fresh = (x for x in bases if x.op == "call_function" and _is_like_its_clone(value_of(x)))
    snapshots = {interpose(SNAPSHOT, x, x.next): x for x in fresh}
    yield
    for snapshot, original in snapshots.items():
        if snapshot.all_input_nodes == [original]:
            bypass(snapshot)


def _addressed_by(node: fx.Node) -> list[fx.Node]:
    if node.target in (aten.as_strided.default, aten.as_strided_scatter.default):
        return node.all_input_nodes[:1]
    return list(node.kwargs.get("_all_bases", ()))  # type: ignore[arg-type]


def _is_like_its_clone(x: Any) -> bool:
    return same(x.storage_offset(), 0) and is_non_overlapping_and_dense_or_false(x)


def offsets_kept() -> AbstractContextManager[Any]:
    """A copy is no idle op if its operand has another offset, since `as_strided` names that."""

    def may_stand_for(a: fx.Node, b: fx.Node) -> bool:
        if not _have_same_layout(a, b):
            return False
        x, y = value_of(a), value_of(b)
        return x.layout != torch.strided or same(x.storage_offset(), y.storage_offset())

    return patch.object(post_grad, "same_meta", may_stand_for)
