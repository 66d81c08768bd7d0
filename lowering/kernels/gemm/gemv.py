"""Plans for portable/few_rows.cu: its input and its weights."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fusedk.lowering.codegen.source import Constant, Header
from fusedk.lowering.kernels.gemm.expert_choices import DENSE, Chosen
from fusedk.lowering.kernels.gemm.formats import (
    WHOLE,
    Weight,
    bias_dtype,
    extents_of,
    layer_of,
    shared,
)
from fusedk.lowering.kernels.gemm.gemv_input import Input
from fusedk.lowering.kernels.gemm.gemv_tiles import GemvProblem, choice_of, folded
from fusedk.lowering.kernels.layouts import (
    VECTOR_BYTES,
    ceil_div,
    is_vectorised,
    power_of_two_above,
)
from fusedk.lowering.kernels.records import Launch, Step, supported
from fusedk.lowering.runtime.platform import Device
from fusedk.lowering.shapes import same_strides

MOST_TOKENS = 16


@dataclass(frozen=True)
class Output:
    """The kernel's `Epilogue`, which decides the rows of the weights that a block takes."""

    constants: dict[str, Constant]
    params: dict[str, Any]
    blocks: int
    early: Sequence[Tensor | None]
    cluster: int = 1


def token_count(x: Tensor) -> int:
    return math.prod(x.shape[:-1])


