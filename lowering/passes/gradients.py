"""Whether an op that needs a gradient can have both of its passes on fusedk's kernels."""

from typing import Any

import torch
from torch import fx

from fusedk.lowering import ops
from fusedk.lowering.graph.nodes import VALUE, named_arguments, value_of
from fusedk.lowering.graph.sites import fused_sites, set_fused_sites
from fusedk.lowering.kernels.records import Launch, Step, supported
from fusedk.lowering.ops.definition import Op, results_in
from fusedk.lowering.ops.policy import Policy, weighs_stock
from fusedk.lowering.regions.planner import plan
from fusedk.lowering.runtime.platform import Device
from fusedk.lowering.training import FORMULAS, TAKEN_BY_AUTO
from fusedk.lowering.training.formula import FormulaCall


def plan_training(
    step: Step, wanted: list[str], device: Device, policy: Policy
) -> tuple[list[Launch], list[Launch]]:
    """The launches of the forward and the backward pass. Raises `Unsupported` if one has none."""
    supported(device.platform != "cpu", "on a CPU, gradients are left to Inductor")
    supported(step.op in FORMULAS, f"fusedk has no kernel for the gradient of {step.op.name}")
    supported(
        not weighs_stock(policy) or step.op in TAKEN_BY_AUTO,
        "Inductor is as fast where a gradient is needed",
    )
    formula = FORMULAS[step.op]
    formula.check(step.arguments)
    launches: list[Launch] = []

    def run(op: Op[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        arguments = op.bind(*args, **kwargs)
        part = Step(op, arguments, op.layout(arguments))
        launches.extend(plan([part], part.results, device, policy))
        return part.result

    call = FormulaCall(step.op, run, step.arguments, wanted)
    result, *kept = formula.forward(call)
    forward = launches.copy()
    incoming = tuple(map(torch.empty_like, results_in(result)))
    formula.backward(call, incoming if len(incoming) > 1 else incoming[0], *kept)
    return forward, launches[len(forward) :]


def split_mlp(node: fx.Node) -> fx.Node:
    """Turn a `gated_mlp` into its down projection, and return the gated pair put before it."""
    *of_pair, weight, bias, residual = named_arguments(node).values()
    with node.graph.inserting_before(node):
        pair = node.graph.call_function(ops.gated_linear.opaque, tuple(of_pair))
    with value_of(node).fake_mode:
        hidden = ops.gated_linear.layout(value_of(named_arguments(pair))).requires_grad_()
    sites = fused_sites(node)
    pair.meta = node.meta | {VALUE: hidden}
    set_fused_sites(pair, sites[:-1])
    set_fused_sites(node, sites[-1:])
    node.target, node.args, node.kwargs = (
        ops.linear.opaque,
        (pair, weight, bias, None, residual),
        {},
    )
    return pair
