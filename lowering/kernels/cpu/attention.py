"""Plans for cpu/attention.h."""

import math
from typing import Any

import torch
from torch import Tensor

from fusedk.lowering import ops
from fusedk.lowering.kernels.attention.scores import hiding_score, mask_and_bias, score_params
from fusedk.lowering.kernels.cpu.operands import dtype_code, launch, row_of
from fusedk.lowering.kernels.records import Launch, Step, supported
from fusedk.lowering.kernels.table import Kernel, Stock, enter, on_cpus
from fusedk.lowering.ops.softmax_attention import needs_scores
from fusedk.lowering.runtime.platform import Device
from fusedk.lowering.shapes import ceil_div

_KEY_TILE = 128
_FEW_QUERIES = 16
_UNIT_ROWS = 144
# Keys are split until there are about this many units. The number of threads has no say, so
# results do not depend on it.
_ENOUGH_UNITS = 48


def _heads_of(x: Tensor | None) -> dict[str, Any]:
    strides = [0 if x is None or x.shape[axis] == 1 else x.stride(axis) for axis in range(3)]
    return {"first": row_of(x), "strides": strides}


def _score_params(step: Step) -> dict[str, Any]:
    dtype, (mask, bias) = step["query"].dtype, mask_and_bias(step)
    rounds = step["round_scores"] and bias is not None and bias.dtype == dtype
    return score_params(step) | {
        "mask": _heads_of(mask),
        "bias": _heads_of(bias),
        "hidden": hiding_score(dtype),
        "causal": step["causal"],
        "low_rounding": dtype_code(dtype if rounds else torch.float32),
    }


def plan_attention(step: Step, device: Device) -> list[Launch]:
    query, key, value = (step[name] for name in ("query", "key", "value"))
    batch, heads, queries, key_width = query.shape
    key_heads, keys, value_width = value.shape[1:]
    supported(keys and step.result.numel(), "its tensors are empty")
    supported(all(row_of(x)["step"] == 1 for x in (key, value)), "the keys or values are strided")
    group = heads // key_heads
    unit_queries = min(queries, ceil_div(_UNIT_ROWS, group))
    blocks = batch * key_heads * ceil_div(queries, unit_queries)
    # A split must be long enough to outweigh the merging of its rows.
    longest = ceil_div(keys, max(_ENOUGH_UNITS // blocks, 1))
    split_keys = ceil_div(max(longest, 8 * unit_queries * group), _KEY_TILE) * _KEY_TILE
    splits = ceil_div(keys, split_keys)
    partials = None
    if splits > 1:
        size = math.prod(query.shape[:3]) * splits * (2 + value_width)
        partials = query.new_empty(size, dtype=torch.float32)

    tensors = (query, key, value, step.result)
    params = {
        "heads": list(map(_heads_of, tensors)),
        "sinks": row_of(step["sinks"]),
        "scores": _score_params(step),
        "sizes": [key_heads, group, queries, keys, key_width, value_width],
        "unit_queries": unit_queries,
        "splits": splits,
        "split_keys": split_keys,
        "nan_if_empty": step["nan_if_empty"],
        "partials": partials,
    }
    launches = [launch("attention", params, blocks * splits)]
    if splits > 1:
        launches.append(launch("merge_attention", params, batch * key_heads * queries))
    return launches


def _stock_cost(step: Step, device: Device) -> float:
    query, plain = step["query"], not needs_scores(step.arguments)
    on_amx = device.architecture.tensor_cores and query.dtype == torch.bfloat16 and plain
    supported(on_amx and query.shape[2] > _FEW_QUERIES, "torch's attention does not use AMX")
    return device.architecture.costs.best


_STOCK = Stock("torch's attention uses AMX", _stock_cost, on_cpus)
enter([ops.attention], Kernel(plan_attention, runs_on=on_cpus, anchors=True), _STOCK)