def layer_params(weight: Weight, first_row: int = 0) -> dict[str, Any]:
    """The `Layer` of portable/few_rows/layer.h."""
    matrix, bias, scales, zeros = weight.matrix, weight.bias, weight.scales, weight.zeros
    if scales is not None:
        supported(scales.stride(-1) == 1 or scales.shape[-1] == 1, "a row's scales are strided")
        supported(zeros is None or same_strides(zeros, scales), "the zeros lie unlike the scales")
    if first_row:
        matrix, bias = matrix[first_row:], None if bias is None else bias[first_row:]
    if first_row and scales is not None and (rows := extents_of(weight.narrow)[0]) != WHOLE:
        supported(first_row % rows == 0, "a part starts inside a block of scales")
        scales, zeros = (None if x is None else x[first_row // rows :] for x in (scales, zeros))
    return {
        "weight": matrix,
        "row_stride": matrix.stride(-2),
        "bias": bias,
        "bias_stride": 0 if bias is None else bias.stride(-1),
        "scales": scales,
        "zeros": zeros,
        "scale_stride": 0 if scales is None else scales.stride(-2),
    }


def _kind(weight: Weight) -> str:
    """Which of the headers in portable/few_rows reads the weight."""
    if weight.scales is None:
        return "plain"
    return "mxfp4" if weight.is_mxfp4 else "byte" if weight.narrow.is_symmetric else "integer"


def numbers_in_a_vector(weight: Weight) -> int:
    bits = 8 * weight.data.itemsize if weight.scales is None else weight.narrow.bits
    return 8 * VECTOR_BYTES // bits


def _format(weight: Weight) -> dict[str, Constant]:
    rows, depth = (WHOLE, WHOLE) if weight.scales is None else extents_of(weight.narrow)
    vector = numbers_in_a_vector(weight)
    supported(depth >= vector, f"a scale serves under {vector} weights")
    constants: dict[str, Constant] = {
        "FK_WEIGHTS": Header(f"portable/few_rows/{_kind(weight)}_weights.h"),
        "W": weight.matrix.dtype,
        "Format": weight.data.dtype,
        "Scale": torch.float32 if weight.scales is None else weight.scales.dtype,
        "Zero": torch.float32 if weight.zeros is None else weight.zeros.dtype,
        "SCALE_ROWS": rows,
        "SCALE_K": depth,
    }
    if _kind(weight) != "integer":
        return constants
    return constants | {
        "HIGH_FIRST": weight.packing == "high_nibbles_first",
        "ZERO_POINT": weight.zero_point,
        "HAS_ZEROS": weight.zeros is not None,
        "ADDS_ZEROS": weight.adds_zeros,
    }


def weight_constants(weights: Sequence[Weight]) -> dict[str, Constant]:
    biases: dict[str, Constant] = {"Bias": bias_dtype(weight.bias for weight in weights)}
    return shared(map(_format, weights), "how their weights are stored") | biases


def _vector(given: Input, weights: Sequence[Weight]) -> int:
    """How many numbers of a row a lane takes at a time."""
    matrices = [weight.matrix for weight in weights]
    supported(all(w.stride(-1) == 1 or w.shape[-1] == 1 for w in matrices), "a weight is strided")
    widest = numbers_in_a_vector(weights[0])
    aligned = given.is_aligned(widest)
    if weights[0].scales is not None:
        supported(aligned, "the rows are not aligned")
        return widest
    return widest if aligned and all(is_vectorised(w, widest) for w in matrices) else 1


def _suits_tensor_cores(x: Tensor, norm: Step | None, weight: Weight, vector: int) -> bool:
    if weight.is_mxfp4:  # Float32 rows are split into terms, which leaves no room for a norm.
        return x.dtype == torch.bfloat16 or (x.dtype == torch.float32 and norm is None)
    if _kind(weight) == "byte" and (x.shape[-1] % 64 or extents_of(weight.narrow)[1] % 64):
        return False  # A stage has one scale for each row.
    return vector >= 8 and x.element_size() == 2


def plan_gemv(
    given: Input,
    weights: Sequence[Weight],
    output_for: Callable[[int], Output],
    device: Device,
    head_pairs: int = 0,
    chosen: Chosen = DENSE,
) -> Launch:
    """Plan the input times `weights`. `output_for` is told a block's pairs."""
    x, norm = given.source, given.norm
    tokens, depth = token_count(x) * chosen.sharers, x.shape[-1]
    supported(0 < depth < 2**30, "the rows are empty or too long")
    stored, vector = weight_constants(weights), _vector(given, weights)
    tensor_cores = device.architecture.tensor_cores and _suits_tensor_cores(
        x, norm, weights[0], vector
    )
    terms = 4 if tensor_cores and x.element_size() == 4 else 1
    block_tokens = 1 if chosen.choices else min(power_of_two_above(tokens), MOST_TOKENS)
    groups = ceil_div(tokens, block_tokens)
    pairs = ceil_div(sum(weight.outputs for weight in weights), 2) * groups
    nibbles = _kind(weights[0]) == "integer" and weights[0].narrow.bits == 4
    options = (norm is not None, head_pairs, chosen.choices is not None, terms, nibbles)
    problem = GemvProblem(block_tokens, depth, pairs, vector, tensor_cores, *options)
    choice = choice_of(problem, {"rows": x.dtype, "weights": len(weights)}, device)
    tiling = choice.config
    reason = choice.reason(tiling)
    supported(reason is None, str(reason))
    fold, padded_tokens = folded(problem, tiling)
    output, threads = output_for(8 * tiling.tiles), 32 * tiling.warps
    constants, rows = given.described(tokens, block_tokens, threads, output.blocks, device)
    constants |= {
        "DEPTH": depth,
        "TOKENS": padded_tokens,
        "WARPS": tiling.warps,
        "TILES": tiling.tiles,
        "STAGES": tiling.stages,
        "VECTOR": vector,
        "RESIDENT_BLOCKS": tiling.resident_blocks,
        "TENSOR_CORES": tensor_cores,
        "FOLD": fold,
        "TERMS": terms,
    }
    params = {
        "input": rows,
        "choices": chosen.params,
        "output": output.params,
    }
    early = (t for weight in weights for t in weight.tensors)
    return Launch(
        "portable/few_rows",
        constants | stored | chosen.constants | output.constants,
        params,
        output.blocks,
        threads,
        block_groups=groups,
        cluster=output.cluster,
        early=chosen.early(*early, *output.early),
        waits_first=chosen.waits_first,
        choice=choice,
    )


def cost(step: Step, device: Device) -> float:
    x = step["x"]
    supported(token_count(x) <= MOST_TOKENS and x.shape[-1], "there are too many rows, or no depth")
    supported(step.arguments.get("x_scales") is None, "the rows are quantised")
    weights = layer_of(step).weights
    supported(_vector(Input(x), weights) > 1, "the rows are not aligned")
    return device.architecture.costs.gemv
