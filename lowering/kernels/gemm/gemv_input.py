"""The input of a GEMV: portable/few_rows/prologue.h, or whole_rows.h."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor

from fusedk.lowering.codegen.source import Constant, Header, Namespace
from fusedk.lowering.kernels.layouts import is_vectorised, row_stride
from fusedk.lowering.kernels.norm.affine import (
    affine_params,
    affine_tensors,
    affine_type,
    norm_kind,
)
from fusedk.lowering.kernels.norm.rows import NormRows
from fusedk.lowering.kernels.records import Step, supported
from fusedk.lowering.runtime.platform import Device

_MOST_SHARED_BYTES = 16 * 1024
_MOST_HELD_BYTES = 160  # Of a row, in a thread's registers beside its weights.
_MOST_WAVES = 4  # With more blocks, a norm in each of them costs more than a launch.


@dataclass(frozen=True)
class Input:
    """The rows `x`, and any plain `norm` or fused `rows` that the launch computes them with."""

    x: Tensor
    norm: Step | None = None
    rows: NormRows | None = None
    stores_rows: bool = False  # Whether other steps read them too.

    @property
    def steps(self) -> list[Step]:
        return self.rows.steps if self.rows else [*filter(None, [self.norm])]

    @property
    def source(self) -> Tensor:
        return self.norm["x"] if self.norm else self.x

    def is_aligned(self, vector: int) -> bool:
        return all(is_vectorised(x, vector) for x in (self.source, *affine_tensors(self.norm)))

    def described(
        self, tokens: int, held_tokens: int, threads: int, blocks: int, device: Device
    ) -> tuple[dict[str, Constant], dict[str, Any]]:
        """The constants and the `Prologue::Params`, where a block has `held_tokens`."""
        constants: dict[str, Constant] = {"T": self.source.dtype, "NORM": norm_kind(self.norm)}
        if (rows := self.rows) is None:
            header = Header("portable/few_rows/prologue.h")
            constants |= {"FK_PROLOGUE": header, "NormAffine": affine_type(self.norm)}
            x, affine = self.source, affine_params(self.norm)
            params = {"x": x, "row_stride": row_stride(x, "x"), "tokens": tokens, "affine": affine}
            return constants, params
        team = threads if held_tokens == 1 else 32
        fits = held_tokens * rows.width * self.x.itemsize <= _MOST_SHARED_BYTES
        fits &= rows.items(team) * rows.vector * rows.held_bytes <= _MOST_HELD_BYTES
        supported(fits and held_tokens <= threads // team, "the rows do not fit in a block")
        supported(blocks <= _MOST_WAVES * device.multiprocessors, "a launch of its own is faster")
        in_order = rows.x.is_contiguous() and rows.norm.result.is_contiguous()
        supported(in_order and rows.vector > 1, "the rows are strided or not aligned")
        of_norm, of_rows, _ = rows.described(team, self.stores_rows)
        return constants | {
            "FK_PROLOGUE": Header("portable/few_rows/whole_rows.h"),
            "HELD_TOKENS": held_tokens,
            "before": Namespace(of_norm),
        }, {"rows": of_rows, "tokens": tokens}
