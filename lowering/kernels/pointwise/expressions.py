"""Plans for the expression ops, on the elementwise and reduction templates."""

import math

from torch import Tensor

from fusedk.lowering import ops
from fusedk.lowering.checks import FLOATS
from fusedk.lowering.expression.ir import Expression
from fusedk.lowering.kernels.epilogue import Epilogue
from fusedk.lowering.kernels.records import Launch, Step, supported
from fusedk.lowering.kernels.table import Kernel, enter
from fusedk.lowering.kernels.templates.elementwise import elementwise_templates
from fusedk.lowering.kernels.templates.operands import TemplateProblem, template_function
from fusedk.lowering.kernels.templates.reduction import Reduction, reduction_template
from fusedk.lowering.ops.expressions import common_shape
from fusedk.lowering.runtime.platform import Device

_REDUCTIONS: dict[str, Reduction] = {"sum": "sum", "mean": "sum", "amax": "max", "amin": "min"}


def is_pointwise(step: Step) -> bool:
    return step.op is ops.map_expression or (step.op is ops.add and step.result.dtype in FLOATS)


def expression_of(step: Step) -> tuple[Expression, list[Tensor]]:
    """The expression of a pointwise step or a reduction's terms, and its operands in one shape."""
    if step.op is ops.add:
        return Epilogue.adding(step["y"], step.result.dtype).expression, [step["x"], step["y"]]
    shape = common_shape(step["operands"])
    return Expression.parse(step["expression"]), [x.expand(shape) for x in step["operands"]]


def plan_map(step: Step, device: Device) -> list[Launch]:
    expression, operands = expression_of(step)
    problem = TemplateProblem(template_function(expression), operands, (), step.result)
    return elementwise_templates(problem)[0].plan(device)


def plan_reduce(step: Step, device: Device) -> list[Launch]:
    expression, operands = expression_of(step)
    terms = math.prod(operands[0].shape[dim] for dim in step["dims"])
    supported(terms, "its tensors are empty")
    problem = TemplateProblem(template_function(expression), operands, (), step.result)
    if step["reduction"] == "mean":  # The factor is no constant, so one kernel serves all sizes.
        share = Expression.building(lambda *x: expression(*x[:-1]) * x[-1], len(operands) + 1)
        names = [*(f"tensors[{index}]" for index in range(len(operands))), "numbers[0]"]
        problem = TemplateProblem(
            template_function(share, names), operands, [1 / terms], step.result
        )
    return reduction_template(problem, _REDUCTIONS[step["reduction"]], step["dims"]).plan(device)


enter([ops.map_expression], Kernel(plan_map, stores_anywhere=True))
enter([ops.reduce_expression], Kernel(plan_reduce))
