"""Plans for portable/few_rows.cu: its input and its weights."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fusedk.lowering.codegen.source import Constant
from fusedk.lowering.kernels.gemm.expert_choices import DENSE, Chosen
from fusedk.lowering.kernels.gemm.formats import (
    Weight,
    extents_of,
    layer_of,
)
from fusedk.lowering.kernels.gemm.gemv_input import Input
from fusedk.lowering.kernels.gemm.gemv_tiles import (
    GemvProblem,
    choice_of,
    folded,
    persistent_blocks,
)
from fusedk.lowering.kernels.gemm.weight_rows import kind_of, numbers_in_a_vector, weight_constants
from fusedk.lowering.kernels.layouts import (
    VECTOR_BYTES,
    is_vectorised,
    power_of_two_above,
    token_count,
)
from fusedk.lowering.kernels.records import Launch, Step, check_runs, supported
from fusedk.lowering.kernels.table import with_only_mma
from fusedk.lowering.runtime.platform import Device
from fusedk.lowering.shapes import ceil_div

MOST_TOKENS = 16
# A block takes this many with mma.sync and no skinny GEMM. Narrow weights repay two such blocks.
_MOST_MMA_TOKENS = 32
_NIBBLES = 2 * VECTOR_BYTES  # In a vector.


@dataclass(frozen=True)
class Output:
    """The kernel's `Epilogue`, which decides the rows of the weights that a block takes."""

    constants: dict[str, Constant]
    params: dict[str, Any]
    blocks: int
    early: Sequence[Tensor | None]
    cluster: int = 1
    may_persist: bool = False  # Whether a block can finish one set of rows after another.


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
    if kind_of(weight) == "byte" and (x.shape[-1] % 64 or extents_of(weight.narrow)[1] % 64):
        return False  # A stage has one scale for each row.
    return vector >= 8 and x.element_size() == 2


def _takes_more(x: Tensor, weights: Sequence[Weight], device: Device) -> bool:
    """Whether a block may take over `MOST_TOKENS` tokens, which needs mma.sync without wgmma."""
    suits = _suits_tensor_cores(x, None, weights[0], numbers_in_a_vector(weights[0]))
    return suits and x.itemsize == 2 and with_only_mma(device.architecture)


def plan_gemv(
    given: Input,
    weights: Sequence[Weight],
    output_for: Callable[[int], Output],
    device: Device,
    head_pairs: int = 0,
    chosen: Chosen = DENSE,
) -> Launch:
    """Plan the input times `weights`. `output_for` is given the pairs of weight rows in a block."""
    x, norm = given.source, given.norm
    tokens, depth = token_count(x) * chosen.sharers, x.shape[-1]
    supported(0 < depth < 2**30, "the rows are empty or too long")
    stored, vector = weight_constants(weights), _vector(given, weights)
    tensor_cores = device.architecture.tensor_cores and _suits_tensor_cores(
        x, norm, weights[0], vector
    )
    terms = 4 if tensor_cores and x.element_size() == 4 else 1
    block_tokens = 1 if chosen.choices else min(power_of_two_above(tokens), MOST_TOKENS)
    if tokens > MOST_TOKENS and not chosen.choices and _takes_more(x, weights, device):
        block_tokens = 8 * ceil_div(tokens, 8 * ceil_div(tokens, _MOST_MMA_TOKENS))
    groups = ceil_div(tokens, block_tokens)
    pairs = ceil_div(sum(weight.outputs for weight in weights), 2) * groups
    nibbles = vector == _NIBBLES and not weights[0].is_mxfp4
    options = (norm is not None, head_pairs, chosen.choices is not None, terms, nibbles)
    problem = GemvProblem(block_tokens, depth, pairs, vector, tensor_cores, *options)
    choice = choice_of(problem, {"rows": x.dtype, "weights": len(weights)}, device)
    tiling = choice.config
    check_runs(choice)
    fold, padded_tokens = folded(problem, tiling)
    output, threads = output_for(8 * tiling.tiles), 32 * tiling.warps
    constants, rows = given.described(tokens, block_tokens, threads, output.blocks, device)
    blocks = output.blocks
    if output.may_persist:
        blocks = persistent_blocks(problem, tiling, blocks, groups, device)
    constants |= {
        "PERSISTENT": blocks < output.blocks,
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
        "works": output.blocks,
    }
    early = (t for weight in weights for t in weight.tensors)
    return Launch(
        "portable/few_rows",
        constants | stored | chosen.constants | output.constants,
        params,
        blocks,
        threads,
        block_groups=groups,
        cluster=output.cluster,
        early=chosen.early(*early, *output.early),
        waits_first=chosen.waits_first,
        choice=choice,
    )


def cost(step: Step, device: Device) -> float:
    x, weights = step["x"], layer_of(step).weights
    most = _MOST_MMA_TOKENS * (1 + (weights[0].scales is not None))
    most = most if _takes_more(x, weights, device) else MOST_TOKENS
    supported(token_count(x) <= most and x.shape[-1], "there are too many rows, or no depth")
    supported(step.arguments.get("x_scales") is None, "the rows are quantised")
    supported(_vector(Input(x), weights) > 1, "the rows are not aligned")
    return device.architecture.costs.gemv
