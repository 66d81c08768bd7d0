"""Plans for an adapter: its projection, and its sum where no layer's GEMM takes that in."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate

import torch

from fusedk.lowering import ops
from fusedk.lowering.codegen.source import Constant
from fusedk.lowering.expression.ir import Expression
from fusedk.lowering.kernels import table
from fusedk.lowering.kernels.copies import as_matrix, as_terms
from fusedk.lowering.kernels.epilogue import Epilogue
from fusedk.lowering.kernels.gemm import gemv, vendor
from fusedk.lowering.kernels.gemm.formats import shared
from fusedk.lowering.kernels.gemm.gemv_input import Input
from fusedk.lowering.kernels.gemm.problem import Gemm, as_matrices
from fusedk.lowering.kernels.layouts import (
    VECTOR_BYTES,
    is_vectorised,
    row_stride,
    token_count,
    viewed_as_matrix,
)
from fusedk.lowering.kernels.norm.affine import affine_params, affine_type, norm_kind
from fusedk.lowering.kernels.records import Launch, Step, supported
from fusedk.lowering.kernels.table import Kernel, Stock, enter
from fusedk.lowering.runtime.platform import Device
from fusedk.lowering.shapes import ceil_div

_THREADS, _BLOCK_TOKENS, _MOST_TOKENS = 256, 4, 64


def has_few_rows(step: Step) -> bool:
    x, down = step["x"], step["down"]
    aligned = all(is_vectorised(t, VECTOR_BYTES // x.itemsize) for t in (x, down))
    return token_count(x) <= _MOST_TOKENS and aligned


def plan_few_rows(steps: Sequence[Step], norm: Step | None = None) -> Launch:
    """Plan the down projections of the same few rows as one launch, with any RMS `norm` first."""
    given = Input(steps[0]["x"], norm)
    x, downs = given.source, [step["down"] for step in steps]
    supported(all(map(has_few_rows, steps)), "there are many rows, or they are not aligned")
    supported(given.is_aligned(VECTOR_BYTES // x.itemsize), "the norm's rows are not aligned")
    supported(norm is None or norm.op is ops.rms_norm, "its scale cannot wait")
    supported(0 < x.shape[-1] < 2**30, "the rows are empty or too long")
    tokens = token_count(x)
    *first_blocks, blocks = accumulate(map(len, downs), initial=0)
    block_tokens = 1 if tokens <= _BLOCK_TOKENS else _BLOCK_TOKENS
    constants: dict[str, Constant] = {
        "T": x.dtype,
        "Low": shared((down.dtype for down in downs), "dtype"),
        "DEPTH": x.shape[-1],
        "PARTS": len(steps),
        "TOKENS": block_tokens,
        "THREADS": _THREADS,
        "NORM": norm_kind(norm),
        "NormAffine": affine_type(norm),
    }
    parts = [
        {
            "down": down,
            "low": step.result,
            "down_stride": down.stride(0),
            "rank": len(down),
            "first_block": first,
        }
        for step, down, first in zip(steps, downs, first_blocks, strict=True)
    ]
    params = {
        "x": x,
        "row_stride": row_stride(x, "x"),
        "tokens": tokens,
        "affine": affine_params(norm),
        "parts": parts,
    }
    groups = ceil_div(tokens, block_tokens)
    return Launch(
        "portable/project_down", constants, params, blocks, _THREADS, groups, auxiliary=True
    )


def plan_tiled(steps: Sequence[Step], device: Device) -> list[Launch]:
    """Plan the down projections as one GEMM. A float32 weight becomes three bfloat16 terms."""
    launches: list[Launch] = []
    x, dtype = as_matrix(steps[0]["x"], launches), shared((s["down"].dtype for s in steps), "dtype")
    supported(x.dtype in (dtype, torch.bfloat16), "only bfloat16 rows meet float32 weights")
    bs = [s["down"][None] if dtype == x.dtype else as_terms(s["down"], launches) for s in steps]
    ys = [as_matrices(viewed_as_matrix(step.result, "the result")) for step in steps]
    gemm = Gemm(x.expand(1, 1, len(bs[0]), -1, -1), [b[None, None] for b in bs], ys)
    return [*launches, *table.plan(gemm, device)]


def _plan_projection(step: Step, device: Device) -> list[Launch]:
    return [plan_few_rows([step])] if has_few_rows(step) else plan_tiled([step], device)


def _plan_sum(step: Step, device: Device) -> list[Launch]:
    """Plan the up projection as a linear layer whose epilogue scales it and adds `y`."""
    low, scale, dtype = step["low"], float(step["scale"]), step["dtype"]
    total = Expression.building(
        lambda x, y: replace((x * scale).rounded_to(low.dtype) + y, dtype=dtype), 2
    )
    epilogue = Epilogue(total, [step["y"]], low.dtype)
    epilogue = epilogue if step.epilogue.is_empty else epilogue.then(step.epilogue)
    layer = Step(ops.linear, ops.linear.bind(low, step["up"]), step.result, epilogue=epilogue)
    return table.plan(layer, device)


def _cost(step: Step, device: Device) -> float:
    rows, costs = step.arguments.get("x", step.result), device.architecture.costs
    if token_count(rows) <= gemv.MOST_TOKENS:
        return costs.gemv
    # Between several float32 adapters, the sum is float32.
    suits = device.architecture.wgmma and any(
        x.itemsize == 2 for x in (*step.operands.values(), step.result)
    )
    return costs.wgmma_gemm if suits else costs.portable_gemm


_SLOWER = Stock(
    "the vendor's product is faster, but for few rows or 16-bit ones on Hopper", vendor.cost
)
enter([ops.project_down], Kernel(_plan_projection, _cost, anchors=True), _SLOWER)
enter([ops.add_low_rank], Kernel(_plan_sum, _cost, anchors=True, takes_epilogue=True), _SLOWER)
