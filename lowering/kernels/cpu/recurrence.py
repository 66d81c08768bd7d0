"""Plans for cpu/linear_attention.h."""

from fusedk.lowering import ops
from fusedk.lowering.kernels.cpu.operands import launch, row_of
from fusedk.lowering.kernels.records import Launch, Step, supported
from fusedk.lowering.kernels.recurrence.operands import scale_and_eps, tensors_of
from fusedk.lowering.kernels.table import Kernel, enter, on_cpus
from fusedk.lowering.runtime.platform import Device


def plan_recurrence(step: Step, device: Device) -> list[Launch]:
    sequences, heads, key_width, width = step.results[1].shape
    supported(step.results[1].numel(), "its tensors are empty")
    tensors = {
        name: {"first": row_of(x), "strides": (0,) * 3 if x is None else x.stride()[:3]}
        for name, x in tensors_of(step).items()
    }
    params = {
        **tensors,
        "boundaries": row_of(step["boundaries"]),
        "sequences": sequences,
        "tokens": step["value"].shape[1],
        "heads": heads,
        **scale_and_eps(step),
        "sizes": [key_width, width, heads // step["key"].shape[2]],
        "options": [step["log_decay"].ndim == 4, step["normalise"], step["delta"]],
    }
    return [launch("linear_attention", params, sequences * heads)]


enter([ops.linear_attention], Kernel(plan_recurrence, runs_on=on_cpus, anchors=True))
