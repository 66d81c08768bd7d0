"""A GEMM of any size, as the planner of tiled kernels is given it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import torch
from torch import Tensor

from fusedk.lowering.expression.ir import IDENTITY, Expression
from fusedk.lowering.expression.primitives import instructions
from fusedk.lowering.kernels.copies import as_terms
from fusedk.lowering.kernels.epilogue import NO_EPILOGUE, Epilogue
from fusedk.lowering.kernels.gemm.adapters import Adapters
from fusedk.lowering.kernels.gemm.cache_slots import NO_SLOTS, CacheSlots
from fusedk.lowering.kernels.gemm.dequantise import as_pairs, float_scales
from fusedk.lowering.kernels.gemm.expansion import expanded
from fusedk.lowering.kernels.gemm.formats import (
    Layer,
    Weight,
    extents_of,
    mxfp4_params,
    shared,
)
from fusedk.lowering.kernels.gemm.groups import Groups
from fusedk.lowering.kernels.gemm.head_rotation import RopeEpilogue
from fusedk.lowering.kernels.gemm.prologue import ScaledLast
from fusedk.lowering.kernels.layouts import is_vectorised
from fusedk.lowering.kernels.norm.rows import NormRows
from fusedk.lowering.kernels.pointwise.quantise import Quantising
from fusedk.lowering.kernels.records import Launch, Reusable, supported
from fusedk.lowering.ops.blocks import Scaled
from fusedk.lowering.shapes import ceil_div

FEW_ROWS = 256
_MOST_UNROLLED_INSTRUCTIONS = 40


@dataclass(frozen=True)
class Scaling:
    """An fp8 GEMM's scales, [outer batch, row, K]. An operand's element is two e4m3 numbers."""

    a: Tensor
    bs: Sequence[Tensor]
    a_block: tuple[int, int]
    b_block: tuple[int, int]


@dataclass(frozen=True)
class Floats:
    """The float32 operands that a GEMM's 16-bit ones stand for: their halves, or their terms."""

    form: Literal["tf32", "split"]
    a: Tensor
    bs: Sequence[Tensor]


@dataclass(frozen=True)
class GatePair:
    """The inputs of an activation or a gate: stored for backward, or read for its `gradients`."""

    kept: Sequence[Tensor]
    gradients: Sequence[Tensor] = ()


@dataclass(frozen=True)
class Bound:
    """A count on the device that cuts M or K short. Until that K step ends, `a` must be zeros."""

    axis: Literal["rows", "depth"]
    count: Tensor


@dataclass(frozen=True)
class Gemm:
    """`ys[i] = epilogue(activation(a @ bs[i].mT + biases[i]))`; two `bs` for one `y` are gated.

    Tensors are [outer batch, inner batch, fold, row, column]. K also runs over the folds. The
    epilogue's tensors have sequences of rows in the place of folds.
    """

    a: Tensor
    bs: Sequence[Tensor]
    ys: Sequence[Tensor]
    biases: Sequence[Tensor | None] = ()
    adapters: Sequence[Adapters] = ()  # Of each of `bs`, if any has one.
    activation: Expression = IDENTITY
    interleaved: bool = False  # The even rows of the one `b` gate the odd ones.
    epilogue: Epilogue = NO_EPILOGUE
    rotation: RopeEpilogue | None = None
    slots: CacheSlots = NO_SLOTS  # Where some of the results go instead of `ys`.
    groups: Groups | None = None
    bound: Bound | None = None
    mxfp4: dict[str, Any] | None = None  # The scales, if `bs` are words of MXFP4.
    narrow: Sequence[Weight] = ()  # What the GEMM expands, if `bs` give only their shapes.
    scaling: Scaling | None = None
    floats: Floats | None = None
    quantising: Quantising | None = None  # Where the result goes instead of `ys`.
    gate_pair: GatePair | None = None
    prologue: NormRows | None = None  # The norm that gives `a`, if this launch is to do it.
    row_sums: Tensor | None = None  # Where the sum of each row of `a` goes, if that is wanted.
    reusable: Reusable = field(default_factory=dict)

    @property
    def gated(self) -> bool:
        return len(self.bs) > len(self.ys) or self.interleaved

    @property
    def batches(self) -> int:
        return math.prod(self.a.shape[:2])

    @property
    def has_few_rows(self) -> bool:
        """Whether its rows are so few that reading the weights is most of its time."""
        return self.batches * self.a.shape[3] <= FEW_ROWS and not (self.groups or self.bound)

    @property
    def needs_wgmma(self) -> bool:
        """Whether it asks for what only hopper/gemm.cu has."""
        stages = self.quantising, self.gate_pair, self.slots.is_used, self.adapters, self.prologue
        return bool(any(stages) or self.bound or self.row_sums is not None)

    @property
    def is_split(self) -> bool:
        return self.floats is not None and self.floats.form == "split"

    @property
    def scales_last(self) -> bool:
        return isinstance(self.prologue, ScaledLast)

    def steps(self, tile_depth: int) -> int:
        return self.a.shape[2] * ceil_div(self.a.shape[4], tile_depth)


def with_epilogue_inlined(gemm: Gemm) -> Gemm:
    """Move a short epilogue with no tensors into the activation, which runs on the accumulators."""
    epilogue = gemm.epilogue
    if epilogue.is_empty or epilogue.tensors or is_long(epilogue.expression):
        return gemm
    activation = Expression.building(
        lambda *x: epilogue.expression(gemm.activation(*x).rounded_to(epilogue.rounding)),
        gemm.activation.arity,
    )
    return replace(gemm, activation=activation, epilogue=NO_EPILOGUE)


