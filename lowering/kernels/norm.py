"""Plans for portable/norm_rows.cu."""

from typing import Any

import torch

from fusedk.lowering import ops
from fusedk.lowering.codegen.source import Enumerator, Template
from fusedk.lowering.kernels.layouts import as_rows, ceil_div, power_of_two_above, widest_vector
from fusedk.lowering.kernels.records import Launch, Step, supported
from fusedk.lowering.runtime.platform import Device

_MOST_THREADS = 1024
_MOST_VALUES = 32  # That one thread holds.


def norm_kind(norm: Step | None) -> Enumerator:
    return Enumerator(
        "Norm", "none" if norm is None else "rms" if norm.op is ops.rms_norm else "layer"
    )


def affine_tensors(norm: Step | None) -> list[torch.Tensor]:
    return [] if norm is None else [x for name, x in norm.operands.items() if name != "x"]


def affine_type(norm: Step | None) -> Template:
    """The `Affine` of portable/common.h that serves this norm."""
    tensors = affine_tensors(norm)
    supported(len({x.dtype for x in tensors}) < 2, "the weight and the bias have different dtypes")
    supported(all(x.is_contiguous() for x in tensors), "the weight or the bias is strided")
    given = {} if norm is None else norm.arguments
    dtypes = (
        tensors[0].dtype if tensors else torch.float32,
        given.get("rounding") or torch.float32,
    )
    return Template(
        "Affine", (*dtypes, *(given.get(name) is not None for name in ("weight", "bias")))
    )


def affine_params(norm: Step | None) -> dict[str, Any]:
    given = {} if norm is None else norm.arguments
    return {
        "weight": given.get("weight"),
        "bias": given.get("bias"),
        "eps": float(given.get("eps", 0)),
        "offset": float(given.get("weight_offset", 0)),
    }


def plan_norm(step: Step, device: Device) -> list[Launch]:
    x, y = step["x"], step.result
    width = x.shape[-1]
    vector = widest_vector([x, y, *affine_tensors(step)])
    rank, rows = as_rows(x=x, y=y)
    count = rows["shape"]["rows"]
    # With few rows only latency counts; with many, each thread should have several loads in flight.
    items = 1 if count < 2 * device.multiprocessors else 2
    team = min(power_of_two_above(ceil_div(width, vector * items)), _MOST_THREADS)
    items = ceil_div(width, vector * team)
    supported(items * vector <= _MOST_VALUES, f"rows are over {_MOST_VALUES * _MOST_THREADS} wide")
    threads = team if team > 32 else 128
    constants = {
        "In": x.dtype,
        "Out": y.dtype,
        "NormAffine": affine_type(step),
        "NORM": norm_kind(step),
        "RANK": rank,
        "VECTOR": vector,
        "ITEMS": items,
        "TEAM": team,
        "THREADS": threads,
    }
    params = rows | {"width": width, "affine": affine_params(step)}
    return [
        Launch("portable/norm_rows", constants, params, ceil_div(count, threads // team), threads)
    ]
