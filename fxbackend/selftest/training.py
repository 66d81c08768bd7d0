"""Samples of the ops that gradient formulas are written in."""

from typing import Any

import torch
from torch import Tensor

from fusedk.lowering import ops
from fusedk.selftest.sample import ints, sample


@sample(heads=(4, 1, 1, 72, 32), mask=lambda: torch.ones(72, 72, dtype=torch.bool).tril().triu(-20))
def attention_of_many_queries(heads: Tensor, mask: Tensor) -> Any:
    given = heads[0], heads[1], heads[2], mask
    result, log_sum_exp, _ = ops.attention_for_backward(*given, scale=1.0)
    return result, *ops.attention_gradients(heads[3], result, log_sum_exp, *given, scale=1.0)[1:3]


@sample(heads=(4, 1, 1, 20, 7))
def attention_of_odd_heads(heads: Tensor) -> Any:
    result, log_sum_exp, _ = ops.attention_for_backward(heads[0], heads[1], heads[2])
    given = heads[3], result, log_sum_exp, heads[0], heads[1], heads[2]
    return result, *ops.attention_gradients(*given)[1:3]


@sample(x=(5, 264), incoming=(5, 264), weight=(264,))
def gradients_of_a_norm(x: Tensor, incoming: Tensor, weight: Tensor) -> Any:
    given = incoming, x, 1e-6, True
    return ops.norm_gradient(*given, weight), *ops.norm_weight_gradients(*given, True, x.dtype)


@sample(h=(3, 48))
def gradients_of_a_gate(h: Tensor) -> Any:
    gate = (None, "gelu_sigmoid", "interleaved", 0.5, 1.0)
    return ops.gate_gradients(ops.apply_gate(h, *gate), h, *gate)[0]


@sample(x=(20, 16), weights=(3, 24, 16))
def gradients_of_a_gated_pair(x: Tensor, weights: Tensor) -> Any:
    y, up, gate = ops.gated_linear_for_backward(x, weights[0], weights[1])
    return y, *ops.gradients_through_gate(x, weights[2].T, up, gate, "silu")


@sample(a=(128, 24), b=(128, 16), lengths=ints(0, 128))
def gradients_of_experts(a: Tensor, b: Tensor, lengths: Tensor) -> Any:
    return ops.group_products(a, b, lengths)


@sample(x=(3, 24), weights=(3, 2), ids=lambda: torch.tensor([[2, 0], [-1, 2], [0, 2]]))
def padded_routes(x: Tensor, weights: Tensor, ids: Tensor) -> Any:
    tables = ops.pad_routes(ids, 3, "skip")
    rows = ops.sum_picked_rows(x, tables[3])
    return *tables, ops.sum_picked_rows(rows, tables[2], weights, x)


@sample(logits=(2, 3, 1032), labels=lambda: torch.tensor([1028, -100, 7]))
def cross_entropy(logits: Tensor, labels: Tensor) -> Any:
    kept, replaced = logits[0, :, :1029], logits[1, :, :1029]
    return (
        ops.cross_entropy(kept, labels),
        *ops.cross_entropy_for_backward(kept, labels),
        ops.cross_entropy_in_place(replaced, labels, smoothing=0.1, scale=0.5, cap=3.0),
    )
