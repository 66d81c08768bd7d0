"""Plans for cpu/norm.h."""

from typing import Any

import torch
from torch import Tensor

from fusedk.lowering import ops
from fusedk.lowering.expression.ir import Expression
from fusedk.lowering.kernels.cpu.operands import dtype_code, launch_over_rows, row_of, rows_of
from fusedk.lowering.kernels.epilogue import Epilogue
from fusedk.lowering.kernels.records import Launch, Step, supported
from fusedk.lowering.kernels.table import Kernel, enter, on_cpus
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
    return _plan_rows(step["x"], None, step, step.result)


def plan_add(step: Step, device: Device) -> list[Launch]:
    """Plan an add, which is the only pointwise work that the CPU's kernels do."""
    x, *others = step.operands.values()
    y = step.result
    alike = all(z.dtype == y.dtype and z.shape == y.shape for z in (x, *others))
    is_sum = (
        step.op is ops.add
        or Expression.parse(step["expression"]) == Epilogue.adding(y, y.dtype).expression
    )
    supported(alike and is_sum, "the CPU's kernels only add tensors of one kind")
    return _plan_rows(x, others[0], None, y)


def _plan_rows(x: Tensor, addend: Tensor | None, norm: Step | None, y: Tensor) -> list[Launch]:
    supported(y.ndim, "its tensors have no axes")
    params = {"width": y.shape[-1], "norm": norm_params(norm)}
    return [launch_over_rows("norm_rows", rows_of(x=x, addend=addend, y=y), y.shape[-1], params)]


enter([ops.add, ops.map_expression], Kernel(plan_add, runs_on=on_cpus))
enter([ops.rms_norm, ops.layer_norm], Kernel(plan_norm, runs_on=on_cpus))
