"""Plans for the expression ops, on the elementwise and reduction templates."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache, partial

import torch
from torch import Tensor

from fusedk.lowering import ops
from fusedk.lowering.codegen.expression import scaled, trace
from fusedk.lowering.codegen.source import Expression
from fusedk.lowering.kernels.records import Launch, Step, supported
from fusedk.lowering.kernels.table import Kernel, enter
from fusedk.lowering.kernels.templates.elementwise import elementwise_templates
from fusedk.lowering.kernels.templates.operands import Problem
from fusedk.lowering.kernels.templates.reduction import Reduction, reduction_template
from fusedk.lowering.ops.expressions import common_shape, evaluate
from fusedk.lowering.runtime.platform import Device

_REDUCTIONS: dict[str, Reduction] = {"sum": "sum", "mean": "sum", "amax": "max", "amin": "min"}
# All that type promotion knows of a tensor: its dtype, and whether it has axes.
Kinds = tuple[tuple[torch.dtype, bool], ...]


def plan_map(step: Step, device: Device) -> list[Launch]:
    return elementwise_templates(_problem(step))[0].plan(device)


def plan_reduce(step: Step, device: Device) -> list[Launch]:
    problem = _problem(step)
    terms = math.prod(problem.inputs[0].shape[dim] for dim in step["dims"])
    supported(terms, "its tensors are empty")
    if step["reduction"] == "mean":
        problem = replace(problem, expression=scaled(problem.expression), numbers=[1 / terms])
    return reduction_template(problem, _REDUCTIONS[step["reduction"]], step["dims"]).plan(device)


def kinds_of(operands: Sequence[Tensor]) -> Kinds:
    return tuple((x.dtype, x.ndim > 0) for x in operands)


@lru_cache(1024)
def expression_of(formula: str, kinds: Kinds) -> tuple[Expression, torch.dtype]:
    """The formula as C++, and the dtype that it gives."""
    examples = [torch.ones([1] * axes, dtype=dtype, device="cpu") for dtype, axes in kinds]
    names = [f"tensors[{index}]" for index in range(len(kinds))]
    return trace(partial(evaluate, formula), examples, names)


def _problem(step: Step) -> Problem:
    operands = step["operands"]
    shape = common_shape(operands)
    expression, _ = expression_of(step["formula"], kinds_of(operands))
    return Problem(expression, [x.expand(shape) for x in operands], (), step.result)


enter([ops.map_expression], Kernel(plan_map))
enter([ops.reduce_expression], Kernel(plan_reduce))
