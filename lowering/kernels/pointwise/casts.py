"""Plans for portable/cast_tensors.cu."""

from collections.abc import Sequence
from itertools import accumulate

import torch

from fusedk.lowering import ops
from fusedk.lowering.codegen.source import Constant
from fusedk.lowering.expression.ir import Expression
from fusedk.lowering.kernels.layouts import in_memory_order, is_dense, widest_vector
from fusedk.lowering.kernels.records import Launch, Step, supported
from fusedk.lowering.shapes import ceil_div, same_strides

MOST_TENSORS = 14  # With their results, they fit Metal's buffers.
_THREADS, _ITEMS = 256, 2


def is_narrowing(step: Step) -> bool:
    """Whether the step only rounds a dense float32 tensor to 16 bits."""
    if step.op is not ops.map_expression or len(step["operands"]) != 1:
        return False
    (x,), y = step["operands"], step.result
    cast = Expression.building(lambda value: value.rounded_to(y.dtype), 1)
    alike = x.numel() > 0 and is_dense(x) and same_strides(x, y)
    return (
        alike
        and x.dtype == torch.float32 != y.dtype
        and Expression.parse(step["expression"]) == cast
    )


def plan_casts(steps: Sequence[Step]) -> Launch:
    supported(len({step.result.dtype for step in steps}) == 1, "the results differ in dtype")
    pairs = [
        [in_memory_order(x, x).view(-1) for x in (step.result, *step["operands"])] for step in steps
    ]
    vector = widest_vector([x for pair in pairs for x in pair])
    counts = [len(to) // vector for to, _ in pairs]
    *firsts, blocks = accumulate((ceil_div(n, _THREADS * _ITEMS) for n in counts), initial=0)
    tensors = [
        {"from": source, "to": to, "vectors": count, "first_block": first}
        for (to, source), count, first in zip(pairs, counts, firsts, strict=True)
    ]
    constants: dict[str, Constant] = {
        "T": steps[0].result.dtype,
        "TENSORS": len(steps),
        "VECTOR": vector,
        "ITEMS": _ITEMS,
        "THREADS": _THREADS,
    }
    params = {"tensors": tensors}
    return Launch("portable/cast_tensors", constants, params, blocks, _THREADS, auxiliary=True)
