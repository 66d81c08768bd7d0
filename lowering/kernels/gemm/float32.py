"""Float32 GEMMs on tensor cores: as TF32 where torch allows that, or split into 16-bit terms."""

from dataclasses import replace

import torch
from torch import Tensor

from fusedk.lowering.codegen.source import Constant
from fusedk.lowering.kernels import table
from fusedk.lowering.kernels.gemm import mma, tiles
from fusedk.lowering.kernels.gemm.problem import Floats, Gemm
from fusedk.lowering.kernels.gemm.tile_params import TERMS, as_stored, is_transposed
from fusedk.lowering.kernels.layouts import is_vectorised, reinterpreted, strided
from fusedk.lowering.kernels.records import Launch, supported
from fusedk.lowering.kernels.table import Kernel, enter, with_mma
from fusedk.lowering.runtime.platform import Device
from fusedk.lowering.shapes import ceil_div

_THREADS = 256
_LEAST_DEPTH = 256  # A shorter sum of plain floats has less error than the tensor cores add.
# Splitting pays from so many multiplications, if each element takes part in so many.
_LEAST_MULTIPLICATIONS, _LEAST_USES = 2**30, 256
_MOST_ELEMENTS = 2**28  # Their terms take half as much memory again as they do.


def _check(gemm: Gemm) -> None:
    wide = all(x.dtype == torch.float32 and x.numel() for x in (gemm.a, *gemm.bs))
    supported(wide and not gemm.needs_wgmma, "it is no plain float32 product")


def _as_tf32(gemm: Gemm) -> Gemm:
    a, *bs = (reinterpreted(x, torch.bfloat16) for x in (gemm.a, *gemm.bs))
    return replace(gemm, a=a, bs=bs, floats=Floats("tf32", gemm.a, gemm.bs))


def _tf32_cost(gemm: Gemm, device: Device) -> float:
    _check(gemm)
    supported(device.allows_tf32, "torch does not allow TF32")
    along_k = all(is_vectorised(x, 4) for x in (gemm.a, *gemm.bs))
    supported(along_k and not (gemm.groups and gemm.groups.cuts_sum), "K is strided or not aligned")
    return table.cost(_as_tf32(gemm), device)


def _plan_tf32(gemm: Gemm, device: Device) -> list[Launch]:
    return table.plan(_as_tf32(gemm), device)


def _distinct(x: Tensor) -> Tensor:
    """Narrow the batch axes that `x` is broadcast over to one element."""
    return x[tuple(slice(None if stride else 1) for stride in x.stride()[:2])]


def _terms_of(x: Tensor, run: int, launches: list[Launch]) -> Tensor:
    """Add a launch of ampere/split_terms.cu, and return its result, transposed if `x` is."""
    across, source = is_transposed(x), as_stored(_distinct(x))
    rows, columns = source.shape[3:]
    padded_rows = ceil_div(rows, run) * run if across else rows
    row_items = ceil_div(columns, 8) if across else ceil_div(columns, run) * run // 8
    sizes = padded_rows * (TERMS if across else 1), 8 * row_items * (1 if across else TERMS)
    terms = x.new_empty(*source.shape[:3], *sizes, dtype=torch.bfloat16)
    constants: dict[str, Constant] = {
        "ACROSS": across,
        "RUN": run,
        "VECTOR": 4 if is_vectorised(source, 4) else 1,
        "THREADS": _THREADS,
    }
    params = {
        "x": strided(source[:, :, 0], ("outer_stride", "inner_stride", "row_stride", "step")),
        "terms": terms,
        "inner_batches": source.shape[1],
        "rows": rows,
        "columns": columns,
        "padded_rows": padded_rows,
        "row_items": row_items,
        "items": (items := terms.numel() // (8 * TERMS)),
    }
    blocks = ceil_div(items, _THREADS)
    launches.append(
        Launch("ampere/split_terms", constants, params, blocks, _THREADS, auxiliary=True)
    )
    terms = terms[..., :columns].mT if across else terms
    return terms.expand(*x.shape[:3], -1, -1)


def _as_split(gemm: Gemm, device: Device, launches: list[Launch]) -> Gemm:
    run = tiles.TILE_K if device.architecture.wgmma else mma.SLICE
    a, *bs = (_terms_of(x, run, launches) for x in (gemm.a, *gemm.bs))
    return replace(gemm, a=a, bs=bs, floats=Floats("split", gemm.a, gemm.bs))


def _split_cost(gemm: Gemm, device: Device) -> float:
    _check(gemm)
    (folds, rows, depth), costs = gemm.a.shape[2:], device.architecture.costs
    supported(folds == 1 and depth >= _LEAST_DEPTH and not gemm.groups, "its sum is short or cut")
    elements = sum(_distinct(x).numel() for x in (gemm.a, *gemm.bs))
    supported(elements <= _MOST_ELEMENTS, "its terms would take too much memory")
    cost = table.cost(_as_split(gemm, device, []), device)
    multiplications = gemm.batches * rows * depth * sum(b.shape[3] for b in gemm.bs)
    pays = multiplications >= max(_LEAST_MULTIPLICATIONS, _LEAST_USES * elements)
    return (
        max(cost, costs.split_gemm) if pays and not device.allows_tf32 else costs.small_split_gemm
    )


def _plan_split(gemm: Gemm, device: Device) -> list[Launch]:
    launches: list[Launch] = []
    split = _as_split(gemm, device, launches)
    return [*launches, *table.plan(split, device)]


enter([Gemm], Kernel(_plan_tf32, _tf32_cost, with_mma), Kernel(_plan_split, _split_cost, with_mma))
