"""A norm within the wgmma GEMM that reads its few rows: hopper/gemm/*_prologue.h.

Many rows keep a pass of their own. A GEMM is bound by power then, so hiding the norm's traffic
behind its main loops slows those by as much as the pass takes.
"""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from fusedk.lowering import ops
from fusedk.lowering.codegen.source import Constant, Header, Namespace
from fusedk.lowering.kernels.gemm.tiles import TILE_K
from fusedk.lowering.kernels.layouts import (
    VECTOR_BYTES,
    fits_tma,
    is_vectorised,
    power_of_two_above,
)
from fusedk.lowering.kernels.norm.affine import affine_tensors
from fusedk.lowering.kernels.norm.rows import NormRows
from fusedk.lowering.kernels.records import Step, supported
from fusedk.lowering.torch_internals import storage_of

_WARPGROUP = 128
_MOST_HELD_BYTES = 256  # Of a row, in one thread's registers.
_COUNTER_WORDS = 33  # Its two counters are in different lines.


@dataclass(frozen=True)
class Prologue:
    constants: dict[str, Constant]
    params: dict[str, Any]
    zeroed: list[Tensor] = field(default_factory=list)
    early: list[Tensor] = field(default_factory=list)


class ScaledLast(NormRows):
    """An RMS norm that is never stored: the GEMM applies its scale to the accumulators."""


_NO_PROLOGUE = Prologue({"PROLOGUE": Header("hopper/gemm/no_prologue.h")}, {"unused": 0})


def _scaling_last(norm: Step) -> Prologue:
    x, weight, offset = norm["x"], norm["weight"], norm["weight_offset"]
    # In float16, an unscaled x times its weight could overflow.
    supported(norm.op is ops.rms_norm and x.dtype == torch.bfloat16, "its scale cannot wait")
    plain = weight is None or (weight.dtype == x.dtype and fits_tma(weight) and offset in (0, 1))
    supported(plain and x.shape[-1] % TILE_K == 0, "the norm's weight does not suit a stage")
    constants: dict[str, Constant] = {
        "PROLOGUE": Header("hopper/gemm/rms_prologue.h"),
        "NORM_WEIGHTED": weight is not None,
        "NORM_ADDS_ONE": offset == 1,
    }
    params = {"weight": weight, "eps": float(norm["eps"])}
    return Prologue(constants, params, early=affine_tensors(norm))


def plan_prologue(rows: NormRows | None, a: Tensor) -> Prologue:
    if rows is None:
        return _NO_PROLOGUE
    if isinstance(rows, ScaledLast):
        return _scaling_last(rows.norm)
    supported(storage_of(a) == storage_of(rows.norm.result), "it does not read the norm's result")
    weights = affine_tensors(rows.norm)
    aligned = all(is_vectorised(x, VECTOR_BYTES // x.itemsize) for x in weights)
    supported(aligned, "the norm's weights are not aligned")
    team = power_of_two_above(rows.items(1))
    team = team if team <= 32 else _WARPGROUP
    held = rows.items(team) * rows.vector * rows.held_bytes
    supported(held <= _MOST_HELD_BYTES, "a row does not fit in a warpgroup's registers")
    of_norm, params, _ = rows.described(team)
    counters = a.new_empty(_COUNTER_WORDS, dtype=torch.int32)
    constants: dict[str, Constant] = {
        "before": Namespace(of_norm),
        "PROLOGUE": Header("hopper/gemm/norm_prologue.h"),
    }
    return Prologue(constants, {"rows": params, "counters": counters}, [counters])
