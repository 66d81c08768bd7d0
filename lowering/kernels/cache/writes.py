"""Plans for the kernels that fill a KV cache."""

import math
from collections.abc import Sequence
from dataclasses import replace

from fusedk.lowering import ops
from fusedk.lowering.codegen.source import Constant
from fusedk.lowering.kernels.cache_layouts import check_writes_are_apart, slot_targets
from fusedk.lowering.kernels.copies import plan_copy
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
    return [_plan_rolls([step])] if step["cache"].numel() else []


def _plan_rolls(steps: Sequence[Step]) -> Launch:
    caches, axis = [step["cache"] for step in steps], steps[0]["axis"]
    cache = caches[0]
    supported(axis % cache.ndim != cache.ndim - 1, "the slots lie along the last axis")
    vector = widest_vector([*caches, *(step["values"] for step in steps)])
    vectors = math.gcd(2, cache.shape[-1] // vector)  # Two vectors are one sector of memory.
    tensors = {f"values[{i}]": step["values"] for i, step in enumerate(steps)}
    tensors |= {f"caches[{i}]": x.narrow(axis, 0, 1) for i, x in enumerate(caches)}
    rank, params = as_rows(
        **{k: x.unflatten(-1, (-1, vectors * vector)) for k, x in tensors.items()}
    )
    constants = {
        "T": cache.dtype,
        "CACHES": len(steps),
        "RANK": rank,
        "VECTORS": vectors,
        "VECTOR": vector,
        "ITEMS": 4,
        "THREADS": _ROLL_THREADS,
    }
    params |= {"slots": cache.shape[axis], "slot_stride": cache.stride(axis)}
    blocks = params["shape"]["rows"]
    return Launch("portable/roll_slots", constants, params, blocks, _ROLL_THREADS, len(steps))


def plan_pair(steps: Sequence[Step], device: Device) -> Launch:
    """Plan two writes, or two rolls, of caches with equal layouts as one launch."""
    check_writes_are_apart(steps)
    kinds = {(x["axis"], x["cache"].dtype, x["cache"].shape, x["cache"].stride()) for x in steps}
    supported(len(kinds) == 1 and steps[0]["cache"].numel(), "the caches differ, or are empty")
    if steps[0].op is ops.cache_roll:
        return _plan_rolls(steps)
    return plan_rotations([RopeSteps(None, write=step) for step in steps], device)


def plan_claims(steps: Sequence[Step]) -> Launch:
    claims = [{"length": s["length"], "positions": s.result, "count": s["count"]} for s in steps]
    constants: dict[str, Constant] = {"CACHES": len(steps), "THREADS": 32}
    return Launch("portable/claim_slots", constants, {"claims": claims}, len(steps), 32)


def with_reports(launches: Sequence[Launch]) -> list[Launch]:
    """Insert launches that stop the program if an earlier one noted a bad cache position."""
    noting, reported = [x for x in launches if x.has_strayed is not None], list(launches)
    for first in range(0, len(noting), MOST_CLAIMS):
        group = noting[first : first + MOST_CLAIMS]
        constants: dict[str, Constant] = {"NOTES": len(group), "THREADS": 32}
        params = {"notes": [x.has_strayed for x in group]}
        report = Launch("portable/report_slots", constants, params, 1, 32, auxiliary=True)
        reported.insert(reported.index(group[-1]) + 1, replace(report, steps=group[-1].steps))
    return reported


enter([ops.cache_append], Kernel(plan_append))
enter([ops.cache_roll], Kernel(plan_roll))
enter([ops.cache_write], Kernel(plan_write))
enter([ops.claim_slots], Kernel(lambda step, _: [plan_claims([step])]))
