"""What all attention kernels are told: portable/attention/scores.h and partial.h."""

import math
from typing import Any

import torch
from torch import Tensor

from fusedk.lowering.codegen.source import Constant
from fusedk.lowering.kernels.layouts import VECTOR_BYTES, is_vectorised, strided
from fusedk.lowering.kernels.records import Step, supported

_WIDEST = 256


def heads_of(x: Tensor | None) -> dict[str, Any]:
    return strided(x, ("batch_stride", "head_stride", "token_stride", "step"))


def has_aligned_heads(step: Step) -> bool:
    vector = VECTOR_BYTES // step["query"].element_size()
    return all(is_vectorised(step[name], vector) for name in ("query", "key", "value"))


def mask_and_bias(step: Step) -> tuple[Tensor | None, Tensor | None]:
    """Each with the shape of the scores."""
    shape = (*step["query"].shape[:3], step["key"].shape[2])
    mask, bias = (None if x is None else x.expand(shape) for x in (step["mask"], step["bias"]))
    return mask, bias


def score_constants(step: Step) -> dict[str, Constant]:
    return {
        "T": step["query"].dtype,
        "Bias": torch.float32 if step["bias"] is None else step["bias"].dtype,
        "MASKED": step["mask"] is not None,
        "BIASED": step["bias"] is not None,
        "CAUSAL": step["causal"],
        "CAPPED": step["soft_cap"] is not None,
        "ROUND_SCORES": step["round_scores"],
    }


def kind_of(step: Step) -> dict[str, Any]:
    """What decides the speed of attention, besides the numbers of heads, queries and keys."""
    query, key, value = (step[name] for name in ("query", "key", "value"))
    return {
        "operands": query.dtype,
        "widths": f"{key.shape[3]} and {value.shape[3]}",
        "group": query.shape[1] // key.shape[1],
        "causal": bool(step["causal"]),
        "masked": step["mask"] is not None,
        "biased": step["bias"] is not None,
        "capped": step["soft_cap"] is not None,
    }


def sizes_of(step: Step) -> dict[str, int]:
    batch, heads, queries, _ = step["query"].shape
    return {"heads": batch * heads, "queries": queries, "keys": step["key"].shape[2]}


def score_params(step: Step) -> dict[str, Any]:
    mask, bias = mask_and_bias(step)
    scale, fill = step["scale"], step["masked_score"]
    return {
        "mask": heads_of(mask),
        "bias": heads_of(bias),
        "scale": step["query"].shape[3] ** -0.5 if scale is None else float(scale),
        "cap": float(step["soft_cap"] or 0),
        "masked_score": -math.inf if fill is None else float(fill),
    }


def result_constants(step: Step) -> dict[str, Constant]:
    return {
        "T": step["query"].dtype,
        "Sink": step["query" if step["sinks"] is None else "sinks"].dtype,
        "NAN_IF_EMPTY": step["nan_if_empty"],
        "VALUE_WIDTH": step["value"].shape[3],
    }


def output_params(step: Step) -> dict[str, Any]:
    sinks = step["sinks"]
    stride = 0 if sinks is None else sinks.stride(0)
    return {"y": heads_of(step.results[0]), "sinks": sinks, "sink_stride": stride}


def check_sizes(step: Step) -> None:
    heads, queries, key_width = step["query"].shape[1:]
    keys, value_width = step["value"].shape[2:]
    supported(max(key_width, value_width) <= _WIDEST, f"heads are over {_WIDEST} wide")
    supported(keys > 0 and max(keys, heads * queries) < 2**30, "there are no keys, or too many")
    supported(step.results[0].numel(), "its tensors are empty")
