"""Plans for tiled GEMMs: the three gemm.cu."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from fusedk.lowering.kernels.copies import aligned
from fusedk.lowering.kernels.gemm import mma, skinny, tiles
from fusedk.lowering.kernels.gemm.groups import Groups, plan_schedule
from fusedk.lowering.kernels.gemm.problem import Gemm, with_epilogue_inlined, with_result_kept
from fusedk.lowering.kernels.gemm.tile_params import (
    AXES,
    as_stored,
    describe,
    is_transposed,
    orientations,
    shape_of,
)
from fusedk.lowering.kernels.gemm.tiles import Tiling
from fusedk.lowering.kernels.gemm.wgmma import persistent_layout, plan_wgmma
from fusedk.lowering.kernels.layouts import (
    VECTOR_BYTES,
    fits_tma,
    is_vectorised,
    strided,
)
from fusedk.lowering.kernels.records import Launch, supported
from fusedk.lowering.kernels.table import Kernel, Variant, enter, with_only_mma, with_wgmma
from fusedk.lowering.runtime.platform import Device
from fusedk.lowering.torch_internals import storage_of

MOST_PARTS = 3
# An operand is copied to align it if the GEMM has so many multiplications, and each of the
# operand's elements takes part in so many.
_LEAST_REALIGNED, _LEAST_USES = 2**29, 256


def _portable_tile_k(gemm: Gemm) -> int:
    """The elements in a K step of 32 numbers."""
    return 16 if gemm.scaling else 32


def _kind(gemm: Gemm, shape: tiles.Shape) -> dict[str, Any]:
    scaling, training = gemm.scaling, gemm.gate_pair
    return {
        "operands": gemm.a.dtype,
        "results": gemm.ys[0].dtype,
        "scaled": scaling and f"{scaling.a_block} by {scaling.b_block}",
        "float32 as": gemm.floats and gemm.floats.form,
        "expands": bool(gemm.narrow) and gemm.narrow[0].narrow.bits,
        "scales last": gemm.scales_last,
        "mxfp4": gemm.mxfp4 is not None,
        "a transposed": is_transposed(gemm.a),
        "b transposed": is_transposed(gemm.bs[0]),
        "ragged": not all(map(fits_tma, gemm.ys)),
        "parts": len(gemm.ys) > 1 and len(gemm.ys),
        "gated": shape.gated,
        "activated": shape.activated,
        "adds": shape.adds,
        "rotated heads": shape.head_width,
        "normalised heads": gemm.rotation and gemm.rotation.normalises,
        "groups by": gemm.groups and gemm.groups.form,
        "quantises": gemm.quantising is not None,
        "gate pass": training and ("backward" if training.gradients else "forward"),
    }


def _wgmma_cost(gemm: Gemm, device: Device) -> float:
    alike = len(set(map(is_transposed, gemm.bs))) == 1
    operands = map(as_stored, (gemm.a, *gemm.bs))
    supported(alike and all(map(fits_tma, operands)), "the operands are not 16-bit and aligned")
    return device.architecture.costs.wgmma_gemm


def _unaligned(gemm: Gemm) -> tuple[bool, bool]:
    return not fits_tma(as_stored(gemm.a)), not all(fits_tma(as_stored(b)) for b in gemm.bs)


def _realigned_cost(gemm: Gemm, device: Device) -> float:
    """The cost after a copy of each operand that TMA cannot read, if the GEMM repays those."""
    plain = gemm.a.itemsize == 2 and not (gemm.scaling or gemm.mxfp4 or gemm.prologue)
    alike = len(set(map(is_transposed, gemm.bs))) == 1
    plain = plain and gemm.row_sums is None
    supported(plain and alike and any(_unaligned(gemm)), "there is nothing to align")
    rows, depth = gemm.a.shape[3:]
    columns = sum(b.shape[3] for b in gemm.bs)
    uses = (count for count, x in zip((columns, rows), _unaligned(gemm), strict=True) if x)
    large = gemm.batches * rows * columns * depth >= _LEAST_REALIGNED and not gemm.groups
    supported(large and min(uses) >= _LEAST_USES, "aligning its operands would not pay")
    return device.architecture.costs.wgmma_gemm


def _plan_realigned(gemm: Gemm, device: Device) -> list[Launch]:
    copies: list[Launch] = []
    reusable = {sources: dict(work) for sources, work in gemm.reusable.items()}

    def for_tma(x: Tensor) -> Tensor:
        if fits_tma(as_stored(x)):
            return x
        copy = aligned(as_stored(x), copies, reusable)
        return copy.mT if is_transposed(x) else copy

    ready = replace(gemm, a=for_tma(gemm.a), bs=list(map(for_tma, gemm.bs)))
    launches = _plan(ready, device, "hopper")
    gemm.reusable.update(reusable)
    return [*copies, *launches]


def _portable_cost(gemm: Gemm, device: Device) -> float:
    supported(not gemm.needs_wgmma, "only the wgmma GEMM has this epilogue")
    supported(not (gemm.rotation or gemm.narrow or gemm.floats), "it needs mma.sync or wgmma")
    return device.architecture.costs.portable_gemm


def _is_skinny(gemm: Gemm) -> bool:
    one_matrix = gemm.a.shape[:3].numel() == 1 and not (gemm.groups or is_transposed(gemm.a))
    plain = not (gemm.scaling or gemm.quantising or gemm.gate_pair or gemm.is_split)
    plain = plain and gemm.row_sums is None
    return one_matrix and plain and gemm.has_few_rows and gemm.a.shape[3] <= skinny.MOST_ROWS


def _plan_skinny(gemm: Gemm, shape: tiles.Shape, device: Device) -> Launch:
    choice = skinny.choice_of(shape, _kind(gemm, shape), device)
    layout = skinny.layout_of(shape, choice.config, device)
    supported(tiles.holds_heads(shape, layout.tiling), "the best tiles do not hold whole heads")
    return replace(plan_wgmma(gemm, layout, device), choice=choice)


def _plan_grouped(gemm: Gemm, groups: Groups, tiling: Tiling) -> tuple[list[Launch], Gemm]:
    """The GEMM with its groups' schedule, and the launch that makes it if none has yet."""
    extent = gemm.a.shape[4] * (1 + bool(gemm.scaling)) if groups.cuts_sum else gemm.a.shape[3]
    sizes = len(gemm.a), extent, tiling.rows * tiling.cluster, tiling.band
    made = gemm.reusable.setdefault(frozenset([storage_of(groups.sizes)]), {})
    key = "schedule", id(groups.sizes), groups.form, *sizes
    launches = []
    if key not in made:
        first, made[key] = plan_schedule(groups, *sizes)
        launches.append(first)
    return launches, replace(gemm, groups=replace(groups, schedule=made[key].schedule))


