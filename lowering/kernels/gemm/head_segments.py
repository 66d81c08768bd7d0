"""The heads that a GEMV or a tiled GEMM normalises, rotates and caches in its epilogue."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from fusedk.lowering.kernels.records import Step


@dataclass
class HeadSegment:
    """Some heads of one linear layer. Tensors are [outer token, inner token, head, channel]."""

    linear: Step
    source: Tensor  # In the layer's result.
    y: Tensor
    stages: dict[Any, Step] = field(default_factory=dict)
    tables: Sequence[Tensor | None] = (None, None)
    positions: Tensor | None = None
