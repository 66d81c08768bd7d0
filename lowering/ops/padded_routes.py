"""Moving tokens to their experts and back in training, where each expert's rows are padded.

A weight's gradient sums over its expert's rows, which the kernel takes in whole tiles.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fusedk.lowering.checks import INDICES, expect, expect_choice, expect_dtype, expect_tensor
from fusedk.lowering.ops.definition import op
from fusedk.lowering.ops.grouped import ALIGNMENT
from fusedk.lowering.ops.indices import segment_ids
from fusedk.lowering.ops.routing import OUT_OF_RANGE, in_range, sort_by_expert, weighted_sum


def _padded_layout(ids: Tensor, experts: int, out_of_range: str) -> tuple[Tensor, ...]:
    expect_tensor("ids", ids, ["tokens", "k"], INDICES)
    expect(experts > 0, f"experts is {experts}, expected 1 or more")
    expect_choice("out_of_range", out_of_range, OUT_OF_RANGE)
    padded = ids.numel() + experts * ALIGNMENT
    shapes: Any = (experts + 1, experts, ids.shape, (padded, 1), (padded, 1))
    return tuple(ids.new_empty(shape, dtype=torch.int32) for shape in shapes)


@op(_padded_layout)
def pad_routes(
    ids: Tensor, experts: int, out_of_range: str
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    """Sort tokens by expert, and pad each expert's rows to a multiple of 128.

    Returns each expert's first row and padded length, each id's row, and for each row its token and
    its index in the flattened `ids`. Skipped ids and rows of padding have -1.
    """
    ids = in_range(ids, experts, out_of_range)
    starts, order, sorted_rows = sort_by_expert(ids, experts)
    lengths = (starts.diff() + ALIGNMENT - 1) // ALIGNMENT * ALIGNMENT
    offsets = F.pad(lengths.cumsum(0), (1, 0)).int()
    shifts = offsets - starts
    rows = (sorted_rows.view(ids.shape) + shifts[ids]).where(ids < experts, -1)

    row = torch.arange(ids.numel() + experts * ALIGNMENT, device=ids.device, dtype=torch.int32)
    expert = segment_ids(offsets[1:], row.shape[0]).clamp(max=experts - 1)
    place = row - shifts[expert]
    chosen = order[place.clamp(max=ids.numel() - 1)].where(place < starts[expert + 1], -1)
    assignments = chosen.int()[:, None]
    return offsets, lengths, rows.int(), assignments // ids.shape[1], assignments


def _picked_layout(
    table: Tensor,
    ids: Tensor,
    weights: Tensor | None,
    residual: Tensor | None,
    dtype: torch.dtype | None,
) -> Tensor:
    expect_tensor("table", table, ["rows", "channels"])
    expect_tensor("ids", ids, ["tokens", "k"], INDICES)
    expect_tensor("weights", weights, ids.shape)
    expect_dtype("dtype", dtype or table.dtype)
    shape = ids.shape[0], table.shape[1]
    expect_tensor("residual", residual, shape, [dtype or table.dtype])
    return table.new_empty(shape, dtype=dtype)


def picked(table: Tensor, ids: Tensor) -> Tensor:
    """The rows `ids`, with zeros for -1."""
    return table[ids].where(ids[..., None] >= 0, 0)


@op(_picked_layout)
def sum_picked_rows(
    table: Tensor,
    ids: Tensor,
    weights: Tensor | None = None,
    residual: Tensor | None = None,
    dtype: torch.dtype | None = None,
) -> Tensor:
    """Sum each token's rows of `table` times `weights`, plus `residual`. An id of -1 adds zero."""
    rows = picked(table, ids)
    total = rows.float().sum(-2) if weights is None else weighted_sum(rows, weights)
    return (total if residual is None else total + residual).to(dtype or table.dtype)
