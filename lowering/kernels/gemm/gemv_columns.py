"""Plans for portable/few_columns.cu, the GEMV for weights that are stored as K x N."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from fusedk.lowering.configs.choice import Choice, Rules
from fusedk.lowering.kernels.gemm.expert_choices import DENSE, Chosen
from fusedk.lowering.kernels.gemm.formats import Weight, layer_of
from fusedk.lowering.kernels.gemm.gemv import Output
from fusedk.lowering.kernels.gemm.gemv_input import Input
from fusedk.lowering.kernels.gemm.weight_rows import weight_constants
from fusedk.lowering.kernels.layouts import VECTOR_BYTES, is_vectorised, token_count
from fusedk.lowering.kernels.records import Launch, Step, check_runs, supported
from fusedk.lowering.runtime.platform import Device
from fusedk.lowering.shapes import ceil_div

_SPACE = {
    "warps": (4, 6, 8, 12, 16, 24),
    "lanes": (2, 4, 8, 16),
    "resident_blocks": (1, 2, 3, 4),
    "stages": (4, 8),
}
# Each token reads the weights again, so several are worth it only while L2 serves them quickly.
_MOST_TOKENS, _MOST_REPEATED_BYTES = 4, 2**24


@dataclass(frozen=True)
class Strip:
    warps: int
    lanes: int  # The lanes side by side across the strip.
    resident_blocks: int
    stages: int = 4


def _default(depth: int, vectors: int, chosen: bool, device: Device) -> Strip:
    """Choose the widest strips that give each multiprocessor one, and warps to hold most of one."""
    wide = (n for n in (8, 4) if chosen or vectors >= 0.9 * n * device.multiprocessors)
    lanes = next(wide, 2)
    crowded = chosen or vectors > 2 * lanes * device.multiprocessors
    most_warps = 12 if crowded else 24
    stages = 8 if not crowded and depth % 8 == 0 and depth * lanes > 4 * 32 * 12 else 4
    warp_depth = 32 // lanes * stages
    batches = ceil_div(depth, most_warps * warp_depth)  # The last one is nearly full.
    return Strip(ceil_div(depth, batches * warp_depth), lanes, 3 if crowded else 1, stages)


def _choice(
    given: Input, weights: Sequence[Weight], chosen: Chosen, gated: bool, device: Device
) -> Choice[Strip]:
    vector, depth = VECTOR_BYTES // weights[0].data.itemsize, given.x.shape[-1]

    def rules(strip: Strip) -> Rules:
        yield strip.lanes * vector <= 64 * strip.warps, "a pair of results needs a thread"
        yield given.is_aligned(strip.stages), "the rows are not aligned"

    tokens, columns = token_count(given.x) * chosen.sharers, sum(w.outputs for w in weights)
    dense = chosen.choices is None
    kind = {"rows": given.x.dtype, "gated": gated, "dense": dense}
    sizes = {"rows": tokens, "depth": depth, "outputs": columns // (1 + gated)}
    return Choice(
        *("few columns", kind, sizes, device),
        default=_default(depth, tokens * columns // vector, not dense, device),
        space=_SPACE,
        rules=rules,
        is_sensible=lambda strip: 4 <= strip.warps * strip.resident_blocks <= 48,
    )


def _check(given: Input, weights: Sequence[Weight]) -> None:
    supported(all(weight.scales is None for weight in weights), "narrow weights are transposed")
    vector = VECTOR_BYTES // weights[0].data.itemsize
    aligned = all(is_vectorised(weight.matrix.mT, vector) for weight in weights)
    fits = given.is_aligned(4) and 0 < given.x.shape[-1] < 2**30
    supported(aligned and fits, "the rows are not aligned, or too long")


def plan_columns(
    given: Input,
    weights: Sequence[Weight],
    output_for: Callable[[int], Output],
    device: Device,
    chosen: Chosen = DENSE,
    gated: bool = False,
    neighbours: bool = False,
) -> Launch:
    """Plan a GEMV whose epilogue pairs `neighbours`, or else the first weight with the last."""
    _check(given, weights)
    supported(given.norm is None, "it takes a norm only as whole rows")
    choice = _choice(given, weights, chosen, gated, device)
    strip, matrices = choice.config, [weight.matrix for weight in weights]
    check_runs(choice)
    strides = [matrix.stride(-1) for matrix in matrices]
    supported(not neighbours or len(set(strides)) == 1, "the weights lie differently")
    output = output_for(strip.lanes * VECTOR_BYTES // matrices[0].itemsize // 2)
    tokens, threads = token_count(given.x) * chosen.sharers, 32 * strip.warps
    constants, rows = given.described(tokens, 1, threads, tokens * output.blocks, device)
    constants |= {
        "DEPTH": given.x.shape[-1],
        "WARPS": strip.warps,
        "LANES": strip.lanes,
        "STAGES": strip.stages,
        "RESIDENT_BLOCKS": strip.resident_blocks,
        "NEIGHBOURS": neighbours,
    }
    params = {
        "input": rows,
        "depth_strides": [strides[0], strides[-1]],
        "choices": chosen.params,
        "output": output.params,
    }
    return Launch(
        "portable/few_columns",
        constants | weight_constants(weights) | chosen.constants | output.constants,
        params,
        output.blocks,
        threads,
        block_groups=tokens,
        early=chosen.early(*matrices, *output.early),
        waits_first=chosen.waits_first,
        choice=choice,
    )


def cost(step: Step, device: Device) -> float:
    tokens, weights = token_count(step["x"]), layer_of(step).weights
    repeated = (tokens - 1) * sum(weight.data.nbytes for weight in weights)
    supported(
        tokens <= _MOST_TOKENS and repeated <= _MOST_REPEATED_BYTES, "there are too many rows"
    )
    supported(step.arguments.get("x_scales") is None, "the rows are quantised")
    _check(Input(step["x"]), weights)
    return device.architecture.costs.gemv
