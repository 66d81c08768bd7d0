"""Plans for cpu/slots.h."""

from torch import Tensor

from fusedk.lowering import ops
from fusedk.lowering.kernels.cpu.operands import launch, launch_over_rows, row_of, rows_of
from fusedk.lowering.kernels.records import Launch, Step, supported
from fusedk.lowering.kernels.table import Kernel, enter, on_cpus
from fusedk.lowering.runtime.platform import Device


def _plan_copy(
    source: Tensor, target: Tensor, axis: int, positions: Tensor | None = None, wrap: bool = False
) -> list[Launch]:
    if not source.numel():
        return []
    supported(target.shape[axis], "the cache has no slots")
    if axis % source.ndim == source.ndim - 1:  # Then each element is a row of its own.
        source, target, axis = source[..., None], target[..., None], -2
    count, width = source.shape[axis], source.shape[-1]
    params = {
        "width": width,
        "count": count,
        "source_stride": source.stride(axis),
        "target_stride": target.stride(axis),
        "positions": row_of(positions),
        "slots": target.shape[axis],
        "wrap": wrap,
    }
    rows = rows_of(source=source.select(axis, 0), target=target.select(axis, 0))
    return [launch_over_rows("copy_slots", rows, count * width, params)]


def plan_write(step: Step, device: Device) -> list[Launch]:
    return _plan_copy(step["values"], step["cache"], step["axis"], step["positions"], step["wrap"])


def _plan_concatenation(first: Tensor, second: Tensor, target: Tensor, axis: int) -> list[Launch]:
    head, tail = target.split([first.shape[axis], second.shape[axis]], axis)
    return [*_plan_copy(first, head, axis), *_plan_copy(second, tail, axis)]


def plan_append(step: Step, device: Device) -> list[Launch]:
    return _plan_concatenation(step["cache"], step["values"], step.result, step["axis"])


def plan_roll(step: Step, device: Device) -> list[Launch]:
    cache, axis = step["cache"], step["axis"]
    kept = cache.narrow(axis, 1, cache.shape[axis] - 1)
    return _plan_concatenation(kept, step["values"], cache, axis)


def plan_claim(step: Step, device: Device) -> list[Launch]:
    params = {"length": step["length"], "positions": step.result, "count": step["count"]}
    return [launch("claim_slots", params, 1)]


enter([ops.cache_append], Kernel(plan_append, runs_on=on_cpus))
enter([ops.cache_roll], Kernel(plan_roll, runs_on=on_cpus))
enter([ops.cache_write], Kernel(plan_write, runs_on=on_cpus))
enter([ops.claim_slots], Kernel(plan_claim, runs_on=on_cpus))
