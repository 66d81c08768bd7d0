"""A layer's weights as they are stored, and what follows their GEMM."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import Tensor

from fusedk.lowering import ops
from fusedk.lowering.expression.ir import IDENTITY, Expression
from fusedk.lowering.kernels.epilogue import Epilogue, activation_of
from fusedk.lowering.kernels.epilogue_params import as_sequences
from fusedk.lowering.kernels.gemm.adapters import Adapters, for_outputs
from fusedk.lowering.kernels.layouts import VECTOR_BYTES, is_vectorised, reinterpreted
from fusedk.lowering.kernels.records import Step, supported
from fusedk.lowering.ops import mxfp4
from fusedk.lowering.ops.blocks import FP4, Scaled
from fusedk.lowering.ops.gates import split_gate
from fusedk.lowering.ops.narrow_weights import PARTS, NarrowWeight
from fusedk.lowering.ops.scaled_layers import as_scaled

T = TypeVar("T")
WHOLE = 2**30  # As a block's extent: a whole axis.
_BLOCK_WORDS = 4


def extents_of(x: Scaled | NarrowWeight) -> tuple[int, int]:
    """The rows and the K of a block that shares a scale, as kernels take them."""
    rows, depth = (
        WHOLE if not 0 < n < size else n for n, size in zip(x.block, x.shape[-2:], strict=True)
    )
    supported(rows.bit_count() == depth.bit_count() == 1, "a block's sides are not powers of two")
    return rows, depth


@dataclass(frozen=True)
class Weight:
    """A layer's weight [N, K], or one for each expert, with its bias and its low-rank adapters."""

    stored: Tensor | NarrowWeight
    bias: Tensor | None = None
    adapters: Adapters = ()

    @staticmethod
    def of(arguments: Mapping[str, Any], prefix: str = "") -> "Weight":
        bias, adapters = arguments.get(f"{prefix}bias"), arguments.get(f"{prefix}adapters", ())
        if arguments.get(f"{prefix}scales") is None:
            return Weight(arguments[f"{prefix}weight"], bias, adapters)
        return Weight(NarrowWeight.of(arguments, prefix), bias, adapters)

    @property
    def data(self) -> Tensor:
        return self.stored.data if isinstance(self.stored, NarrowWeight) else self.stored

    @property
    def scales(self) -> Tensor | None:
        """The scales of a narrow weight. A plain weight has none."""
        return self.stored.scales if isinstance(self.stored, NarrowWeight) else None

    @property
    def narrow(self) -> NarrowWeight:
        assert isinstance(self.stored, NarrowWeight)
        return self.stored

    @property
    def tensors(self) -> tuple[Tensor | None, ...]:
        return self.data, *(getattr(self.stored, name, None) for name in PARTS[1:])

    @property
    def is_transposed(self) -> bool:
        """Whether the weight is stored as K x N, so that K is not contiguous."""
        matrix = self.matrix
        return matrix.stride(-1) != 1 and matrix.shape[-1] > 1

    @property
    def is_mxfp4(self) -> bool:
        return self.scales is not None and self.narrow.is_mxfp4

    @property
    def scaled(self) -> Scaled:
        supported(self.narrow.is_symmetric, "its numbers are packed or shifted")
        if not self.is_mxfp4:
            return as_scaled("scales", self.data, self.narrow.scales)
        return Scaled(self.matrix.view(FP4), self.narrow.scales, -1, (1, mxfp4.BLOCK))

    @property
    def outputs(self) -> int:
        return self.data.shape[-2] if self.scales is None else int(self.narrow.shape[-2])

    @property
    def matrix(self) -> Tensor:
        """The weight with K along one axis. Narrow numbers are in 32-bit words."""
        if self.scales is None:
            return self.data
        aligned = is_vectorised(self.data, VECTOR_BYTES // self.data.itemsize)
        supported(aligned, "the weights are strided or not aligned")
        words = reinterpreted(self.data, torch.int32)
        if self.narrow.packing == "tiles":  # A row has all the tiles of eight of the weight's.
            supported(words[0].is_contiguous(), "the tiles have gaps")
            return words.flatten(1)
        if not self.is_mxfp4:
            return words
        supported(words.stride(-2) == _BLOCK_WORDS or words.shape[-2] == 1, "the blocks have gaps")
        shape = (*words.shape[:-2], _BLOCK_WORDS * words.shape[-2])
        return words.as_strided(shape, (*words.stride()[:-2], 1))

    def unpacked(self, gate: str) -> list["Weight"]:
        """Split the experts' fused weights into the gate's rows and the up projection's."""
        given = (self.data, self.bias, self.scales)
        parts = [(None, None) if x is None else split_gate(x, gate, 1) for x in given]
        names = ("weight", "bias", "scales")
        return [Weight.of(dict(zip(names, part, strict=True))) for part in zip(*parts, strict=True)]


def shared(values: Iterable[T], what: str) -> T:
    """Return the value that all layers have, or refuse the problem if they differ in it."""
    first, *others = values
    supported(all(other == first for other in others), f"the layers differ in {what}")
    return first


def bias_dtype(biases: Iterable[Tensor | None]) -> torch.dtype:
    return shared([x.dtype for x in biases if x is not None] or [torch.float32], "their biases")


def mxfp4_params(weights: Sequence[Weight]) -> dict[str, Tensor]:
    """The `Mxfp4Scales` of portable/mxfp4.h. The weights are parts of one tensor."""
    data, scales = weights[0].data, weights[0].scaled.scales
    axes = zip(scales.shape, scales.stride(), data.stride(), (False, True, False), strict=False)
    supported(
        all(theirs == VECTOR_BYTES * own for n, own, theirs, cut in axes if n > 1 or cut),
        "the MXFP4 scales do not lie in memory as their blocks do",
    )
    return {"first_block": weights[0].matrix, "first_scale": scales}


@dataclass(frozen=True)
class Layer:
    """A linear layer with one weight, or a gated pair with a gate's and an up projection's."""

    weights: Sequence[Weight]
    activation: Expression = IDENTITY  # Of the one accumulator, or of the pair.
    interleaved: bool = False  # In one weight, whose even rows gate the odd ones.

    @property
    def parts(self) -> Sequence[Weight]:
        """The weights, each with one row for each output."""
        return self.weights[0].unpacked("interleaved") if self.interleaved else self.weights

    @property
    def outputs(self) -> int:
        return self.weights[0].outputs // (2 if self.interleaved else 1)


def layer_of(step: Step) -> Layer:
    """The layer of a `linear`, a `gated_linear` or a `scaled_linear`."""
    given = step.arguments
    prefixes = ("gate_", "up_" if step.op is ops.gated_linear else "")
    weights = [
        Weight.of(given, name) for name in prefixes if given.get(f"{name}weight") is not None
    ]
    activation = step["activation"]
    if not isinstance(activation, Expression):
        activation = activation_of(activation, rounding_of(step), gated=len(weights) == 2)
    return Layer(weights, activation)


def with_outputs(linear: Step, outputs: slice) -> dict[str, Any]:
    """The arguments of a `linear` that has only these of the step's outputs."""
    parts = {name: linear[name][outputs] for name in ("weight", "bias") if linear[name] is not None}
    adapters = for_outputs(linear.arguments.get("adapters", ()), outputs)
    return linear.arguments | parts | {"adapters": adapters}


def rounding_of(step: Step) -> torch.dtype:
    """The dtype of the op's own result, before any epilogue."""
    dtype: torch.dtype = step.result.dtype if step.epilogue.is_empty else step.epilogue.rounding
    return dtype


def epilogue_of(step: Step, residual: Tensor | None, groups: int = 1) -> Epilogue:
    """The epilogue that adds a residual and then does the step's own, in the axes of a `Gemm`."""
    whole = Epilogue.adding(residual, rounding_of(step))
    whole = whole if step.epilogue.is_empty else whole.then(step.epilogue)
    columns = step.result.shape[-1]
    return whole.viewed(lambda x: as_sequences(x, columns).expand(groups, 1, -1, -1, -1))
