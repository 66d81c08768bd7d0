"""Plans for the kernels that fill a KV cache."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fusedk.lowering.kernels.layouts import as_rows, ceil_div, widest_vector
from fusedk.lowering.kernels.records import Launch, Step, supported
from fusedk.lowering.runtime.platform import Device

_THREADS = 128
_ROLL_THREADS = 512
MOST_CLAIMS = 128  # Kernel parameters are limited to 4 KiB.


def slot_targets(write: Step) -> tuple[Tensor, Tensor]:
    """For each of a write's values: where it would go in slot 0, and the position of its slot."""
    cache, axis, shape = write["cache"], write["axis"], write["values"].shape
    supported(cache.shape[axis] > 0, "the cache has no slots")
    along_axis = [-1 if i == axis % cache.ndim else 1 for i in range(cache.ndim)]
    return cache.narrow(axis, 0, 1).expand(shape), write["positions"].view(along_axis).expand(shape)


def slot_params(write: Step | None) -> dict[str, Any]:
    if write is None:
        return {"slots": 0, "slot_stride": 0, "wrap": 0}
    cache, axis = write["cache"], write["axis"]
    return {"slots": cache.shape[axis], "slot_stride": cache.stride(axis), "wrap": write["wrap"]}


def _copy(source: Tensor, target: Tensor, positions: Tensor | None, write: Step | None) -> Launch:
    vector = widest_vector([source, target, None if write is None else write["cache"]])
    if positions is not None and positions.stride(-1) and source.shape[-1] > 1:
        # The slots lie along the last axis, so each element is a row of its own.
        source, target, positions, vector = *(x[..., None] for x in (source, target, positions)), 1
    rank, params = as_rows(**{"from": source, "to": target, "positions": positions})
    constants = {
        "T": source.dtype,
        "Position": torch.int64 if positions is None else positions.dtype,
        "INDEXED": positions is not None,
        "RANK": rank,
        "VECTORS": source.shape[-1] // vector,
        "VECTOR": vector,
        "THREADS": _THREADS,
    }
    blocks = ceil_div(source.numel() // vector, _THREADS)
    return Launch("portable/copy_rows", constants, params | slot_params(write), blocks, _THREADS)


def plan_write(step: Step, device: Device) -> list[Launch]:
    return [_copy(step["values"], *slot_targets(step), step)] if step["values"].numel() else []


def plan_append(step: Step, device: Device) -> list[Launch]:
    sources = (step["cache"], step["values"])
    targets = step.result.split([x.shape[step["axis"]] for x in sources], step["axis"])
    return [_copy(x, y, None, None) for x, y in zip(sources, targets, strict=True) if x.numel()]


def plan_roll(step: Step, device: Device) -> list[Launch]:
    cache, axis, values = step["cache"], step["axis"], step["values"]
    supported(axis % cache.ndim != cache.ndim - 1, "the slots lie along the last axis")
    if not cache.numel():
        return []
    vector = widest_vector([cache, values])
    vectors = math.gcd(2, cache.shape[-1] // vector)  # Two vectors are one sector of memory.
    strips = (-1, vectors * vector)
    rank, params = as_rows(
        values=values.unflatten(-1, strips), cache=cache.narrow(axis, 0, 1).unflatten(-1, strips)
    )
    constants = {
        "T": cache.dtype,
        "RANK": rank,
        "VECTORS": vectors,
        "VECTOR": vector,
        "ITEMS": 4,
        "THREADS": _ROLL_THREADS,
    }
    params |= {"slots": cache.shape[axis], "slot_stride": cache.stride(axis)}
    return [
        Launch("portable/roll_slots", constants, params, params["shape"]["rows"], _ROLL_THREADS)
    ]


def plan_claims(steps: Sequence[Step]) -> Launch:
    claims = [{"length": s["length"], "positions": s.result, "count": s["count"]} for s in steps]
    constants = {"CACHES": len(steps), "THREADS": 32}
    return Launch("portable/claim_slots", {**constants}, {"claims": claims}, len(steps), 32)