def _plan(gemm: Gemm, device: Device, variant: Variant) -> list[Launch]:
    hopper = variant == "hopper"
    gemm = with_epilogue_inlined(with_result_kept(gemm) if hopper and not gemm.groups else gemm)
    largest = max(n for x in (gemm.a, *gemm.bs) for n in x.shape)
    supported(largest < 2**30, "the matrices are too large")
    if variant == "portable":
        shape = shape_of(gemm, _portable_tile_k(gemm))
        choice = tiles.portable_choice(shape, _kind(gemm, shape), device)
    else:
        shape = shape_of(gemm, tiles.TILE_K) if hopper else mma.shape_for(gemm)
        choice = tiles.modelled_choice(shape, _kind(gemm, shape), device)
    if hopper and _is_skinny(gemm) and not choice.is_settled:
        return [_plan_skinny(gemm, shape, device)]
    supported(gemm.has_few_rows or not gemm.slots.is_used, "a pass of its own is as fast")
    tiling = choice.config
    if gemm.rotation:
        supported(tiles.holds_heads(shape, tiling), "the best tiles do not hold whole heads")

    def multiply(gemm: Gemm) -> Launch:
        if hopper:
            launch = plan_wgmma(gemm, persistent_layout(gemm, tiling, device), device)
        else:
            launch = (mma.plan_mma if variant == "ampere" else _plan_portable)(gemm, tiling, device)
        launch.choice = choice
        return launch

    if gemm.groups:
        scheduling, scheduled = _plan_grouped(gemm, gemm.groups, tiling)
        return [*scheduling, multiply(scheduled)]
    if tiling.splits == 1 or (hopper and tiles.gathers(shape, tiling, device)):
        return [multiply(gemm)]
    splits = [_room_for_splits(gemm, b, tiling.splits) for b in gemm.bs]
    partials = Gemm(
        gemm.a, gemm.bs, splits, narrow=gemm.narrow, scaling=gemm.scaling, floats=gemm.floats
    )
    first = multiply(replace(partials, prologue=gemm.prologue, row_sums=gemm.row_sums))
    return [first, _plan_sum(gemm, splits)]


def _room_for_splits(gemm: Gemm, b: Tensor, splits: int) -> Tensor:
    rows, columns = gemm.a.shape[3], b.shape[3]
    padded = (*b.shape[:2], splits, rows, columns + columns % 2)
    return b.new_empty(padded, dtype=torch.float32)[..., :columns]


def _plan_portable(gemm: Gemm, tiling: Tiling, device: Device) -> Launch:
    constants, problem = describe(gemm, tiling, _portable_tile_k(gemm), device.compiled_dims)
    widest = VECTOR_BYTES // gemm.a.element_size()

    def vector(operands: Sequence[Tensor]) -> int:
        across = is_transposed(operands[0])
        return widest if all(is_vectorised(x.mT if across else x, widest) for x in operands) else 1

    constants |= orientations(gemm) | {
        "A_VECTOR": vector([gemm.a]),
        "B": gemm.bs[0].dtype,
        "MXFP4": gemm.mxfp4 is not None,
        "B_VECTOR": vector(gemm.bs),
        "THREADS": 2 * tiling.rows,
        "TENSOR_CORES": device.architecture.tensor_cores and widest == 8,
    }
    params = {
        "a": strided(gemm.a, AXES),
        "b": [strided(b, AXES) for b in gemm.bs],
        "scales": gemm.mxfp4 or {"first_block": None, "first_scale": None},
        "problem": problem,
    }
    return Launch("portable/gemm", constants, params, problem["works"], 2 * tiling.rows)


def _plan_sum(gemm: Gemm, splits: Sequence[Tensor]) -> Launch:
    tiling = Tiling(rows=32, columns=16 if gemm.gated else 8, band=1)
    constants, problem = describe(gemm, tiling, _portable_tile_k(gemm))
    params = {
        "splits": [strided(x, AXES) for x in splits],
        "problem": problem | {"splits": splits[0].shape[2]},
    }
    constants["THREADS"] = 2 * tiling.rows
    return Launch(
        "portable/sum_splits", constants, params, problem["works"], 2 * tiling.rows, auxiliary=True
    )


enter(
    [Gemm],
    Kernel(partial(_plan, variant="hopper"), _wgmma_cost, with_wgmma),
    Kernel(_plan_realigned, _realigned_cost, with_wgmma),
    Kernel(partial(_plan, variant="ampere"), mma.cost, with_only_mma),
    Kernel(partial(_plan, variant="portable"), _portable_cost),
)
