"""Plans for the kernels that only copy: rows, tiles, and floats as their bfloat16 terms."""

import torch
from torch import Tensor

from fusedk.lowering.codegen.source import Constant
from fusedk.lowering.kernels.cache_layouts import slot_params
from fusedk.lowering.kernels.layouts import VECTOR_BYTES, as_rows, viewed_as_matrix, widest_vector
from fusedk.lowering.kernels.records import Launch, Reusable, Step, supported
from fusedk.lowering.runtime.platform import Unsupported
from fusedk.lowering.shapes import ceil_div
from fusedk.lowering.torch_internals import storage_of

_THREADS = 128
_SIDE = 64
_LINE_BYTES = 128


def plan_copy(
    source: Tensor, target: Tensor, positions: Tensor | None = None, write: Step | None = None
) -> Launch:
    """Plan a copy of rows. With `positions`, they go to those slots of the cache of `write`."""
    vector = widest_vector([source, target, None if write is None else write["cache"]])
    if positions is not None and positions.stride(-1) and source.shape[-1] > 1:
        # The slots lie along the last axis, so each element is a row of its own.
        source, target, positions, vector = *(x[..., None] for x in (source, target, positions)), 1
    rank, params = as_rows(**{"from": source, "to": target, "positions": positions})
    constants: dict[str, Constant] = {
        "T": source.dtype,
        "Position": torch.int64 if positions is None else positions.dtype,
        "INDEXED": positions is not None,
        "RANK": rank,
        "VECTORS": source.shape[-1] // vector,
        "VECTOR": vector,
        "THREADS": _THREADS,
    }
    blocks = ceil_div(source.numel() // vector, _THREADS)
    return Launch(
        "portable/copy_rows",
        constants,
        params | slot_params(write),
        blocks,
        _THREADS,
        auxiliary=True,
    )


def plan_rearrangement(source: Tensor, target: Tensor) -> Launch:
    """Plan a copy between any two layouts, through tiles if that transposes."""
    axes = [axis for axis, size in enumerate(source.shape) if size > 1]
    down, across = (next((a for a in axes if x.stride(a) == 1), None) for x in (source, target))
    if down is None or across is None:
        return plan_copy(source, target)
    if down == across:
        return plan_copy(source.movedim(across, -1), target.movedim(across, -1))
    source, target = (x.movedim((down, across), (-2, -1)) for x in (source, target))
    rows, columns = source.shape[-2:]
    rank, params = as_rows(**{"from": source[..., 0, :], "to": target[..., 0]})
    constants: dict[str, Constant] = {
        "T": source.dtype,
        "RANK": rank,
        "VECTOR": widest_vector([source.mT, target]),
        "SIDE": _SIDE,
        "THREADS": 2 * _THREADS,
    }
    blocks = params["shape"]["rows"] * ceil_div(rows, _SIDE) * ceil_div(columns, _SIDE)
    params |= {"rows": rows, "columns": columns}
    return Launch(
        "portable/transpose_tiles", constants, params, blocks, 2 * _THREADS, auxiliary=True
    )


def dense(x: Tensor, launches: list[Launch]) -> Tensor:
    """Add a launch that copies `x` to a contiguous tensor, and return that."""
    copy = x.new_empty(x.shape)
    launches += [plan_rearrangement(x, copy)] if x.numel() else []
    return copy


def aligned(x: Tensor, launches: list[Launch], reusable: Reusable) -> Tensor:
    """Return a copy of `x` with aligned rows, planned unless the list has one. Broadcasts stay."""
    distinct = x[tuple(slice(None if stride else 1) for stride in x.stride()[:-1])]
    kept = [axis for axis in range(x.ndim - 1) if distinct.shape[axis] > 1]
    rows = distinct.view(*(x.shape[axis] for axis in kept), -1)
    copies = reusable.setdefault(frozenset([storage_of(x)]), {})
    if (view := ("aligned", rows.storage_offset(), rows.shape, rows.stride())) not in copies:
        copies[view] = _plan_aligned(rows, launches)
    return copies[view].view(distinct.shape).expand(x.shape)  # type: ignore[no-any-return]


def _plan_aligned(x: Tensor, launches: list[Launch]) -> Tensor:
    width, vector = x.shape[-1], VECTOR_BYTES // x.itemsize
    vectors = ceil_div(width, vector)
    # A box of TMA's that straddles two lines costs the time of both.
    unit = _LINE_BYTES // x.itemsize if width * x.itemsize >= 8 * _LINE_BYTES else vector
    copy = x.new_empty(*x.shape[:-1], width + -width % unit)[..., :width]
    if x.stride(-1) != 1:
        launches.append(plan_rearrangement(x, copy))
        return copy
    rank, params = as_rows(**{"from": x, "to": copy})
    items = params["shape"]["rows"] * vectors
    supported(items < 2**31, "the tensors are too large")
    constants: dict[str, Constant] = {"T": x.dtype, "RANK": rank, "VECTOR": vector}
    constants["THREADS"] = threads = 2 * _THREADS
    params |= {"width": width, "vectors": vectors}
    blocks = ceil_div(items, threads)
    launches.append(
        Launch("portable/align_rows", constants, params, blocks, threads, auxiliary=True)
    )
    return copy


def as_matrix(x: Tensor, launches: list[Launch]) -> Tensor:
    """View an operand with one leading axis, after a copy if its strides do not allow that."""
    try:
        return viewed_as_matrix(x, "an operand")
    except Unsupported:
        return viewed_as_matrix(dense(x, launches), "its copy")


def as_terms(x: Tensor, launches: list[Launch]) -> Tensor:
    """Add a launch that splits a float32 matrix into three bfloat16 ones that add up to it."""
    rows, width = x.shape
    terms = x.new_empty(3, rows, width + -width % 8, dtype=torch.bfloat16)[..., :width]
    vector = widest_vector([x, terms])
    rank, params = as_rows(x=x, terms=terms[0])
    constants: dict[str, Constant] = {
        "RANK": rank,
        "VECTORS": width // vector,
        "VECTOR": vector,
        "THREADS": _THREADS,
    }
    params["term_stride"] = terms.stride(0)
    if blocks := ceil_div(x.numel() // vector, _THREADS):
        launches.append(
            Launch("portable/split_floats", constants, params, blocks, _THREADS, auxiliary=True)
        )
    return terms
