"""Describing a norm, with its weight and bias, to any kernel that applies one."""

from typing import Any

import torch

from fusedk.lowering import ops
from fusedk.lowering.codegen.source import Enumerator, Template
from fusedk.lowering.kernels.records import Step, supported


def norm_kind(norm: Step | None) -> Enumerator:
    return Enumerator(
        "Norm", "none" if norm is None else "rms" if norm.op is ops.rms_norm else "layer"
    )


def affine_tensors(norm: Step | None) -> list[torch.Tensor]:
    return (
        []
        if norm is None
        else [x for name, x in norm.operands.items() if name in ("weight", "bias")]
    )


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
