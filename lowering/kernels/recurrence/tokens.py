"""Plans for portable/linear_attention.cu."""

from torch import Tensor

from fusedk.lowering import ops
from fusedk.lowering.kernels.records import Launch, Step, supported
from fusedk.lowering.kernels.recurrence.operands import (
    dtype_of,
    four_axes,
    scale_and_eps,
    sequence_constants,
    sequence_params,
    tensors_of,
)
from fusedk.lowering.kernels.table import Kernel, enter
from fusedk.lowering.runtime.platform import Device
from fusedk.lowering.shapes import ceil_div

THREADS, _BLOCK_COLUMNS = 128, 32
_MOST_KEY_WIDTH = 256
_STAGED_CHANNELS = 2048  # With three floats each, they fit any GPU's shared memory.


def blocks_for(state: Tensor) -> int:
    """Count the blocks among which portable/recurrence/columns.h divides a state."""
    sequences, heads, key_width, width = state.shape
    supported(state.numel(), "its tensors are empty")
    supported(key_width <= _MOST_KEY_WIDTH, f"the keys are over {_MOST_KEY_WIDTH} wide")
    return sequences * heads * ceil_div(width, _BLOCK_COLUMNS)


def _plan(step: Step, device: Device) -> list[Launch]:
    constants = sequence_constants(step)
    constants |= {
        "State": dtype_of(step["state"]),
        "Out": step.results[0].dtype,
        "TOKENS": _STAGED_CHANNELS // (128 if step["key"].shape[3] <= 128 else _MOST_KEY_WIDTH),
        "THREADS": THREADS,
    }
    tensors = {name: four_axes(x) for name, x in tensors_of(step).items()}
    params = tensors | sequence_params(step) | scale_and_eps(step)
    blocks = blocks_for(step.results[1])
    return [Launch("portable/linear_attention", constants, params, blocks, THREADS)]


def _cost(step: Step, device: Device) -> float:
    return device.architecture.costs.portable_attention


enter([ops.linear_attention], Kernel(_plan, _cost, anchors=True))
