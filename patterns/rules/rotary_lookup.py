"""Rotary tables whose rows are looked up by position."""

from collections.abc import Iterator
from typing import Any

from torch import Tensor

from fusedk.lowering import ops
from fusedk.lowering.checks import INDICES
from fusedk.lowering.graph.nodes import aten, is_stored, is_tensor, is_view
from fusedk.lowering.ops.rotary_options import RotaryOptions
from fusedk.lowering.shapes import same, same_shape
from fusedk.patterns.language import Call, Match, Pattern, call, one_of, tensor
from fusedk.patterns.matcher import require, rule
from fusedk.patterns.spellings import indexed


def _looked_up(name: str) -> Pattern:
    """Any view of some rows of a table. Only plain indexing counts negative ones from the end."""
    # Of a table that the graph computes, Inductor computes only the rows that are looked up.
    table, positions = tensor(f"{name}_table").where(is_stored), tensor("positions")
    strict = call(aten.index_select.default, table, 0, positions) | call(
        aten.embedding.default, table, positions
    )
    rows = one_of(
        indexed(table, positions).meaning("out_of_range", "wrap"),
        strict.meaning("out_of_range", "error"),
    )
    rows = rows.named(f"{name}_rows").shared()

    def match(node: Any, so_far: Match) -> Iterator[Match]:
        if is_tensor(node):
            while is_view(node):
                so_far, node = so_far.including(node), node.all_input_nodes[0]
            yield from rows.match(node, so_far)

    return Pattern(match)


def _steps(x: Tensor, axes: int) -> list[Any]:
    """The size and the stride of each of the first axes that leads to other elements."""
    steps = zip(x.shape[:axes], x.stride(), strict=False)
    return [n for step in steps if not (same(step[0], 1) or same(step[1], 0)) for n in step]


def _columns(view: Tensor, rows: Tensor, table: Tensor) -> Tensor:
    """The columns of the table, if `view` has the same run of every row, in their order."""
    require(table.ndim > 1 and rows.is_contiguous() and same(view.stride(-1), 1))
    require(same(table.stride(1), 1) if table.ndim == 2 else table.is_contiguous())
    require(same_shape(_steps(view, -1), _steps(rows, 1 - table.ndim)))
    start = int(view.storage_offset() - rows.storage_offset())
    end = start + int(view.shape[-1])
    table = table.flatten(1) if table.ndim > 2 else table
    require(end <= table.shape[1])
    return table[:, start:end]


def _leading_sizes(view: Tensor, x: Tensor) -> list[Any]:
    sizes = [1 if same(s, 0) else n for n, s in zip(view.shape[:-1], view.stride(), strict=False)]
    return [1] * (x.ndim - view.ndim) + sizes


@rule(call(ops.rotary, keep="rotary", cos=_looked_up("cos"), sin=_looked_up("sin")))
def absorb_lookup(
    rotary: Call,
    positions: Tensor,
    out_of_range: str,
    cos_table: Tensor,
    cos_rows: Tensor,
    sin_table: Tensor,
    sin_rows: Tensor,
) -> Any:
    require(RotaryOptions.of(rotary.arguments).is_plain and positions.dtype in INDICES)
    cos = _columns(rotary["cos"], cos_rows, cos_table)
    sin = _columns(rotary["sin"], sin_rows, sin_table)
    sizes = _leading_sizes(rotary["cos"], rotary["x"])
    require(same_shape(sizes, _leading_sizes(rotary["sin"], rotary["x"])))
    return rotary(cos=cos, sin=sin, positions=positions.view(sizes), out_of_range=out_of_range)


ABSORB = (absorb_lookup,)
