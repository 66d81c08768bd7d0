"""Plans for indexer logits: hopper/indexer_logits.cu or the portable one, and the schedule."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fusedk.lowering.checks import FP8
from fusedk.lowering.codegen.source import Constant
from fusedk.lowering.configs.choice import Choice
from fusedk.lowering.kernels.copies import dense
from fusedk.lowering.kernels.layouts import (
    VECTOR_BYTES,
    is_vectorised,
    power_of_two_above,
    reinterpreted,
)
from fusedk.lowering.kernels.records import Launch, Step, TensorMap, supported
from fusedk.lowering.kernels.table import Kernel, Stock, enter, with_wgmma
from fusedk.lowering.library.indexer.logits import (
    PAGE,
    SEGMENT,
    indexer_logits,
    indexer_schedule,
    keys_and_scales,
    paged_indexer_logits,
)
from fusedk.lowering.runtime.platform import Device
from fusedk.lowering.shapes import ceil_div

_THREADS = 128
_BOX_BYTES = 128
_BARRIER_BYTES = 256
_MOST_COLUMNS = 256
_STAGE_KEYS = 128
_SPAN_KEYS = 512  # Starting a span costs about as much as so many keys.


@dataclass(frozen=True)
class _Operands:
    """The tensors, each with a batch axis. With a `table`, `keys` and `scales` batch by page."""

    query: Tensor
    keys: Tensor
    scales: Tensor | None
    weights: Tensor
    starts: Tensor | None
    ends: Tensor | None
    logits: Tensor
    table: Tensor | None = None

    @property
    def key_count(self) -> int:
        if self.table is None:
            return self.keys.shape[1]
        return min(PAGE * self.table.shape[1], self.logits.shape[2])

    @property
    def row_bytes(self) -> int:
        return self.query.shape[3] * self.query.element_size()


def _operands(step: Step) -> _Operands:
    if step.op is indexer_logits:
        names = ("query", "keys", "key_scales", "weights", "starts", "ends")
        given = [*(step[name] for name in names), step.result]
        batched = step["query"].ndim == 4
        return _Operands(*(x if batched or x is None else x[None] for x in given))
    query, cache, lengths = step["query"], step["cache"], step["lengths"]
    aligned = cache[0].is_contiguous() and is_vectorised(cache.flatten(1), 4)
    supported(aligned, "the cache's blocks are not contiguous and aligned")
    keys, scales = keys_and_scales(cache)
    weights, logits = (x.unflatten(0, query.shape[:2]) for x in (step["weights"], step.result))
    ends = lengths if lengths.ndim == 2 else lengths[:, None].expand(query.shape[:2])
    return _Operands(query, keys, scales, weights, None, ends, logits, step["table"])


def _strided(x: Tensor | None) -> dict[str, Any]:
    outer, row, step, *_ = (*(() if x is None else x.stride()), 0, 0, 0)
    return {"data": x, "outer_stride": outer, "row_stride": row, "step": step}


def _problem(step: Step, given: _Operands) -> tuple[dict[str, Constant], dict[str, Any]]:
    """The constants and the `Problem` of portable/indexer/problem.h."""
    paged = given.table is not None
    batches, queries, heads, _ = given.query.shape
    constants: dict[str, Constant] = {
        "PAGED": paged,
        "PAGE": PAGE,
        "SCALED": given.scales is not None,
        "SCALE_LAST": not paged and step["scale_last"],
        "HAS_STARTS": given.starts is not None,
        "HAS_ENDS": given.ends is not None,
        "COMPACT": not paged and step["max_keys"] > 0,
        "CLEAN": step["clean"] and (given.starts is not None or given.ends is not None),
    }
    sizes = {
        "batches": batches,
        "queries": queries,
        "heads": heads,
        "keys": given.key_count,
        "columns": given.logits.shape[2],
        "cache_pages": len(given.keys),
        "end_lag": int(paged and step["lengths"].ndim == 1),
    }
    supported(max(sizes.values()) < 2**30, "the tensors are too large")
    names = ("scales", "weights", "starts", "ends", "table", "logits")
    return constants, sizes | {name: _strided(getattr(given, name)) for name in names}


def _common_dtype(given: _Operands) -> torch.dtype:
    """Return a dtype that holds both the queries and the keys exactly."""
    wide = {x.dtype for x in (given.query, given.keys)}.difference(FP8) or {torch.bfloat16}
    return wide.pop() if len(wide) == 1 else torch.float32


def _plan_portable(step: Step, given: _Operands, device: Device) -> Launch:
    constants, problem = _problem(step, given)
    query, dtype = given.query, _common_dtype(given)
    constants |= {
        "Query": query.dtype,
        "Key": given.keys.dtype,
        "T": dtype,
        "HEAD_TILE": 64 if query.shape[2] > 32 else 32,
        "THREADS": _THREADS,
        "TENSOR_CORES": device.architecture.tensor_cores and dtype != torch.float32,
    }
    params = {
        "query": _strided(query[:, 0]),
        "query_stride": query.stride(1),
        "keys": _strided(given.keys),
        "depth": query.shape[3],
        "problem": problem,
    }
    blocks = query.shape[:2].numel() * ceil_div(problem["columns"], PAGE)
    return Launch("portable/indexer_logits", constants, params, blocks, _THREADS)


@dataclass(frozen=True)
class Spans:
    splits: int  # How many thread blocks share the keys of one run of queries.


def _spans_choice(given: _Operands, runs: int, device: Device) -> Choice[Spans]:
    """Choose how many ways to split the keys. The default about fills the last wave of blocks."""
    keys = given.key_count

    def cost(splits: int) -> float:
        return ceil_div(runs * splits, device.multiprocessors) * (keys / splits + _SPAN_KEYS)

    most = min(ceil_div(keys, _STAGE_KEYS), ceil_div(4 * device.multiprocessors, runs))
    splits = range(1, max(most, 1) + 1)
    kind = {"operands": given.query.dtype, "heads": given.query.shape[2], "bytes": given.row_bytes}
    sizes, default = {"runs": runs, "keys": keys}, Spans(min(splits, key=cost))
    return Choice("indexer", kind, sizes, device, default, {"splits": splits})


def _plan_hopper(step: Step, given: _Operands, device: Device) -> list[Launch]:
    launches: list[Launch] = []
    constants, problem = _problem(step, given)
    if given.weights.stride(2) != 1:
        problem["weights"] = _strided(dense(given.weights, launches))
    batches, queries, heads, _ = given.query.shape
    head_slots = max(power_of_two_above(heads), 8)
    # Queries that share their keys. The GEMM's N is 32 or more.
    run = max(min(power_of_two_above(queries), _MOST_COLUMNS // head_slots, 8), 32 // head_slots)

    schedule, choice = step.arguments.get("schedule"), None
    if given.table is None:
        runs = batches * ceil_div(queries, run)
        choice = _spans_choice(given, runs, device)
        splits = choice.config.splits
        workers = runs * splits
    else:
        if schedule is None:
            schedule = given.table.new_empty(device.multiprocessors + 1, 2)
            launches.append(_plan_segments(step["lengths"], schedule))
        splits, workers = 1, len(schedule) - 1

    boxes = ceil_div(given.row_bytes, _BOX_BYTES)
    head_bytes = boxes * _BOX_BYTES * run * head_slots
    shared_bytes = device.architecture.most_shared_bytes
    query_stages = 2 if 3 * head_bytes < shared_bytes else 1
    room = shared_bytes - _BARRIER_BYTES - query_stages * head_bytes
    fp8 = given.query.element_size() == 1
    constants |= {
        "T": torch.bfloat16 if fp8 else given.query.dtype,
        "FP8": fp8,
        "BOXES": boxes,
        "HEADS": heads,
        "HEAD_SLOTS": head_slots,
        "QUERIES": run,
        "STAGES": min(room // (_STAGE_KEYS * (boxes * _BOX_BYTES + 4)), 8),
        "QUERY_STAGES": query_stages,
        "SEGMENT": SEGMENT,
    }
    entry_stride, entry_step = (0, 0) if schedule is None else schedule.stride()
    params = {
        "query": TensorMap(reinterpreted(given.query, torch.int16), head_slots),
        "keys": TensorMap(reinterpreted(given.keys, torch.int16), PAGE),
        "problem": problem,
        "division": {
            "splits": splits,
            "schedule": schedule,
            "workers": workers,
            "entry_stride": entry_stride,
            "step": entry_step,
        },
    }
    grid = min(workers, device.multiprocessors), 384
    launch = Launch("hopper/indexer_logits", constants, params, *grid, shared_bytes=shared_bytes)
    launch.choice = choice
    return [*launches, launch]


def _plan_segments(lengths: Tensor, schedule: Tensor) -> Launch:
    params = {
        "lengths": lengths if lengths.ndim == 1 else lengths[:, -1],
        "step": lengths.stride(0),
        "sequences": len(lengths),
        "workers": len(schedule) - 1,
        "schedule": schedule,
    }
    constants: dict[str, Constant] = {"SEGMENT": SEGMENT, "THREADS": _THREADS}
    blocks = ceil_div(32 * len(schedule), _THREADS)
    return Launch("portable/schedule_segments", constants, params, blocks, _THREADS, auxiliary=True)


def plan_schedule(step: Step, device: Device) -> list[Launch]:
    return [_plan_segments(step["lengths"], step.result)]


def _wgmma_cost(step: Step, device: Device) -> float:
    given = _operands(step)
    query, keys = given.query, given.keys
    dtypes = (torch.float8_e4m3fn, torch.float16, torch.bfloat16)
    vector = VECTOR_BYTES // query.element_size()
    fits = (
        query.dtype == keys.dtype
        and query.dtype in dtypes
        and all(x.numel() and is_vectorised(x, vector) for x in (query, keys))
        and given.logits.shape[:2].numel() * ceil_div(given.logits.shape[2], PAGE) < 2**31
        and query.shape[2] <= _MOST_COLUMNS
        and given.row_bytes <= 4 * _BOX_BYTES
    )
    supported(fits, "the operands do not suit wgmma")
    return device.architecture.costs.wgmma_gemm


def _stock_cost(step: Step, device: Device) -> float:
    """Stock ops store every head's scores, but multiply float32 operands faster."""
    costs = device.architecture.costs
    return costs.vendor_gemm if _common_dtype(_operands(step)) == torch.float32 else costs.unfused


enter(
    [indexer_logits, paged_indexer_logits],
    Kernel(
        lambda step, device: _plan_hopper(step, _operands(step), device),
        _wgmma_cost,
        with_wgmma,
        anchors=True,
    ),
    Kernel(
        lambda step, device: [_plan_portable(step, _operands(step), device)],
        lambda _, device: device.architecture.costs.portable_gemm,
        anchors=True,
    ),
)
enter(
    [indexer_logits],
    Stock("the vendor's product is faster for float32 or mixed queries and keys", _stock_cost),
)
enter([indexer_schedule], Kernel(plan_schedule, anchors=True))
