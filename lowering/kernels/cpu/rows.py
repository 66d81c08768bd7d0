"""Plans for cpu/norm.h and cpu/rotary.h."""

from typing import Any

import torch

from fusedk.lowering import ops
from fusedk.lowering.kernels.cpu.operands import dtype_code, launch_over_rows, row_of, rows_of
from fusedk.lowering.kernels.records import Launch, Step, supported
from fusedk.lowering.kernels.rotary.plans import broadcast_tables, rotated_width
from fusedk.lowering.kernels.table import Kernel, enter, on_cpus
from fusedk.lowering.ops.turns import PAIRINGS, Turn
from fusedk.lowering.runtime.platform import Device


def norm_params(norm: Step | None) -> dict[str, Any]:
    given = norm.arguments if norm else {}
    return {
        "kind": (None, ops.rms_norm, ops.layer_norm).index(norm.op if norm else None),
        **{name: row_of(given.get(name)) for name in ("weight", "bias")},
        **{name: float(given.get(name, 0)) for name in ("eps", "weight_offset")},
        "rounding": dtype_code(given.get("rounding") or torch.float32),
        "dtype": dtype_code(norm.result.dtype if norm else torch.float32),
    }


def plan_norm(step: Step, device: Device) -> list[Launch]:
    """A norm or an add."""
    supported(step.result.ndim, "its tensors have no axes")
    rows = rows_of(x=step["x"], addend=step.arguments.get("y"), y=step.result)
    width = step.result.shape[-1]
    params = {"width": width, "norm": norm_params(None if step.op is ops.add else step)}
    return [launch_over_rows("norm_rows", rows, width, params)]


def plan_rotary(step: Step, device: Device) -> list[Launch]:
    supported(Turn.of(step.arguments).is_plain, "the CPU's kernel does only plain rotations")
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


enter([ops.add, ops.rms_norm, ops.layer_norm], Kernel(plan_norm, runs_on=on_cpus))
enter([ops.rotary], Kernel(plan_rotary, runs_on=on_cpus))
