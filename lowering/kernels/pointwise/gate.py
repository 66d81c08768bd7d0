"""Plans for portable/gate.cu."""

from torch import Tensor

from fusedk.lowering import ops
from fusedk.lowering.kernels.epilogue import activation_of
from fusedk.lowering.kernels.epilogue_params import activation_constants, gradient_constants
from fusedk.lowering.kernels.layouts import as_rows, widest_vector
from fusedk.lowering.kernels.records import Launch, Step
from fusedk.lowering.kernels.table import Kernel, enter
from fusedk.lowering.ops.gates import split_gate
from fusedk.lowering.runtime.platform import Device
from fusedk.lowering.shapes import ceil_div

_THREADS = 256


def _parts(step: Step, h: Tensor, separate: Tensor) -> tuple[Tensor | None, ...]:
    """The kernel's first and second rows."""
    if step["gate"] == "halves":
        return split_gate(h, "halves", -1)
    if step["gate"] == "interleaved":
        return h, h
    return (h, None) if step["separate_gate"] is None else (separate, h)


def plan_gate(step: Step, device: Device) -> list[Launch]:
    backward = step.op is ops.gate_gradients
    y = step["incoming"] if backward else step.result
    given = _parts(step, step["h"], step["separate_gate"])
    found = _parts(step, *step.results) if backward else (None, None)
    names = ("first", "second", "of_first", "of_second")
    rank, params = as_rows(**dict(zip(names, (*given, *found), strict=True)), y=y)
    vector = widest_vector([y, *given, *found])
    gated = given[1] is not None
    activation = activation_of(step["activation"], y.dtype, gated, step["limit"], step["up_offset"])
    constants = activation_constants(activation) | gradient_constants(activation)
    constants |= {
        "Out": y.dtype,
        "GATED": gated,
        "INTERLEAVED": step["gate"] == "interleaved",
        "BACKWARD": backward,
        "RANK": rank,
        "VECTORS": y.shape[-1] // vector,
        "VECTOR": vector,
        "THREADS": _THREADS,
    }
    blocks = ceil_div(y.numel() // vector, _THREADS)
    return [Launch("portable/gate", constants, params, blocks, _THREADS)]


enter([ops.apply_gate, ops.gate_gradients], Kernel(plan_gate))
