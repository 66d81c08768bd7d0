"""The chunked loss as launches: for each chunk its logits, their loss, and the two gradients."""

from dataclasses import replace

import torch
from torch import Tensor

from fusedk.lowering import ops
from fusedk.lowering.expression.ir import IDENTITY
from fusedk.lowering.kernels import table
from fusedk.lowering.kernels.epilogue import Epilogue
from fusedk.lowering.kernels.gemm.problem import Gemm, as_matrices
from fusedk.lowering.kernels.layouts import fits_tma
from fusedk.lowering.kernels.records import Launch, Step, supported
from fusedk.lowering.kernels.table import Kernel, enter, with_wgmma
from fusedk.lowering.ops.losses import chunk_rows, gain_for, room_for_logits, sums_in_float32
from fusedk.lowering.runtime.platform import Device

_MOST_CHUNKS = 64
_OPTIONS = ("ignore_index", "smoothing", "scale", "cap")


def _gemm(a: Tensor, b: Tensor, y: Tensor, addend: Tensor | None = None) -> Gemm:
    epilogue = Epilogue.adding(addend, y.dtype).viewed(as_matrices)
    return Gemm(as_matrices(a), [as_matrices(b)], [as_matrices(y)], epilogue=epilogue)


def _sum(terms: Tensor, total: Tensor) -> Step:
    given = IDENTITY.serialised(), [terms], total.dtype, "sum", [0], False
    return Step(ops.reduce_expression, ops.reduce_expression.bind(*given), total)


def _loss(step: Step, logits: Tensor, labels: Tensor, losses: Tensor) -> Step:
    options = [step[name] for name in _OPTIONS]
    if not any(step["wanted"]):
        return Step(ops.cross_entropy, ops.cross_entropy.bind(logits, labels, *options), losses)
    gain, op = gain_for(logits.dtype, step["scale"], step["cap"]), ops.cross_entropy_in_place
    return Step(op, op.bind(logits, labels, *options, gain), losses)


def _problems(step: Step) -> list[Step | Gemm]:
    x, weight, bias, wanted = (step[name] for name in ("x", "weight", "bias", "wanted"))
    total, of_x, of_weight, of_bias = step.results
    rows = chunk_rows(x, len(weight))
    starts, room = range(0, len(x), rows), room_for_logits(x, len(weight))[:, : len(weight)]
    losses, bias_terms = total.new_empty(len(x)), total.new_empty(len(starts), len(weight))
    wide = sums_in_float32(x, len(weight)) and of_weight.dtype != torch.float32
    running = total.new_empty(weight.shape) if wide else of_weight
    problems: list[Step | Gemm] = []
    for index, start in enumerate(starts):
        chunk = slice(start, start + rows)
        logits = room[: len(x[chunk])]
        biases = [None if bias is None else as_matrices(bias[None])]
        problems.append(replace(_gemm(x[chunk], weight, logits), biases=biases))
        problems.append(_loss(step, logits, step["labels"][chunk], losses[chunk]))
        if wanted[0]:
            problems.append(_gemm(logits, weight.T, of_x[chunk]))
        if wanted[1]:
            y = of_weight if start == starts[-1] else running
            gemm = _gemm(logits.T, x[chunk].T, y, running if index else None)
            problems.append(replace(gemm, row_sums=bias_terms[index] if wanted[2] else None))
        elif wanted[2]:
            problems.append(_sum(logits, bias_terms[index]))
    return [*problems, _sum(losses, total), *([_sum(bias_terms, of_bias)] if wanted[2] else [])]


def _plan(step: Step, device: Device) -> list[Launch]:
    launches = [x for problem in _problems(step) for x in table.plan(problem, device)]
    return [replace(x, auxiliary=x.entry != "cross_entropy") for x in launches]


def _cost(step: Step, device: Device) -> float:
    x, weight = step["x"], step["weight"]
    supported(fits_tma(x) and fits_tma(weight), "the operands are not 16-bit and aligned")
    supported(x.shape[1] % 8 == 0, "the gradients' rows would not be aligned")
    supported(len(x) <= _MOST_CHUNKS * chunk_rows(x, len(weight)), "there are too many chunks")
    return device.architecture.costs.wgmma_gemm


enter([ops.cross_entropy_in_chunks], Kernel(_plan, _cost, with_wgmma, anchors=True))
