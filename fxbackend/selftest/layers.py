"""Samples of a dense model's ops. Their sizes leave ragged ends, and reach each kernel."""

from typing import Any

import torch
from torch import Tensor

from fusedk.lowering import ops
from fusedk.lowering.expression.ir import Expression, call, where
from fusedk.selftest.sample import sample


@sample(x=(5, 264), y=(5, 264), weight=(264,), bias=(264,))
def residual_and_norm(x: Tensor, y: Tensor, weight: Tensor, bias: Tensor) -> Any:
    total = ops.add(x, y)
    return total, ops.layer_norm(total, weight, bias)


@sample(x=(3, 4, 64), weight=(64,), cos=(3, 1, 32), sin=(3, 1, 32))
def head_norm_and_rotary(x: Tensor, weight: Tensor, cos: Tensor, sin: Tensor) -> Any:
    return ops.rotary(ops.rms_norm(x, weight), cos, sin)


@sample(x=(3, 136), weight=(136,), gate=(40, 136), up=(40, 136))
def gated_product_of_few_rows(x: Tensor, weight: Tensor, gate: Tensor, up: Tensor) -> Any:
    return ops.gated_linear(ops.rms_norm(x, weight), gate, up, activation="gelu")


@sample(
    x=(1, 1, 64),
    weight=(2, 64, 64),
    tables=(2, 32),
    cache=(1, 2, 9, 32),
    length=lambda: torch.tensor(4),
)
def projections_into_a_cache(
    x: Tensor, weight: Tensor, tables: Tensor, cache: Tensor, length: Tensor
) -> Any:
    slots = ops.claim_slots(length, 1)
    heads = (ops.linear(x, weight[i]).view(1, 1, 2, 32).transpose(1, 2) for i in range(2))
    query, key = (ops.rotary(y, tables[0], tables[1]) for y in heads)
    ops.cache_write(cache, 2, slots, key)
    return query


@sample(x=(70, 72), weight=(80, 72), bias=(80,), residual=(70, 80))
def product(x: Tensor, weight: Tensor, bias: Tensor, residual: Tensor) -> Any:
    return ops.linear(x, weight, bias, "silu", residual)


@sample(x=(300, 72), weight=(80, 72))
def product_of_many_rows(x: Tensor, weight: Tensor) -> Any:
    return ops.linear(x, weight)


@sample((torch.bfloat16, torch.float16), x=(512, 515), weight=(512, 515))
def product_of_unaligned_rows(x: Tensor, weight: Tensor) -> Any:
    return ops.linear(x, weight)


@sample(x=(1, 72), scale=(72,), weight=(72, 40))
def two_norms_and_a_transposed_weight(x: Tensor, scale: Tensor, weight: Tensor) -> Any:
    total = ops.add(ops.rms_norm(x, scale), x)
    return total, ops.linear(ops.layer_norm(total, scale), weight.T)


@sample(heads=(3, 2, 2, 49, 32))
def attention_of_short_sequences(heads: Tensor) -> Any:
    return ops.attention(heads[0], heads[1], heads[2], scale=1.0)


@sample(a=(1096, 24), b=(1096, 16), out=lambda: torch.zeros(24, 16))
def product_with_a_long_sum(a: Tensor, b: Tensor, out: Tensor) -> None:
    ops.einsum_into("km,kn->mn", a, b, out)


@sample(a=(16, 24, 8), b=(8, 24, 16))
def einsum(a: Tensor, b: Tensor) -> Any:
    return ops.einsum("mkb,bkn->bmn", [a, b])


@sample(x=(2, 35, 72), weight=(72, 72), gates=(2, 1, 72), hidden=lambda: torch.arange(35) % 3 == 0)
def epilogues(x: Tensor, weight: Tensor, gates: Tensor, hidden: Tensor) -> Any:
    def gated(y: Tensor, residual: Tensor) -> Tensor:
        expression = Expression.building(lambda a, b, c, d: where(d, c, a * b + c), 4)
        operands = [y, gates[: len(y)], residual, hidden[: y.shape[1], None]]
        return ops.map_expression(expression.serialised(), operands, x.dtype, [0, 1, 2])

    y, few = ops.linear(x, weight), x[:1, :2]
    stream = gated(y, x)
    return y, gated(ops.layer_norm(stream), stream), gated(ops.linear(few, weight), few)


@sample(
    (torch.bfloat16, torch.float16),
    x=(2, 64, 24),
    weight=lambda: torch.eye(24).roll(1, 0),
    first=(2, 1, 24),
)
def casts_and_concatenation(x: Tensor, weight: Tensor, first: Tensor) -> Any:
    cast = Expression.building(lambda value: value.rounded_to(x.dtype), 1)
    narrow = ops.map_expression(cast.serialised(), [weight], x.dtype, [0, 1])
    return ops.concatenate([first, ops.linear(x, narrow)], 1)


@sample(x=(5, 36), y=(36,))
def pointwise_work(x: Tensor, y: Tensor) -> Any:
    expression = Expression.building(lambda a, b: call("expm1", a) * b, 2).serialised()
    return (
        ops.map_expression(expression, [x, y], x.dtype, [0, 1]),
        ops.reduce_expression(expression, [x, y], x.dtype, "mean", [0], False),
    )


@sample(
    query=(1, 4, 1, 64),
    cache=(2, 1, 1, 8300, 64),
    mask=lambda: torch.arange(8300) % 2700 < 150,
    sinks=(4,),
)
def attention_of_one_query(query: Tensor, cache: Tensor, mask: Tensor, sinks: Tensor) -> Any:
    return ops.attention(query, cache[0], cache[1], mask, sinks=sinks, scale=1.0)


@sample(cache=(2, 5, 16), values=(2, 1, 16))
def cache_roll_and_append(cache: Tensor, values: Tensor) -> Any:
    ops.cache_roll(cache, 1, values)
    return ops.cache_append(cache, 1, values)


@sample(x=(3, 264), weight=(264,), matrix=(136, 144))
def quantisers(x: Tensor, weight: Tensor, matrix: Tensor) -> Any:
    normalised = ops.quantise(ops.rms_norm(x, weight))
    gated = ops.quantise_rows(matrix[:3], up=matrix[3:6], activation="relu")
    return *normalised, *gated, *ops.quantise(matrix, (128, 128))


@sample(x=(20, 24), y=(24, 20))
def fill_and_multiply(x: Tensor, y: Tensor) -> Any:
    return ops.fill(x, 2.5), ops.multiply(x, y.t())
