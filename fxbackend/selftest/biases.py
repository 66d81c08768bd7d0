"""Attention that computes its bias."""

from typing import Any

import torch
from torch import Tensor

from fusedk.lowering import ops
from fusedk.lowering.expression.ir import Expression, call, where
from fusedk.selftest.sample import sample


@sample(
    heads=(3, 1, 2, 140, 32),
    slopes=lambda: torch.tensor([0.25, 0.03125]).view(2, 1, 1),
    positions=lambda: torch.arange(140.0),
    keep=lambda: torch.ones(140, 140, dtype=torch.bool).tril(120),
)
def attention_with_alibi(heads: Tensor, slopes: Tensor, positions: Tensor, keep: Tensor) -> Any:
    expression = Expression.building(
        lambda slope, query, key, kept: where(kept, -slope * call("abs", key - query), -1e30), 4
    ).serialised()

    def attend(first: int) -> Tensor:
        operands = [slopes, positions[first:140, None], positions, keep[first:140]]
        query = heads[0, :, :, first:140]
        return ops.attention_with_expression(
            expression, operands, torch.float32, query, heads[1], heads[2]
        )

    return attend(120), attend(138)
