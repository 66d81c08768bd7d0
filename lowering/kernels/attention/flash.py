"""Plans for the three flash_attention.cu: on wgmma, on mma.sync, and portable."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor

from fusedk.lowering import ops
from fusedk.lowering.codegen.source import Constant, Enumerator
from fusedk.lowering.configs.choice import Choice, Rules
from fusedk.lowering.kernels.attention import scores
from fusedk.lowering.kernels.attention.scores import heads_of
from fusedk.lowering.kernels.attention.summary import summary_of, tile_constants
from fusedk.lowering.kernels.copies import aligned
from fusedk.lowering.kernels.layouts import VECTOR_BYTES, fits_tma, is_vectorised
from fusedk.lowering.kernels.records import Launch, Step, TensorMap, supported
from fusedk.lowering.kernels.spans import count_to_choose_for
from fusedk.lowering.kernels.table import Variant
from fusedk.lowering.runtime.platform import Device
from fusedk.lowering.shapes import ceil_div
from fusedk.lowering.torch_internals import storage_of

_SPARE_REGISTERS = 64  # A thread on mma.sync needs these beside its accumulators.
_SPACE = {"queries": (128, 192), "keys": (64, 128), "turns": (False, True)}


@dataclass(frozen=True)
class Tiling:
    queries: int
    keys: int
    turns: bool = True  # Ping-pong between the warpgroups.


def suits_three_groups(tokens: int) -> bool:
    """Whether tiles of 192 tokens, for three warpgroups, need little more padding than of 128."""
    return ceil_div(tokens, 192) * 192 < 1.13 * ceil_div(tokens, 128) * 128


def choose_tiling(key_width: int, value_width: int, queries: int, capped: bool) -> Tiling:
    if key_width > 192 or value_width > 128:
        return Tiling(128, 64)
    # Narrow heads are bound by the softmax, which a third warpgroup hides better.
    if max(key_width, value_width) <= 64 and not capped and suits_three_groups(queries):
        return Tiling(192, 128)
    return Tiling(128, 128, turns=not capped)


def _with_room_for_inputs(tiling: Tiling, inputs_by_key: int, value_width: int) -> Tiling:
    """Shrink the tile, since a computed bias's inputs need registers too."""
    is_crowded = inputs_by_key > (2 if value_width <= 64 else 1)
    return replace(tiling, queries=128, keys=64 if is_crowded else tiling.keys)


def _choice(step: Step, device: Device) -> Choice[Tiling]:
    query, value = step["query"], step["value"]
    key_width, value_width = query.shape[3], value.shape[3]

    def rules(tiling: Tiling) -> Rules:
        widest = {(128, 64): 256, (128, 128): 128, (192, 64): 128, (192, 128): 64}
        fits = value_width <= widest[tiling.queries, tiling.keys]
        yield fits, "the results and the scores do not fit in registers"
        yield _stages(step, tiling, device)[0] > 0, "the tiles do not fit in shared memory"

    queries = count_to_choose_for(query.shape[2], device)
    default = choose_tiling(key_width, value_width, queries, step["soft_cap"] is not None)
    if scores.computes_bias(step):
        default = _with_room_for_inputs(default, scores.inputs_by_key(step), value_width)
    if _stages_bias(step) or scores.drops(step):
        default = replace(default, queries=128)
    if _stages(step, default, device)[0] <= 0:
        default = replace(default, keys=64)
    kind, sizes = scores.kind_of(step), scores.sizes_of(step)
    return Choice("attention", kind, sizes, device, default, _SPACE, rules)


def _stages_bias(step: Step) -> bool:
    """Whether TMA brings the bias to the wgmma kernel, which otherwise loads it into registers."""
    bias = scores.dense_bias(step)
    return bias is not None and bias.dtype == step["query"].dtype


