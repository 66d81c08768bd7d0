"""Plans for cpu/rotary.h."""

from fusedk.lowering import ops
from fusedk.lowering.kernels.cpu.operands import launch_over_rows, rows_of
from fusedk.lowering.kernels.records import Launch, Step, supported
from fusedk.lowering.kernels.rotary.plans import broadcast_tables, rotated_width
from fusedk.lowering.kernels.table import Kernel, enter, on_cpus
from fusedk.lowering.ops.rotary_options import PAIRINGS, RotaryOptions
from fusedk.lowering.runtime.platform import Device


def plan_rotary(step: Step, device: Device) -> list[Launch]:
    supported(
        RotaryOptions.of(step.arguments).is_plain, "the CPU's kernel does only plain rotations"
    )
    cos, sin = broadcast_tables(step)
    width, rotated = step.result.shape[-1], rotated_width(step)
    params = {
        "width": width,
        "pairs": rotated // 2,
        "adjacent": PAIRINGS[step["pairing"]],
        "full_tables": cos.shape[-1] == rotated,
    }
    rows = rows_of(x=step["x"], cos=cos, sin=sin, y=step.result)
    return [launch_over_rows("rotary", rows, width, params)]


enter([ops.rotary], Kernel(plan_rotary, runs_on=on_cpus))
