"""Describing scores and results to attention kernels: portable/attention/scores.h and partial.h."""

import math
from typing import Any

import torch
from torch import Tensor

from fusedk.lowering import ops
from fusedk.lowering.codegen.source import Constant, Template
from fusedk.lowering.expression.cpp import as_cpp
from fusedk.lowering.expression.ir import Expression, term
from fusedk.lowering.kernels.epilogue_params import MOST_INPUTS, is_packed
from fusedk.lowering.kernels.layouts import VECTOR_BYTES, is_vectorised, strided
from fusedk.lowering.kernels.records import Step, supported
from fusedk.lowering.ops.dropout import threshold_of

_WIDEST = 256
_NO_EXPRESSION = Expression.of(term(0), 0)


def heads_of(x: Tensor | None) -> dict[str, Any]:
    return strided(x, ("batch_stride", "head_stride", "token_stride", "step"))


def has_aligned_heads(step: Step) -> bool:
    vector = VECTOR_BYTES // step["query"].element_size()
    return all(is_vectorised(step[name], vector) for name in ("query", "key", "value"))


def widest_head(step: Step) -> int:
    return int(max(step[name].shape[3] for name in ("key", "value")))


def _like_scores(x: Tensor, step: Step) -> Tensor:
    return x.expand(*step["query"].shape[:3], step["key"].shape[2])


def mask_and_bias(step: Step) -> tuple[Tensor | None, Tensor | None]:
    """The mask and the bias, each with the shape of the scores. A computed bias is None."""
    given = step["mask"], step.arguments.get("bias")
    mask, bias = (None if x is None else _like_scores(x, step) for x in given)
    return mask, bias


def computes_bias(step: Step) -> bool:
    return step.op is ops.attention_with_expression


def is_biased(step: Step) -> bool:
    return computes_bias(step) or step["bias"] is not None


def drops(step: Step) -> bool:
    return bool(step.arguments.get("dropout_p"))


def dropout_params(step: Step) -> dict[str, Any]:
    seeds, rate = step.arguments.get("seeds"), step.arguments.get("dropout_p", 0.0)
    batch, head = (0, 0) if seeds is None else seeds.stride()
    params = {"seeds": seeds, "batch_stride": batch, "head_stride": head}
    return params | {"threshold": threshold_of(rate) << 16, "gain": 1 / (1 - rate)}


def dense_bias(step: Step) -> Tensor | None:
    """The stored bias, if it has an element for each pair of a query and a key."""
    _, bias = mask_and_bias(step)
    return bias if bias is not None and _varies(bias, 2) and _varies(bias, 3) else None


def _expression_inputs(step: Step) -> list[Tensor]:
    return [_like_scores(x, step) for x in step["operands"]] if computes_bias(step) else []


def score_tensors(step: Step) -> list[Tensor]:
    """All tensors that are read for the mask and the bias, with the shape of the scores."""
    return [x for x in (*mask_and_bias(step), *_expression_inputs(step)) if x is not None]


def _varies(x: Tensor, axis: int) -> bool:
    return x.shape[axis] > 1 and x.stride(axis) != 0


def inputs_by_key(step: Step) -> int:
    """How many inputs of a computed bias vary along the keys."""
    return sum(_varies(x, 3) for x in _expression_inputs(step))


def _input_kind(x: Tensor) -> Template:
    by_query, by_key = _varies(x, 2), _varies(x, 3)
    return Template("Input", (x.dtype, int(by_query), by_key, by_key and is_packed(x, 2)))


def _bias_constants(step: Step) -> dict[str, Constant]:
    """The constants of portable/attention/bias.h."""
    if computes_bias(step):
        dtype, expression = step["bias_dtype"], Expression.parse(step["expression"])
    else:
        dtype, expression = (
            torch.float32 if step["bias"] is None else step["bias"].dtype,
            _NO_EXPRESSION,
        )
    supported(expression.arity <= MOST_INPUTS, f"the bias comes from over {MOST_INPUTS} tensors")
    inputs = _expression_inputs(step)
    stepped = [mask_and_bias(step)[1], *(x for x in inputs if _varies(x, 3))]
    names = tuple(f"inputs[{index}]" for index in range(expression.arity))
    return {
        "Bias": dtype,
        "COMPUTED": computes_bias(step),
        "BiasInputs": Template("InputList", tuple(map(_input_kind, inputs))),
        "UNIT_STEPS": all(x.stride(3) == 1 for x in stepped if x is not None),
        "bias_of": as_cpp(expression, "const float* inputs", names),
    }


def score_constants(step: Step) -> dict[str, Constant]:
    return {
        "T": step["query"].dtype,
        **_bias_constants(step),
        "MASKED": step["mask"] is not None,
        "BIASED": is_biased(step),
        "CAUSAL": step["causal"],
        "CAPPED": step["soft_cap"] is not None,
        "ROUND_SCORES": step["round_scores"],
        "DROPS": drops(step),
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
        "biased": is_biased(step),
        **({"computed bias": True} if computes_bias(step) else {}),
        "capped": step["soft_cap"] is not None,
        "dropout": drops(step),
    }


def sizes_of(step: Step) -> dict[str, int]:
    batch, heads, queries, _ = step["query"].shape
    return {"heads": batch * heads, "queries": queries, "keys": step["key"].shape[2]}


def score_params(step: Step) -> dict[str, Any]:
    mask, bias = mask_and_bias(step)
    inputs = list(map(heads_of, _expression_inputs(step)))
    scale, fill = step["scale"], step["masked_score"]
    return {
        "mask": heads_of(mask),
        "bias": {"tensors": inputs} if inputs else heads_of(bias),
        "scale": step["query"].shape[3] ** -0.5 if scale is None else float(scale),
        "cap": float(step["soft_cap"] or 0),
        "masked_score": -math.inf if fill is None else float(fill),
    }


def hiding_score(dtype: torch.dtype) -> float:
    """The highest masked score that counts as hiding its key from the softmax."""
    return -6e4 if dtype == torch.float16 else -1e9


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
