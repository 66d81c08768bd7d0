"""Plans for portable/linear_attention.cu."""

from typing import Any

import torch
from torch import Tensor

from fusedk.lowering import ops
from fusedk.lowering.codegen.source import Constant
from fusedk.lowering.kernels.layouts import ceil_div, strided
from fusedk.lowering.kernels.records import Launch, Step, supported
from fusedk.lowering.kernels.table import Kernel, enter
from fusedk.lowering.ops.recurrence import NORM_EPS
from fusedk.lowering.runtime.platform import Device

_THREADS, _BLOCK_COLUMNS = 128, 32
_MOST_KEY_WIDTH = 256
_STAGED_CHANNELS = 2048  # With three floats each, they fit any GPU's shared memory.


def tensors_of(step: Step) -> dict[str, Tensor | None]:
    """The step's tensors that have four axes, in the order that its kernels take them."""
    gates = {name: step[name] for name in ("log_decay", "beta")}
    return {
        **{name: step[name] for name in ("query", "key", "value")},
        **{name: x if x.ndim == 4 else x[..., None] for name, x in gates.items()},
        "first_state": step["state"],
        **dict(zip(("output", "last_state"), step.results, strict=True)),
    }


def numbers_of(step: Step) -> dict[str, Any]:
    sequences, heads, key_width, _ = step.results[1].shape
    supported(step.results[1].numel(), "its tensors are empty")
    return {
        "sequences": sequences,
        "tokens": step["value"].shape[1],
        "heads": heads,
        "scale": float(key_width**-0.5 if step["scale"] is None else step["scale"]),
        "eps": NORM_EPS,
    }


def _dtype_of(x: Tensor | None, otherwise: torch.dtype) -> torch.dtype:
    return otherwise if x is None else x.dtype


def plan_recurrence(step: Step, device: Device) -> list[Launch]:
    sequences, heads, key_width, width = step.results[1].shape
    supported(key_width <= _MOST_KEY_WIDTH, f"the keys are over {_MOST_KEY_WIDTH} wide")
    constants: dict[str, Constant] = {
        "T": step["query"].dtype,
        "Decay": step["log_decay"].dtype,
        "Beta": step["beta"].dtype,
        "State": _dtype_of(step["state"], torch.float32),
        "Out": step.results[0].dtype,
        "Boundary": _dtype_of(step["boundaries"], torch.int32),
        "KEY_WIDTH": key_width,
        "VALUE_WIDTH": width,
        "GROUP": heads // step["key"].shape[2],
        "BY_CHANNEL": step["log_decay"].ndim == 4,
        "NORMALISES": step["normalise"],
        "DELTA": step["delta"],
        "TOKENS": _STAGED_CHANNELS // (128 if key_width <= 128 else _MOST_KEY_WIDTH),
        "THREADS": _THREADS,
    }
    params = {
        name: {"data": x, "strides": (0,) * 4 if x is None else x.stride()}
        for name, x in tensors_of(step).items()
    }
    params |= {"boundaries": strided(step["boundaries"], ["step"])} | numbers_of(step)
    blocks = sequences * heads * ceil_div(width, _BLOCK_COLUMNS)
    return [Launch("portable/linear_attention", constants, params, blocks, _THREADS)]


enter([ops.linear_attention], Kernel(plan_recurrence, anchors=True))