def _stages(step: Step, tiling: Tiling, device: Device) -> tuple[int, int, int]:
    """The stages that fit: of queries, of keys with their values, and of a bias. Keys need two."""
    key_row, value_row = (row_bytes(step[name]) for name in ("key", "value"))
    query_stage, stage = tiling.queries * key_row, tiling.keys * (key_row + value_row)
    room = device.architecture.most_shared_bytes - 768  # Less the barriers.
    bias_stage = 2 * tiling.queries * tiling.keys * _stages_bias(step)
    bias_stages = 2 if 0 < 2 * bias_stage <= room - 2 * stage - query_stage else 1
    room -= bias_stages * bias_stage
    query_stages = min((room - 2 * stage) // query_stage, 2)
    return query_stages, min((room - query_stages * query_stage) // stage, 4), bias_stages


def _ampere_tiling(step: Step, device: Device) -> Tiling:
    """Choose tiles for mma.sync. Two strips of queries a warp halve its reads of shared memory."""
    queries, width = step["query"].shape[2], step["value"].shape[3]
    if step["query"].itemsize == 4:
        return Tiling(64, 64 if width <= 64 and device.allows_tf32 else 32)
    has_room = width <= 64 and not (scores.is_biased(step) or scores.drops(step))
    return Tiling(128 if queries > 64 and has_room else 64, 64 if width <= 128 else 32)


def mma_row_bytes(x: Tensor) -> int:
    """The bytes that one token takes in a `Tile` of ampere/attention/products.h."""
    return 16 * x.itemsize * ceil_div(x.shape[3], 16) + VECTOR_BYTES


def mma_constants(x: Tensor, accumulators: int, device: Device) -> dict[str, Constant]:
    """The constants for how float32 is multiplied, and how many blocks the registers hold."""
    form = "none" if x.itemsize == 2 else "tf32" if device.allows_tf32 else "split"
    spare = _SPARE_REGISTERS * {"none": 2, "tf32": 3, "split": 6}[form] // 2
    resident = max(512 // (accumulators + spare), 2)
    return {"FLOATS": Enumerator("FloatForm", form), "RESIDENT": resident}


def result_vector(results: Sequence[Tensor]) -> int:
    return 4 if all(x.element_size() == 2 and is_vectorised(x, 4) for x in results) else 1


def row_bytes(x: Tensor) -> int:
    """The bytes that one token takes in a `Tile` of hopper/attention/jobs.h."""
    return 128 * ceil_div(x.shape[3], 64)


def jobs_of(
    own: Tensor, tile: int, shared_bytes: int, sharers: int, device: Device
) -> dict[str, int]:
    """The `Jobs` of hopper/attention/jobs.h for tiles of `own`; `sharers` heads read alike."""
    all_heads, tiles = math.prod(own.shape[:2]), ceil_div(own.shape[2], tile)
    heads_in_l2 = max(device.architecture.shared_l2_bytes // shared_bytes, 1) * sharers
    # A section's longest job must not outlast the rest of it.
    most_sections = max(all_heads * tiles // (2 * device.multiprocessors), 1)
    return {
        "blocks": min(all_heads * tiles, device.multiprocessors),
        "count": all_heads * tiles,
        "tiles": tiles,
        "heads": own.shape[1],
        "all_heads": all_heads,
        "section": ceil_div(all_heads, min(ceil_div(all_heads, heads_in_l2), most_sections)),
    }


def plan_attention(step: Step, device: Device, variant: Variant) -> list[Launch]:
    scores.check_sizes(step)
    query, value = step["query"], step["value"]
    batch, heads, queries, key_width = query.shape
    key_heads, keys = value.shape[1:3]
    choice = _choice(step, device) if variant == "hopper" else None
    untuned = _ampere_tiling(step, device) if variant == "ampere" else Tiling(64, 32)
    tiling = choice.config if choice else untuned
    launches: list[Launch] = []
    is_staged = variant == "hopper" and _stages_bias(step)
    step = _with_readable_bias(step, is_staged, launches)
    is_training = step.op is ops.attention_for_backward
    keeps_wide = is_training and step["wide_softmax"]
    summary = summary_of(step, tiling.queries, tiling.keys, device, launches)

    params = scores.score_params(step)
    factor, fill = params["cap"] or params["scale"], params["masked_score"]
    hides = fill <= scores.hiding_score(query.dtype)
    constants = scores.score_constants(step) | scores.result_constants(step)
    constants |= tile_constants(step, tiling.queries, tiling.keys) | {
        "KEY_WIDTH": key_width,
        "STAGED_BIAS": is_staged,
        "FOLDED": not scores.is_biased(step) and hides and 1e-6 < factor < 1e6,
        "FILLED": fill != -math.inf,
        "WIDE_RESULT": keeps_wide,
        "RESULT_VECTOR": result_vector(step.results[:1]),
    }
    problem = {
        "scores": params,
        "dropout": scores.dropout_params(step),
        "summary": summary,
        "output": scores.output_params(step),
        "log_sum_exp": heads_of(step.results[1] if is_training else None),
        "wide_result": heads_of(step.results[2] if keeps_wide else None),
        "batches": batch,
        "heads": heads,
        "group": heads // key_heads,
        "queries": queries,
        "keys": keys,
    }
    jobs = batch * heads * ceil_div(queries, tiling.queries)
    supported(jobs < 2**30, "there are too many queries")
    attend = {"hopper": _plan_hopper, "ampere": _plan_ampere, "portable": _plan_portable}[variant]
    launch = attend(step, constants, problem, tiling, jobs, device)
    launch.choice = choice
    return [*launches, launch]


def _with_readable_bias(step: Step, is_staged: bool, launches: list[Launch]) -> Step:
    """The step with a copy of its dense bias, if that is strided, or unaligned for TMA."""
    bias = scores.dense_bias(step)
    if bias is None or (fits_tma(bias) if is_staged else bias.stride(3) == 1):
        return step
    copy = aligned(bias, launches, step.reusable)
    readers = {storage_of(copy): step.readers.get(storage_of(bias), 1)}
    return replace(step, arguments=step.arguments | {"bias": copy}, readers=readers)


def _plan_ampere(
    step: Step,
    constants: dict[str, Constant],
    problem: dict[str, Any],
    tiling: Tiling,
    jobs: int,
    device: Device,
) -> Launch:
    operands = {name: step[name] for name in ("query", "key", "value")}
    key_row, value_row = (mma_row_bytes(step[name]) for name in ("key", "value"))
    room = tiling.queries * key_row + tiling.keys * (key_row + value_row)
    supported(
        room <= device.architecture.most_shared_bytes, "the tiles do not fit in shared memory"
    )
    strips = tiling.queries // 64
    accumulators = strips * (tiling.keys + step["value"].shape[3]) // 2
    constants = constants | {"STRIPS": strips} | mma_constants(step["query"], accumulators, device)
    params = {name: heads_of(x) for name, x in operands.items()} | {"problem": problem}
    return Launch("ampere/flash_attention", constants, params, jobs, 128, shared_bytes=room)


def _plan_hopper(
    step: Step,
    constants: dict[str, Constant],
    problem: dict[str, Any],
    tiling: Tiling,
    jobs: int,
    device: Device,
) -> Launch:
    query, key, value = (step[name] for name in ("query", "key", "value"))
    stages = dict(
        zip(("QUERY_STAGES", "STAGES", "BIAS_STAGES"), _stages(step, tiling, device), strict=True)
    )
    bias = scores.dense_bias(step) if constants["STAGED_BIAS"] else None
    head_bytes = key.shape[2] * (row_bytes(key) + row_bytes(value))
    params = {
        "query": TensorMap(query, tiling.queries),
        "key": TensorMap(key, tiling.keys),
        "value": TensorMap(value, tiling.keys),
        "bias": TensorMap(query if bias is None else bias, tiling.queries),
        "problem": problem,
        "jobs": jobs_of(query, tiling.queries, head_bytes, problem["group"], device),
    }
    return Launch(
        "hopper/flash_attention",
        constants | stages | {"PING_PONG": tiling.turns},
        params,
        blocks=min(jobs, device.multiprocessors),
        threads=2 * tiling.queries + 128,
        shared_bytes=device.architecture.most_shared_bytes,
    )


def _plan_portable(
    step: Step,
    constants: dict[str, Constant],
    problem: dict[str, Any],
    tiling: Tiling,
    jobs: int,
    device: Device,
) -> Launch:
    operands = {name: step[name] for name in ("query", "key", "value")}
    constants = constants | staging_constants(list(operands.values()), tiling.queries, device)
    params = {name: heads_of(x) for name, x in operands.items()} | {"problem": problem}
    return Launch("portable/flash_attention", constants, params, jobs, 2 * tiling.queries)


def staging_constants(operands: Sequence[Tensor], tile: int, device: Device) -> dict[str, Constant]:
    """The constants of portable/attention/staged.h."""
    size = operands[0].element_size()
    aligned = all(is_vectorised(x, VECTOR_BYTES // size) for x in operands)
    return {
        "VECTOR": VECTOR_BYTES // size if aligned else 1,
        "THREADS": 2 * tile,
        "TENSOR_CORES": device.architecture.tensor_cores and size == 2,
    }