def with_result_kept(gemm: Gemm) -> Gemm:
    """Turn an epilogue that only keeps the result and activates it into a `GatePair`."""
    epilogue, y = gemm.epilogue, gemm.ys[0]
    kept = epilogue.kept
    if not kept or epilogue.inputs or gemm.gated or gemm.narrow or not gemm.activation.is_identity:
        return gemm
    alike = kept.tensor.dtype == y.dtype == epilogue.rounding == gemm.a.dtype
    aligned = is_vectorised(kept.tensor, 8) and is_vectorised(y, 8) and kept.tensor.shape == y.shape
    if not (alike and aligned and kept.expression.is_identity) or is_long(epilogue.expression):
        return gemm
    activating = replace(gemm, epilogue=replace(epilogue, kept=None))
    return replace(with_epilogue_inlined(activating), gate_pair=GatePair([kept.tensor]))


def is_long(expression: Expression) -> bool:
    """Whether a copy for each of a thread's accumulators would overflow the instruction cache."""
    return instructions(expression) > _MOST_UNROLLED_INSTRUCTIONS


def as_matrices(x: Tensor, groups: int = 1) -> Tensor:
    """A matrix for each group, or one that they share, with the axes of a `Gemm`."""
    return x.expand(groups, -1, -1)[:, None, None]


def _completed(gemm: Gemm, layer: Layer, epilogue: Epilogue) -> Gemm:
    count, biases = len(gemm.a), (weight.bias for weight in layer.weights)
    adapters = [weight.adapters for weight in layer.weights]
    return replace(
        gemm,
        biases=[None if x is None else as_matrices(x[..., None, :], count) for x in biases],
        adapters=adapters if any(adapters) else (),
        activation=layer.activation,
        interleaved=layer.interleaved,
        epilogue=epilogue,
    )


def scaled_gemm_of(
    a: Scaled,
    bs: Sequence[Scaled],
    ys: Sequence[Tensor],
    launches: list[Launch],
    groups: Groups | None = None,
    concatenated: bool = False,
) -> Gemm:
    """The GEMM of block-scaled operands. What must run first is added to `launches`.

    If `concatenated`, each operand's memory holds one matrix for each group along K.
    """
    count = max((len(x) for x in (a.data, bs[0].data, ys[0]) if x.ndim == 3), default=1)
    dtype = ys[0].dtype if ys[0].element_size() == 2 else torch.bfloat16
    lengths = groups.sizes if groups and groups.cuts_sum else None
    blocks = extents_of(a), shared(map(extents_of, bs), "their blocks")
    supported(min(block[1] for block in blocks) >= 32, "a block is under 32 deep")
    pairs = [as_pairs(x, dtype, launches, lengths if concatenated else None) for x in (a, *bs)]
    scales = [float_scales(x, launches, lengths).expand(count, -1, -1) for x in (a, *bs)]
    return Gemm(
        as_matrices(pairs[0], count),
        [as_matrices(b, count) for b in pairs[1:]],
        [as_matrices(y, count) for y in ys],
        groups=groups,
        scaling=Scaling(scales[0], scales[1:], *blocks),
    )


def expanding_gemm_of(
    x: Tensor, layer: Layer, ys: Sequence[Tensor], epilogue: Epilogue, groups: Groups | None = None
) -> Gemm:
    """The GEMM of the matrix `x` through narrow weights, which it reads as they are stored."""
    count = len(layer.weights[0].data) if groups else 1
    shapes = [x.new_empty(weight.outputs, x.shape[1]) for weight in layer.weights]
    a, *bs = (as_matrices(matrix, count) for matrix in (x, *shapes))
    gemm = Gemm(a, bs, [as_matrices(y, count) for y in ys], groups=groups, narrow=layer.weights)
    return _completed(gemm, layer, epilogue)


def gemm_of(
    x: Tensor | Scaled,
    layer: Layer,
    ys: Sequence[Tensor],
    launches: list[Launch],
    epilogue: Epilogue = NO_EPILOGUE,
    groups: Groups | None = None,
    dequantises: bool = False,
) -> Gemm:
    """The GEMM of the matrix `x` through a layer. What must run first is added to `launches`.

    Narrow weights for wider rows are written out first, unless the GEMM `dequantises` MXFP4.
    """
    weights = layer.weights
    if isinstance(x, Scaled):
        gemm = scaled_gemm_of(x, [w.scaled for w in weights], ys, launches, groups)
        return _completed(gemm, layer, epilogue)
    count = len(weights[0].data) if groups else 1
    in_place = dequantises and weights[0].is_mxfp4
    dtype = torch.bfloat16 if weights[0].is_mxfp4 and groups else x.dtype
    bs = [
        w.matrix if in_place or w.scales is None else expanded(w, dtype, launches) for w in weights
    ]
    stored = torch.bfloat16 if in_place else shared((b.dtype for b in bs), "dtype")
    folds = x[None] if x.dtype == stored else as_terms(x, launches)
    gemm = Gemm(
        folds.expand(count, 1, -1, -1, -1),
        [as_matrices(b, count).expand(-1, -1, len(folds), -1, -1) for b in bs],
        [as_matrices(y, count) for y in ys],
        groups=groups,
        mxfp4=mxfp4_params(weights) if in_place else None,
    )
    return _completed(gemm, layer, epilogue)
