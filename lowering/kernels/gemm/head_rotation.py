"""The norm and RoPE of heads in a tiled GEMM's epilogue: ampere/gemm/rotation.h."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from fusedk.lowering import ops
from fusedk.lowering.codegen.source import Constant
from fusedk.lowering.kernels.gemm.formats import shared
from fusedk.lowering.kernels.gemm.head_segments import HeadSegment
from fusedk.lowering.kernels.layouts import is_vectorised, strided
from fusedk.lowering.kernels.norm.affine import affine_params, affine_tensors, affine_type
from fusedk.lowering.kernels.records import Step, supported
from fusedk.lowering.kernels.rotary.plans import rotated_width
from fusedk.lowering.ops.rotary_options import PAIRINGS_IN_PLACE
from fusedk.lowering.torch_internals import storage_of

_RUN = 32  # The entries of a table that four lanes load as vectors.


@dataclass(frozen=True)
class RopeEpilogue:
    """RoPE on whole heads. Tables are [outer token, inner token, entry]."""

    head_width: int
    tables: Sequence[Tensor]
    parts: Sequence[bool]  # Which results take RoPE.
    norms: Sequence[Step | None]  # What each one's heads go through first.
    adjacent: bool = False

    @staticmethod
    def of(layers: Sequence[Step], segments: Sequence[HeadSegment]) -> "RopeEpilogue":
        """The epilogue for these segments, each of which is all of one of the layers."""
        by_layer = {segment.linear: segment for segment in segments}
        width = segments[0].source.shape[3]
        supported(width % 16 == 0, "the heads do not suit the tiles")
        for segment in segments:
            supported(_is_plain(segment, width), "the rotation is partial, or moves channels")
            fits = (
                x is not None and not x.stride(2) and is_vectorised(x, 2) for x in segment.tables
            )
            supported(all(fits), "the tables are strided, or vary by head")
        tables = [[x[:, :, 0] for x in segment.tables if x is not None] for segment in segments]
        shared(map(_views, tables), "their tables")
        norms = [by_layer[x].stages.get(ops.rms_norm) if x in by_layer else None for x in layers]
        weights = (weight for norm in norms for weight in affine_tensors(norm))
        supported(all(is_vectorised(x, 2) for x in weights), "a norm's weight is not aligned")
        pairing = shared((x.stages[ops.rotary]["pairing"] for x in segments), "their pairings")
        parts = [x in by_layer for x in layers]
        return RopeEpilogue(width, tables[0], parts, norms, pairing == "adjacent")

    @staticmethod
    def none(like: Tensor, parts: int) -> "RopeEpilogue":
        return RopeEpilogue(0, [like.new_empty(1, 1, 0)] * 2, [False] * parts, [None] * parts)

    @property
    def normalises(self) -> bool:
        return any(self.norms)

    @property
    def constants(self) -> dict[str, Constant]:
        affines = [affine_type(norm) for norm in self.norms if norm] or [affine_type(None)]
        in_runs = self.head_width % (2 * _RUN) == 0 and self.tables[0].element_size() == 2
        vectors = in_runs and all(is_vectorised(x, _RUN // 4) for x in self.tables)
        return {
            "ADJACENT": self.adjacent,
            "HEAD_NORM": self.normalises,
            "HeadAffine": shared(affines, "their norms"),
            "Table": self.tables[0].dtype,
            "FULL_TABLES": self.tables[0].shape[2] == self.head_width,
            "TABLE_VECTOR": _RUN // 4 if vectors else 2,
        }

    @property
    def params(self) -> dict[str, Any]:
        axes = ("outer_stride", "inner_stride")
        return {
            "parts": [
                {"rotated": rotated, "normalised": norm is not None, "affine": affine_params(norm)}
                for rotated, norm in zip(self.parts, self.norms, strict=True)
            ],
            "tables": [strided(x if self.head_width else None, axes) for x in self.tables],
            "inner_tokens": self.tables[0].shape[1],
        }


def _is_plain(segment: HeadSegment, width: int) -> bool:
    rotary = segment.stages.get(ops.rotary)
    if rotary is None or rotary["cos"].dtype != rotary["sin"].dtype:
        return False
    widths = {segment.source.shape[3], rotated_width(rotary)}
    return widths == {width} and rotary["pairing"] in PAIRINGS_IN_PLACE


def _views(tables: Sequence[Tensor]) -> tuple[Any, ...]:
    return tuple((storage_of(x), x.storage_offset(), x.shape, x.stride()) for x in tables)
