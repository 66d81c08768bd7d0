"""Plans for cpu/cross_entropy.h."""

from fusedk.lowering import ops
from fusedk.lowering.kernels.cpu.operands import launch_over_rows, rows_of
from fusedk.lowering.kernels.loss.cross_entropy import loss_numbers
from fusedk.lowering.kernels.records import Launch, Step
from fusedk.lowering.kernels.table import Kernel, enter, on_cpus
from fusedk.lowering.runtime.platform import Device


def plan_cross_entropy(step: Step, device: Device) -> list[Launch]:
    logits, classes = step["logits"], step["logits"].shape[-1]
    if not step.result.numel():
        return []
    rows = rows_of(logits=logits, labels=step["labels"][..., None], losses=step.result[..., None])
    params = {
        "classes": classes,
        "ignore_index": step["ignore_index"],
        "in_place": bool(step.op.writes),
        "capped": step["cap"] is not None,
        **loss_numbers(step),
    }
    return [launch_over_rows("cross_entropy", rows, classes, params)]


enter([ops.cross_entropy, ops.cross_entropy_in_place], Kernel(plan_cross_entropy, runs_on=on_cpus))
