"""An op on stock ops, a slice at a time, so that no temporary grows with the whole problem.

References write out what kernels never store: attention's scores, a float32 copy of the logits, or
a dequantised weight.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import pairwise, product
from typing import Any

import torch
from torch import Tensor

from fusedk.lowering import ops
from fusedk.lowering.ops.blocks import block_of
from fusedk.lowering.ops.definition import Arguments, Op, results_in
from fusedk.lowering.ops.narrow_weights import NarrowWeight
from fusedk.lowering.shapes import ceil_div

MOST_ELEMENTS = 2**24  # In a slice's largest temporary. A reference holds several, in float32.
_RECURRENCE_TEMPORARIES = 16  # For each channel of a key.
ALL = slice(None)
Box = tuple[slice, ...]
Results = Sequence[Tensor]
# The arguments for each slice, and the parts of the results that it gives.
Slices = Iterator[tuple[Arguments, Results]]


def compute_in_slices(op: Op[..., Any], arguments: Arguments, results: Results) -> None:
    """Store the op's results in `results`."""
    if op is ops.attention_gradients:
        return _attention_gradients(arguments, results)
    if op is ops.cross_entropy_in_chunks:
        return _chunked_loss(arguments, results)
    slices = SLICERS[op](arguments, results) if op in SLICERS else [(arguments, results)]
    for given, parts in slices:
        for part, values in zip(parts, results_in(op.fallback(given)), strict=True):
            part.copy_(values)


