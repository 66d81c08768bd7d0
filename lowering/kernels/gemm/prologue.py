"""A norm within the wgmma GEMM that reads its few rows: hopper/gemm/norm_prologue.h.

Many rows keep a pass of their own. A GEMM is bound by power then, so hiding the norm's traffic
behind its main loops slows those by as much as the pass takes.
"""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from fusedk.lowering.codegen.source import Constant, Header, Namespace
from fusedk.lowering.kernels.layouts import VECTOR_BYTES, is_vectorised, power_of_two_above
from fusedk.lowering.kernels.norm.affine import affine_tensors
from fusedk.lowering.kernels.norm.rows import NormRows
from fusedk.lowering.kernels.records import supported
from fusedk.lowering.torch_internals import storage_of

_WARPGROUP = 128
_MOST_HELD_BYTES = 256  # Of a row, in one thread's registers.
_COUNTER_WORDS = 33  # Its two counters are in different lines.


@dataclass(frozen=True)
class Prologue:
    constants: dict[str, Constant]
    params: dict[str, Any]
    zeroed: list[Tensor] = field(default_factory=list)


NO_PROLOGUE = Prologue({"PROLOGUE": Header("hopper/gemm/no_prologue.h")}, {"unused": 0})


def plan_prologue(rows: NormRows, a: Tensor) -> Prologue:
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
