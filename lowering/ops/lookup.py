"""Looking tokens up in a table."""

import torch
from torch import Tensor

from fusedk.lowering.checks import INDICES, expect_dtype, expect_tensor
from fusedk.lowering.ops.definition import op


def _layout(ids: Tensor, table: Tensor, dtype: torch.dtype | None) -> Tensor:
    expect_dtype("ids", ids.dtype, INDICES)
    expect_tensor("table", table, ["entries", "channels"])
    expect_dtype("dtype", dtype or table.dtype)
    return table.new_empty(*ids.shape, table.shape[1], dtype=dtype)


@op(_layout)
def embedding(ids: Tensor, table: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """`table[ids]`, as `dtype`. An id outside the table is an error."""
    return torch.embedding(table, ids).to(dtype or table.dtype)
