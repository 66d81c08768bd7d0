"""Cache writes in the wgmma GEMM's epilogue: hopper/gemm/cache_slots.h."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fusedk.lowering import ops
from fusedk.lowering.codegen.source import Constant
from fusedk.lowering.kernels.cache_layouts import check_writes_are_apart, slot_params
from fusedk.lowering.kernels.gemm.formats import shared
from fusedk.lowering.kernels.gemm.head_segments import HeadSegment
from fusedk.lowering.kernels.layouts import is_vectorised, strided
from fusedk.lowering.kernels.records import Step, supported

_TOKEN_AXES = ("outer_stride", "inner_stride")


@dataclass(frozen=True)
class CacheSlots:
    """For each of a GEMM's results, the segment that takes it to a cache, if one does."""

    parts: Sequence[HeadSegment | None] = (None,)
    has_strayed: Tensor | None = None

    @staticmethod
    def of(layers: Sequence[Step], segments: Sequence[HeadSegment]) -> "CacheSlots":
        cached = {x.linear: x for x in segments if ops.cache_write in x.stages}
        check_writes_are_apart([x.stages[ops.cache_write] for x in cached.values()])
        for segment in cached.values():
            caches = segment.y, segment.stages[ops.cache_write]["cache"]
            supported(all(is_vectorised(x, 8) for x in caches), "the cache is not aligned")
            by_token = segment.positions is not None and not segment.positions.stride(2)
            supported(by_token, "the slots lie along the heads")
        note = layers[0].result.new_empty(1, dtype=torch.int32)
        return CacheSlots(list(map(cached.get, layers)), note) if cached else NO_SLOTS

    @property
    def is_used(self) -> bool:
        return any(self.parts)

    @property
    def constants(self) -> dict[str, Constant]:
        kinds = [
            (x.y.shape[3], x.positions.dtype) for x in self.parts if x and x.positions is not None
        ]
        width, dtype = shared(kinds or [(0, torch.int64)], "their caches")
        return {"CACHED_WIDTH": width, "Position": dtype}

    @property
    def params(self) -> dict[str, Any]:
        return {"parts": list(map(_part_params, self.parts)), "has_strayed": self.has_strayed}


NO_SLOTS = CacheSlots()


def _part_params(segment: HeadSegment | None) -> dict[str, Any]:
    return {
        "cache": strided(segment.y if segment else None, (*_TOKEN_AXES, "head_stride")),
        "positions": strided(segment.positions if segment else None, _TOKEN_AXES),
        "inner_tokens": segment.y.shape[1] if segment else 1,
        **slot_params(segment.stages[ops.cache_write] if segment else None),
    }
