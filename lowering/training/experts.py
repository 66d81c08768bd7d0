"""The experts' gradients, on grouped GEMMs.

A weight's gradient sums over its expert's rows, which the kernel takes in whole tiles. So in
training each expert's rows are padded with zeros.
"""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fusedk.lowering import ops
from fusedk.lowering.kernels.records import supported
from fusedk.lowering.ops.definition import Arguments
from fusedk.lowering.ops.grouped import ALIGNMENT
from fusedk.lowering.ops.ragged import ends_reached
from fusedk.lowering.ops.routing import in_range, sort_by_expert, weighted_sum
from fusedk.lowering.training.formula import FormulaCall

_GATE = ("activation", "gate", "limit", "up_offset")


class Padding(NamedTuple):
    offsets: Tensor  # Where each expert's rows start.
    rows: Tensor  # That of each assignment; -1 if it is skipped.
    assignments: Tensor  # That in each row; -1 in padding.

    def spread(self, x: Tensor, sharers: int) -> Tensor:
        """The padded rows, from one for each so many assignments."""
        flat = x.reshape(self.rows.numel() // sharers, x.shape[-1])
        return flat[self.assignments // sharers].where(self.assignments[:, None] >= 0, 0)

    def collected(self, padded: Tensor) -> Tensor:
        return padded[self.rows].where(self.rows[..., None] >= 0, 0)


def check(arguments: Arguments) -> None:
    dtypes = {arguments[name].dtype for name in ("x", "up_weight", "down_weight")}
    supported(
        len(dtypes) == 1 and not arguments["fp8"], "fusedk has no gradient for narrow experts"
    )
    supported(arguments["ids"].numel() > 0, "its tensors are empty")


def _padding(call: FormulaCall) -> Padding:
    count = call["up_weight"].shape[0]
    ids = in_range(call["ids"], count, call["out_of_range"])
    starts, order, sorted_rows = sort_by_expert(ids, count)
    lengths = (starts.diff() + ALIGNMENT - 1) // ALIGNMENT * ALIGNMENT
    offsets = F.pad(lengths.cumsum(0), (1, 0)).int()
    shifts = offsets - starts
    rows = (sorted_rows.view(ids.shape) + shifts[ids]).where(ids < count, -1)

    row = torch.arange(ids.numel() + count * ALIGNMENT, device=ids.device, dtype=torch.int32)
    expert = ends_reached(offsets[1:], row.shape[0]).clamp(max=count - 1)
    place = row - shifts[expert]
    assignments = order[place.clamp(max=ids.numel() - 1)].where(place < starts[expert + 1], -1)
    return Padding(offsets, rows, assignments)


def forward(call: FormulaCall) -> tuple[Tensor, ...]:
    padding = _padding(call)

    def layer(name: str, rows: Tensor) -> Any:
        weight, bias = call[f"{name}_weight"], call[f"{name}_bias"]
        return call.run(ops.expert_linear, rows, padding.offsets, weight, bias)

    x = padding.spread(call["x"], call["ids"].shape[-1])
    products = [layer(name, x) for name in ("up", "gate") if call[f"{name}_weight"] is not None]
    hidden = call.run(ops.apply_gate, *products, **{name: call[name] for name in _GATE})
    z = layer("down", hidden)
    y = weighted_sum(padding.collected(z), call["weights"])
    y = y if call["residual"] is None else y + call["residual"]
    return y.to(call["dtype"] or x.dtype), x, hidden, z, *padding, *products


def backward(
    call: FormulaCall, incoming: Tensor, x: Tensor, hidden: Tensor, z: Tensor, *kept: Tensor
) -> dict[str, Tensor]:
    padding, products = Padding(*kept[:3]), kept[3:]
    lengths, weights, found = padding.offsets.diff(), call["weights"], {"residual": incoming}

    def learn(name: str, rows: Tensor, of_result: Tensor) -> None:
        if f"{name}_weight" in call.wanted:  # Laid out as the weight is, or autograd would copy it.
            transposed = call[f"{name}_weight"].stride(-1) != 1
            pair = (rows, of_result) if transposed else (of_result, rows)
            product = call.run(ops.group_products, *pair, lengths)
            found[f"{name}_weight"] = product.mT if transposed else product
        if f"{name}_bias" in call.wanted:
            ones = rows.new_ones(rows.shape[0], 8)  # The narrowest that TMA reads.
            found[f"{name}_bias"] = call.run(ops.group_products, of_result, ones, lengths)[..., 0]

    def through(name: str, of_result: Tensor) -> Any:
        return call.run(ops.expert_linear, of_result, padding.offsets, call[f"{name}_weight"].mT)

    wide = incoming.float()
    if "weights" in call.wanted:
        found["weights"] = (padding.collected(z) * wide[..., None, :]).sum(-1).to(weights.dtype)
    of_z = padding.spread(wide, weights.shape[-1]) * padding.spread(weights[..., None], 1)
    learn("down", hidden, of_z := of_z.to(x.dtype))
    gate = {name: call[name] for name in _GATE}
    of_products = call.run(ops.gate_gradients, through("down", of_z), *products, **gate)
    layers = list(zip(("up", "gate"), of_products[: len(products)], strict=False))
    for name, of_product in layers:
        learn(name, x, of_product)
    if "x" in call.wanted:
        first, *rest = (padding.collected(through(*layer)).float().sum(-2) for layer in layers)
        found["x"] = sum(rest, first).to(x.dtype)
    return found
