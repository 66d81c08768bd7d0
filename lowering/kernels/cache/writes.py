"""Plans for the kernels that fill a KV cache."""

import math
from collections.abc import Sequence

from fusedk.lowering import ops
from fusedk.lowering.kernels.copies import plan_copy, slot_targets
from fusedk.lowering.kernels.layouts import as_rows, widest_vector
from fusedk.lowering.kernels.records import Launch, Step, supported
from fusedk.lowering.kernels.rotary.plans import RopeSteps, plan_rotations
from fusedk.lowering.kernels.table import Kernel, enter
from fusedk.lowering.ops.pages import CACHE_FP8
from fusedk.lowering.runtime.platform import Device

_ROLL_THREADS = 512
MOST_CLAIMS = 128  # Kernel parameters are limited to 4 KiB.


def plan_write(step: Step, device: Device) -> list[Launch]:
    if not step["values"].numel():
        return []
    if step["cache"].dtype in CACHE_FP8:
        return [plan_rotations([RopeSteps(None, write=step)], device)]
    return [plan_copy(step["values"], *slot_targets(step), step)]


def plan_append(step: Step, device: Device) -> list[Launch]:
    sources = (step["cache"], step["values"])
    targets = step.result.split([x.shape[step["axis"]] for x in sources], step["axis"])
    return [plan_copy(x, y) for x, y in zip(sources, targets, strict=True) if x.numel()]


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


enter([ops.cache_append], Kernel(plan_append))
enter([ops.cache_roll], Kernel(plan_roll))
enter([ops.cache_write], Kernel(plan_write))
enter([ops.claim_slots], Kernel(lambda step, _: [plan_claims([step])]))