def boxes(shape: Sequence[int], cost: int) -> Iterator[Box]:
    """Cover a shape whose cells each take `cost` elements. Outer axes are cut first."""
    cells, ranges = MOST_ELEMENTS // max(cost, 1), []
    for axis, size in enumerate(shape):
        step = max(cells // max(math.prod(shape[axis + 1 :]), 1), 1)
        ranges.append([slice(i, min(i + step, size)) for i in range(0, size, step)])
    return product(*ranges)


def _part(x: Tensor, box: Box) -> Tensor:
    """An axis of one element broadcasts, so it is in every part."""
    return x[tuple(ALL if size == 1 else cut for cut, size in zip(box, x.shape, strict=False))]


def parts_of(given: Arguments, box: Box, *names: str) -> Arguments:
    return {name: _part(given[name], box) for name in names if given.get(name) is not None}


def _by_rows(names: Sequence[str], given: Arguments, results: Results) -> Slices:
    """The named arguments and the results have a row for each of the first argument's."""
    tensors = [x for x in (*map(given.get, names), *results) if x is not None and x.numel()]
    shape = given[names[0]].shape[:-1]
    cost = max((x.numel() for x in tensors), default=0) // max(shape.numel(), 1)
    for box in boxes(shape, cost):
        yield given | parts_of(given, box, *names), [_part(x, box) for x in results]


def _by_tiles(given: Arguments, results: Results) -> Slices:
    """Slice a linear layer by tiles. A weight's rows are cut only between its blocks of scales."""
    if given.get("scales") is not None and not NarrowWeight.of(given).is_by_rows:
        yield from _by_rows(("x", "residual"), given, results)
        return
    weights = [name for name in given if name.endswith("weight")]
    outputs, depth = len(given[weights[0]]), given["x"].shape[-1]
    blocks = {
        name: block_of(name, outputs, len(given[name]))
        for name in ("scales", "gate_scales", "zeros", "gate_zeros")
        if given.get(name) is not None
    }
    unit = max([1, *blocks.values()])
    biases = [name for name in given if name.endswith("bias")]
    if "torch_summing" in given:  # Torch's kernel does not take every slice.
        given = given | {"torch_summing": None}
    for (units,) in boxes([ceil_div(outputs, unit)], unit * depth):
        columns = slice(units.start * unit, units.stop * unit)
        layer = given | parts_of(given, (columns,), *weights, *biases)
        for name, block in blocks.items():
            if block:
                layer[name] = given[name][columns.start // block : columns.stop // block]
        layer |= {n: given[n][..., columns] for n in ("residual", "y") if given.get(n) is not None}
        parts = [x[..., columns] for x in results]
        yield from _by_rows(("x", "x_scales", "residual", "y"), layer, parts)


def _by_experts(given: Arguments, results: Results) -> Slices:
    results[0].zero_()  # The rows that belong to no expert.
    for expert, (start, end) in enumerate(pairwise(given["offsets"].tolist())):
        if start < end:
            rows, own = (slice(start, end),), (slice(expert, expert + 1),)
            sliced = parts_of(given, rows, "x", "x_scales") | parts_of(
                given, own, "weight", "scales"
            )
            offsets = given["offsets"].new_tensor([0, end - start])
            yield given | sliced | {"offsets": offsets, "torch_summing": None}, [results[0][rows]]


def attention_boxes(
    query: Tensor, groups: int, keys: int, whole_heads: bool = False
) -> Iterator[tuple[Box, Box]]:
    """Parts of the queries, each with the sequences and the heads of keys that it reads."""
    batch, heads, queries, width = query.shape
    shared = heads // groups
    cost = keys * ceil_div(queries + width, max(queries, 1))  # The keys are copied too.
    cost, cuts = (cost * queries, 1) if whole_heads else (cost, queries)
    for sequences, group, within, rows in boxes((batch, groups, shared, cuts), cost):
        rows = slice(0, queries) if whole_heads else rows
        own = slice(group.start * shared + within.start, (group.stop - 1) * shared + within.stop)
        yield (sequences, own, rows), (sequences, group)


def _attention_slices(given: Arguments) -> Iterator[tuple[Arguments, Box, Box]]:
    query, (_, groups, keys, _) = given["query"], given["key"].shape
    names = [name for name in ("mask", "bias") if given.get(name) is not None]
    given = given | {name: given[name][(None,) * (4 - given[name].ndim)] for name in names}
    # Dropout's mask follows from a query's place in its head.
    for box, of_keys in attention_boxes(query, groups, keys, given.get("seeds") is not None):
        sliced = given | parts_of(given, box, "query", "incoming", "result", "log_sum_exp", *names)
        sliced |= parts_of(given, of_keys, "key", "value") | parts_of(given, box[1:2], "sinks")
        sliced |= parts_of(given, box[:2], "seeds")
        if "operands" in given:
            sliced["operands"] = [_part(x[(None,) * (4 - x.ndim)], box) for x in given["operands"]]
        if given["causal"] and (first := box[2].start):
            earlier = query.new_ones(box[2].stop - first, keys, dtype=torch.bool).tril(first)
            mask = earlier if sliced["mask"] is None else sliced["mask"] & earlier
            sliced |= {"mask": mask, "causal": False}
        yield sliced, box, of_keys


def _attention(given: Arguments, results: Results) -> Slices:
    return ((sliced, [x[box] for x in results]) for sliced, box, _ in _attention_slices(given))


def _attention_gradients(given: Arguments, results: Results) -> None:
    """Every slice of the queries adds to the gradients of its keys and values."""
    totals, summed = [], None
    for sliced, box, of_keys in _attention_slices(given):
        found = ops.attention_gradients.fallback(sliced)
        for index in (0, 3, 4) if given["of_bias"] else (0, 3):
            results[index][box] = found[index]
        if of_keys != summed:
            totals, summed = [torch.zeros_like(x, dtype=torch.float32) for x in found[1:3]], of_keys
        for result, total, term in zip(results[1:3], totals, found[1:3], strict=True):
            result[of_keys] = total.add_(term)


def _chunked_loss(given: Arguments, results: Results) -> None:
    """Every slice of the tokens adds to the loss, and to the weight's and the bias's gradients."""
    sums = {index: torch.zeros_like(results[index], dtype=torch.float32) for index in (0, 2, 3)}
    for box in boxes([len(given["x"])], len(given["weight"]) // 2):
        found = ops.cross_entropy_in_chunks.fallback(given | parts_of(given, box, "x", "labels"))
        results[1][box] = found[1]
        for index, total in sums.items():
            total += found[index]
    for index, total in sums.items():
        results[index].copy_(total)


def _by_heads(given: Arguments, results: Results) -> Slices:
    """Slice linear attention by the heads of its keys."""
    batch, tokens, groups, width = given["key"].shape
    size = given["value"].shape[2] // groups
    for (group,) in boxes([groups], batch * tokens * size * width * _RECURRENCE_TEMPORARIES):
        heads = slice(group.start * size, group.stop * size)
        sliced = parts_of(given, (ALL, ALL, group), "query", "key")
        sliced |= parts_of(given, (ALL, ALL, heads), "value", "log_decay", "beta")
        sliced |= parts_of(given, (ALL, heads), "state")
        yield given | sliced, [results[0][:, :, heads], results[1][:, heads]]


_ROW_ARGUMENTS: dict[Op[..., Any], Sequence[str]] = {
    ops.add_low_rank: ("y", "low"),
    ops.apply_gate: ("h", "separate_gate"),
    ops.cross_entropy: ("logits", "labels"),
    ops.cross_entropy_for_backward: ("logits", "labels"),
    ops.cross_entropy_in_place: ("logits", "labels"),
    ops.experts: ("x", "ids", "weights", "residual"),
    ops.gradients_through_gate: ("incoming", "up", "gate"),
    ops.layer_norm: ("x",),
    ops.project_down: ("x",),
    ops.rms_norm: ("x",),
}
# An op that is defined above this package adds its own.
SLICERS: dict[Op[..., Any], Callable[[Arguments, Results], Slices]] = {
    **{op: partial(_by_rows, names) for op, names in _ROW_ARGUMENTS.items()},
    ops.accumulate_linear: _by_tiles,
    ops.attention: _attention,
    ops.attention_for_backward: _attention,
    ops.attention_with_expression: _attention,
    ops.gated_linear: _by_tiles,
    ops.gated_linear_for_backward: _by_tiles,
    ops.linear: _by_tiles,
    ops.linear_attention: _by_heads,
    ops.scaled_expert_linear: _by_experts,
    ops.scaled_linear: _by_tiles,
}
