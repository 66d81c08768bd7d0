"""Plans for the attention_gradients.cu: one pass for keys and values, and one for queries."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import reduce
from operator import add
from typing import Any

import torch
from torch import Tensor

from fusedk.lowering import ops
from fusedk.lowering.codegen.source import Constant
from fusedk.lowering.configs.choice import Choice, Rules
from fusedk.lowering.expression.ir import Expression
from fusedk.lowering.kernels import table
from fusedk.lowering.kernels.attention import flash, scores
from fusedk.lowering.kernels.attention.scores import heads_of
from fusedk.lowering.kernels.attention.summary import (
    summary_of,
    tile_constants,
    transposed,
)
from fusedk.lowering.kernels.copies import dense
from fusedk.lowering.kernels.layouts import VECTOR_BYTES, is_vectorised, widest_vector
from fusedk.lowering.kernels.pointwise.elementwise import plan_elementwise
from fusedk.lowering.kernels.records import Launch, Step, TensorMap, supported
from fusedk.lowering.kernels.spans import count_to_choose_for
from fusedk.lowering.kernels.table import Variant
from fusedk.lowering.runtime.platform import Device
from fusedk.lowering.shapes import ceil_div

_WIDEST_ON_WARPGROUPS = 128  # Beyond it, the gradients of keys and values do not fit in registers.
_LARGEST_SUMMED_GROUP = 8
_TERM_BYTES = 16  # For each query, in portable/attention/query_terms.h.
_SIDE = ("scored", "weighted")
_SPACE = {"own": (128, 192), "other": (64, 128), "own_stages": (1, 2)}


@dataclass(frozen=True)
class Tiling:
    """A block holds `own` keys or queries, and streams the other side `other` at a time."""

    own: int
    other: int
    own_stages: int = 1


def choose_tiling(of_keys: bool, width: int, keys: int, is_crowded: bool) -> Tiling:
    """Choose tiles. A third warpgroup hides latency, but leaves dropout or a bias no registers."""
    if of_keys and width <= 64:
        return Tiling(192 if flash.suits_three_groups(keys) and not is_crowded else 128, 64, 2)
    if of_keys:
        return Tiling(128, 64)
    return Tiling(128, 128, 2 if width <= 64 else 1)


def _choice(step: Step, of_keys: bool, device: Device) -> Choice[Tiling]:
    def rules(tiling: Tiling) -> Rules:
        narrow = tiling.own == 128 or (scores.widest_head(step) <= 64 and tiling.other == 64)
        yield narrow and not (of_keys and tiling.other > 64), "the tiles do not fit in registers"
        row = sum(flash.row_bytes(step[name]) for name in ("key", "value"))
        yield _stages(tiling, row, of_keys, device) > 1, "the tiles do not fit in shared memory"

    kind = {"of": "keys" if of_keys else "queries", **scores.kind_of(step)}
    keys = count_to_choose_for(step["key"].shape[2], device)
    is_crowded = scores.drops(step) or scores.is_biased(step)
    default = choose_tiling(of_keys, scores.widest_head(step), keys, is_crowded)
    return Choice(
        "attention gradients", kind, scores.sizes_of(step), device, default, _SPACE, rules
    )


def _stages(tiling: Tiling, row: int, of_keys: bool, device: Device) -> int:
    """How many stages of the streamed side fit, if its tokens take `row` bytes each."""
    room = device.architecture.most_shared_bytes - 512  # Less the barriers.
    room -= tiling.own_stages * tiling.own * row
    return min(room // (tiling.other * (row + _TERM_BYTES * of_keys)), 6)


def fit_in_registers(step: Step) -> bool:
    return scores.widest_head(step) <= _WIDEST_ON_WARPGROUPS


def plan_gradients(step: Step, device: Device, variant: Variant) -> list[Launch]:
    hopper = variant == "hopper"
    scores.check_sizes(step)
    query, key, value, incoming = (step[name] for name in ("query", "key", "value", "incoming"))
    of_query, of_key, of_value, _, of_bias = step.results
    supported(not step["of_bias"] or step["soft_cap"] is None, "a capped score's bias is learned")
    vector = VECTOR_BYTES // query.element_size()
    launches: list[Launch] = []
    if scores.has_aligned_heads(step) and not is_vectorised(incoming, vector):
        incoming = dense(incoming, launches)
    if step["of_bias"]:  # The tiles that are hidden are never visited.
        launches += plan_elementwise(Step(ops.fill, ops.fill.bind(of_bias, 0), of_bias), device)
    choices = {side: _choice(step, side, device) if hopper else None for side in (True, False)}
    has_room = variant == "ampere" and scores.widest_head(step) <= 64 and query.itemsize == 2
    plain = Tiling(64, 64 if has_room else 32)
    by_keys, by_queries = (x.config if x else plain for x in choices.values())
    pairs = _query_terms(step, incoming, by_keys.other, launches)
    summary = summary_of(step, by_keys.other, by_keys.own, device, launches)
    passes = [
        (True, by_keys, transposed(step, summary, by_keys.own, launches)),
        (
            False,
            by_queries,
            summary_of(step, by_queries.own, by_queries.other, device, launches),
        ),
    ]
    apart = hopper and _leaves_gpu_idle(step, by_keys, device)
    shares = [
        x.new_empty(*query.shape[:2], *x.shape[2:]) if apart else x for x in (of_key, of_value)
    ]
    for of_keys, tiling, summary in passes:
        tiles = (tiling.other, tiling.own) if of_keys else (tiling.own, tiling.other)
        constants = scores.score_constants(step) | tile_constants(step, *tiles)
        constants |= {
            "OF_KEYS": of_keys,
            "BY_QUERY_HEAD": of_keys and apart,
            "OF_BIAS": step["of_bias"] and not of_keys,
            "KEY_WIDTH": key.shape[3],
            "VALUE_WIDTH": value.shape[3],
            "RESULT_VECTOR": flash.result_vector([of_query, of_key, of_value]),
        }
        problem = {
            "scores": scores.score_params(step),
            "dropout": scores.dropout_params(step),
            "summary": summary,
            "pairs": pairs,
            "of_own": heads_of(shares[0] if of_keys else of_query),
            "of_values": heads_of(shares[1] if of_keys else None),
            "of_bias": heads_of(of_bias if constants["OF_BIAS"] else None),
            "batches": len(query),
            "heads": query.shape[1],
            "group": query.shape[1] // key.shape[1],
            "queries": query.shape[2],
            "padded_queries": pairs.shape[2],
            "keys": key.shape[2],
        }
        sides = [(query, incoming), (key, value)][:: -1 if of_keys else 1]
        plan = {"hopper": _plan_hopper, "ampere": _plan_ampere, "portable": _plan_portable}[variant]
        launches.append(plan(sides, constants, problem, tiling, device))
        launches[-1].choice = choices[of_keys]
    for terms, total in zip(shares, (of_key, of_value), strict=True):
        launches += _plan_sum(terms, total, device) if apart else []
    return launches


def _leaves_gpu_idle(step: Step, tiling: Tiling, device: Device) -> bool:
    """Whether one job for all the query heads of a key head would fill at most half the GPU."""
    batch, key_heads, keys = step["key"].shape[:3]
    jobs = batch * key_heads * ceil_div(keys, tiling.own)
    return bool(
        1 < step["query"].shape[1] // key_heads <= _LARGEST_SUMMED_GROUP
        and 2 * jobs <= device.multiprocessors
    )


def _plan_sum(terms: Tensor, total: Tensor, device: Device) -> list[Launch]:
    members = list(terms.unflatten(1, (total.shape[1], -1)).unbind(2))
    adding = Expression.building(lambda *x: reduce(add, x), len(members)).serialised()
    arguments = ops.map_expression.bind(adding, members, total.dtype, [0, 1, 2, 3])
    launches = table.plan(Step(ops.map_expression, arguments, total), device, "own")
    return [replace(launch, auxiliary=True) for launch in launches]


def _query_terms(step: Step, incoming: Tensor, tile: int, launches: list[Launch]) -> Tensor:
    batch, heads, queries, width = incoming.shape
    padded = ceil_div(queries, tile) * tile
    supported(batch * heads * padded < 2**31, "there are too many queries")
    pairs = incoming.new_empty(batch, heads, padded, _TERM_BYTES, dtype=torch.uint8)
    constants: dict[str, Constant] = {
        "T": incoming.dtype,
        "Result": step["result"].dtype,
        "VALUE_WIDTH": width,
        "VECTOR": widest_vector([incoming, step["result"]]),
        "NAN_IF_EMPTY": step["nan_if_empty"],
        "THREADS": 256,
    }
    params = {
        "result": heads_of(step["result"]),
        "incoming": heads_of(incoming),
        "log_sum_exp": heads_of(step["log_sum_exp"]),
        "sums": heads_of(step.results[3][..., None]),
        "pairs": pairs,
        "heads": heads,
        "queries": queries,
        "padded_queries": padded,
    }
    launches.append(
        Launch(
            "portable/query_terms",
            constants,
            params,
            batch * heads * padded // 32,
            256,
            auxiliary=True,
        )
    )
    return pairs


def _plan_hopper(
    sides: Sequence[Sequence[Tensor]],
    constants: dict[str, Constant],
    problem: dict[str, Any],
    tiling: Tiling,
    device: Device,
) -> Launch:
    (own, other), of_keys = sides, bool(constants["OF_KEYS"])
    row = sum(map(flash.row_bytes, own))
    head_bytes, group = other[0].shape[2] * row, problem["group"]
    job_bytes, sharers = (head_bytes * group, 1) if of_keys else (head_bytes, group)
    job_bytes = head_bytes if constants["BY_QUERY_HEAD"] else job_bytes
    jobs = flash.jobs_of(problem["of_own"]["data"], tiling.own, job_bytes, sharers, device)
    params = {
        "own": {name: TensorMap(x, tiling.own) for name, x in zip(_SIDE, own, strict=True)},
        "other": {name: TensorMap(x, tiling.other) for name, x in zip(_SIDE, other, strict=True)},
        "problem": problem,
        "jobs": jobs,
    }
    return Launch(
        "hopper/attention_gradients",
        constants
        | {"OWN_STAGES": tiling.own_stages, "STAGES": _stages(tiling, row, of_keys, device)},
        params,
        blocks=jobs["blocks"],
        threads=2 * tiling.own + 128,
        shared_bytes=device.architecture.most_shared_bytes,
    )


def _plan_portable(
    sides: Sequence[Sequence[Tensor]],
    constants: dict[str, Constant],
    problem: dict[str, Any],
    tiling: Tiling,
    device: Device,
) -> Launch:
    own, other = (dict(zip(_SIDE, map(heads_of, side), strict=True)) for side in sides)
    first = sides[0][0]
    constants = constants | flash.staging_constants([*sides[0], *sides[1]], tiling.own, device)
    blocks = math.prod(first.shape[:2]) * ceil_div(first.shape[2], tiling.own)
    params = {"own": own, "other": other, "problem": problem}
    return Launch("portable/attention_gradients", constants, params, blocks, 2 * tiling.own)


def _plan_ampere(
    sides: Sequence[Sequence[Tensor]],
    constants: dict[str, Constant],
    problem: dict[str, Any],
    tiling: Tiling,
    device: Device,
) -> Launch:
    """Plan the mma.sync kernel, which has the portable kernel's parameters and grid."""
    own, launch = sides[0], _plan_portable(sides, constants, problem, tiling, device)
    room = (tiling.own + 2 * tiling.other) * sum(map(flash.mma_row_bytes, own))
    supported(
        room <= device.architecture.most_shared_bytes, "the tiles do not fit in shared memory"
    )
    widths = own[0].shape[3] + own[1].shape[3] * bool(constants["OF_KEYS"])
    accumulators = (widths + 3 * tiling.other) // 2
    constants = constants | flash.mma_constants(own[0], accumulators, device)
    return replace(
        launch, kernel="ampere/attention_gradients", constants=constants, shared_bytes=room
    )
