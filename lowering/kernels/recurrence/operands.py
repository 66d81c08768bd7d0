"""Describing linear attention to its kernels: the headers of portable/recurrence."""

from typing import Any

import torch
from torch import Tensor

from fusedk.lowering.codegen.source import Constant
from fusedk.lowering.kernels.layouts import strided
from fusedk.lowering.kernels.records import Step
from fusedk.lowering.ops.recurrence import NORM_EPS


def four_axes(x: Tensor | None) -> dict[str, Any]:
    """Describe a tensor as a pointer and four strides. Missing last axes have a stride of 0."""
    return {"data": x, "strides": (*(() if x is None else x.stride()), 0, 0, 0, 0)[:4]}


def dtype_of(x: Tensor | None, otherwise: torch.dtype = torch.float32) -> torch.dtype:
    return otherwise if x is None else x.dtype


def tensors_of(step: Step) -> dict[str, Tensor | None]:
    """The step's tensors that have four axes, in the order that its kernels take them."""
    gates = {name: step[name] for name in ("log_decay", "beta")}
    return {
        **{name: step[name] for name in ("query", "key", "value")},
        **{name: x if x.ndim == 4 else x[..., None] for name, x in gates.items()},
        "first_state": step["state"],
        **dict(zip(("output", "last_state"), step.results, strict=True)),
    }


def head_constants(step: Step) -> dict[str, Constant]:
    key_heads, key_width = step["key"].shape[-2:]
    heads, width = step["value"].shape[-2:]
    return {
        "T": step["query"].dtype,
        "KEY_WIDTH": key_width,
        "VALUE_WIDTH": width,
        "GROUP": heads // key_heads,
        "NORMALISES": step["normalise"],
        "DELTA": step["delta"],
    }


def scale_and_eps(step: Step) -> dict[str, float]:
    scale = step["key"].shape[-1] ** -0.5 if step["scale"] is None else step["scale"]
    return {"scale": float(scale), "eps": NORM_EPS}


def sequence_count(step: Step) -> int:
    boundaries = step["boundaries"]
    return len(step["value"]) if boundaries is None else len(boundaries) - 1


def sequence_constants(step: Step) -> dict[str, Constant]:
    return head_constants(step) | {
        "Boundary": dtype_of(step["boundaries"], torch.int32),
        "Decay": step["log_decay"].dtype,
        "Beta": step["beta"].dtype,
        "BY_CHANNEL": step["log_decay"].ndim == 4,
    }


def sequence_params(step: Step) -> dict[str, Any]:
    tokens, heads = step["value"].shape[1:3]
    boundaries = strided(step["boundaries"], ["step"])
    sequences = {"boundaries": boundaries, "count": sequence_count(step), "tokens": tokens}
    return {"sequences": sequences, "heads": heads}
