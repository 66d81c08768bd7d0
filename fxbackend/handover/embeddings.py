"""Adding an embedding's gradient only to the rows that were looked up.

Inductor fills a float32 table with zeros, adds to some rows, rounds the whole table, and then adds
it to the output layer's gradient if the weights are tied. Each of those is a pass over the table.
"""

from dataclasses import dataclass
from functools import cache

import torch
from torch import Tensor, fx
from torch._inductor.pattern_matcher import (
    CallFunctionVarArgs,
    Match,
    PatternMatcherPass,
    register_graph_pattern,
    stable_topological_sort,
)
from torch._inductor.virtualized import V

from fusedk.handover.functional import CAST, is_tensor, value_of
from fusedk.lowering.graph.nodes import aten, named_arguments
from fusedk.lowering.shapes import example_size, same_layout, same_shape

_SCATTERS = (
    aten.index_put.default,
    aten._unsafe_index_put.default,
    aten._unsafe_masked_index_put_accumulate.default,
)
_LEAST_ROWS_PER_TOKEN = 4  # With fewer, the passes over the tokens cost what is saved.


@dataclass(frozen=True)
class _Gradient:
    """A table of zeros, with `updates` added to its `rows` where `mask` holds."""

    rows: fx.Node
    updates: fx.Node
    mask: fx.Node | None


def scatter_embedding_gradients(backward: fx.GraphModule) -> None:
    if _rewrite().apply(backward.graph):
        stable_topological_sort(backward.graph)
        backward.graph.eliminate_dead_code(lambda node: not _is_leftover(node))
        backward.recompile()


def _is_leftover(node: fx.Node) -> bool:
    return node.target in (*_SCATTERS, CAST, aten.full.default)


def _gradient_in(node: fx.Node) -> _Gradient | None:
    """The gradient that the node is, or is the rounding of."""
    scatter = node.all_input_nodes[0] if node.target is CAST else node
    if scatter.target not in _SCATTERS or len(scatter.users) != 1:
        return None
    given = named_arguments(scatter)
    table, (rows, *other_axes), updates = given["self"], given["indices"], given["values"]
    is_zeros = table.target is aten.full.default and table.args[1] == 0
    if not (is_zeros and given.get("accumulate", True) and is_tensor(rows)) or other_axes:
        return None
    shape, picked = value_of(table).shape, value_of(rows)
    has_whole_rows = same_shape(value_of(updates).shape, (*picked.shape, *shape[1:]))
    is_table = len(shape) == 2 and all(isinstance(size, int) for size in shape)
    is_lookup = picked.dtype == torch.int64 and value_of(node).is_floating_point()
    if not (is_table and is_lookup and has_whole_rows):
        return None
    tokens = example_size(picked.numel())
    is_sparse = tokens and tokens * _LEAST_ROWS_PER_TOKEN <= shape[0]
    return _Gradient(rows, updates, given.get("mask")) if is_sparse else None


def _terms_of(node: fx.Node) -> tuple[fx.Node | None, _Gradient] | None:
    """What the node adds a gradient to, if anything, and that gradient."""
    if not node.users:
        return None
    if node.target is CAST:
        gradient = _gradient_in(node)
        return (None, gradient) if gradient else None
    terms = node.all_input_nodes
    if node.kwargs or len(terms) != 2 or not all(map(is_tensor, terms)):
        return None
    if not all(same_layout(value_of(term), value_of(node)) for term in terms):
        return None
    for other, term in (terms, terms[::-1]):
        if len(term.users) == 1 and (gradient := _gradient_in(term)):
            return other, gradient
    return None


def _with_rows_added(
    table: Tensor, rows: Tensor, updates: Tensor, mask: Tensor | None = None
) -> Tensor:
    if mask is not None:  # A row that is masked out may be out of range.
        rows, updates = rows.clamp(-len(table), len(table) - 1), updates.where(mask, 0)
    rows, updates = rows.flatten(), updates.reshape(-1, table.shape[1])
    if updates.dtype != table.dtype:
        # To round a row's sum once, any one of its tokens takes it all and the others add zero.
        tokens = torch.arange(rows.shape[0], device=rows.device)
        takers = rows.new_zeros(table.shape[:1]).index_put([rows], tokens)[rows]
        updates = torch.zeros_like(updates).index_put([takers], updates, accumulate=True)
    return table.index_put([rows], updates.to(table.dtype), accumulate=True)


def _replace(match: Match, *_: object, **__: object) -> None:
    dense = value_of(match.output_node())
    other, found = _terms_of(match.output_node())  # type: ignore[misc]
    operands = [x for x in (other, found.rows, found.updates, found.mask) if x]

    def onto_zeros(rows: Tensor, updates: Tensor, *mask: Tensor) -> Tensor:
        table = updates.new_zeros(dense.shape, dtype=dense.dtype)
        return _with_rows_added(table, rows, updates, *mask)

    spelling = _with_rows_added if other else onto_zeros
    with V.set_fake_mode(dense.fake_mode), dense.fake_mode:
        match.replace_by_example(lambda *given: spelling(*given), operands)


@cache
def _rewrite() -> PatternMatcherPass:
    rewrite = PatternMatcherPass()
    register_graph_pattern(
        CallFunctionVarArgs([aten.add.Tensor, CAST]),
        lambda match: _terms_of(match.output_node()) is not None,
        pass_dict=rewrite,
    )(_replace)
    return rewrite
