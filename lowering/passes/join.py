"""Replacing each region of ops with one call of `fusedk::run`."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import fx

from fusedk.lowering.graph.effects import erase_unused
from fusedk.lowering.graph.nodes import VALUE, aten, is_tensor, is_view, storages, value_of
from fusedk.lowering.graph.sites import fused_sites, module_of, name_of, source_of
from fusedk.lowering.graph.sizes import Inexpressible, Sizes
from fusedk.lowering.kernels.records import Launch, Step, main_kernel
from fusedk.lowering.ops.definition import OPS
from fusedk.lowering.ops.policy import Policy
from fusedk.lowering.passes.op_nodes import device_of, dissolve, in_example, is_result, note_site
from fusedk.lowering.passes.precompile import note_launches
from fusedk.lowering.passes.regions import Region, pays, tokens_vary
from fusedk.lowering.passes.select import ALONE
from fusedk.lowering.regions.dispatch import RUN
from fusedk.lowering.regions.program import Instruction, Program, Value
from fusedk.lowering.runtime.platform import Unsupported
from fusedk.lowering.torch_internals import is_erased

# What a launch list's node notes for the report.
LISTED = "fusedk_listed"  # For each launch its kernel, its ops, and the module of the last.
CAUSE = "fusedk_cause"  # The op, module, source and reason of the cut before it.


def join(graph: fx.Graph, regions: Sequence[Region], policy: Policy) -> None:
    """Join the regions that pay, and dissolve the others."""
    paying = [region for region in regions if pays(region, policy)]
    for node in (node for region in regions if region not in paying for node in region.ops):
        dissolve(node, ALONE)
    join_all(graph, paying, policy)


def join_all(graph: fx.Graph, regions: Sequence[Region], policy: Policy) -> None:
    sizes = Sizes(graph)
    for region in regions:
        try:
            _replace(region, policy, sizes)
        except (Inexpressible, Unsupported):
            continue  # A size depends on the data. The ops run one by one.


def _replace(region: Region, policy: Policy, sizes: Sizes) -> None:
    last = region.ops[-1]
    graph = last.graph
    body, inputs = _body_and_inputs(region.ops)
    tensors = [node for node in inputs if is_tensor(node)]
    writes = [node for node in tensors if storages([node]) & region.written]
    reads = [node for node in tensors if not storages([node]) & region.written]
    numbers = [node for node in inputs if not is_tensor(node)]
    wanted = _wanted_outside(region)
    firsts = [nodes[0] for nodes in wanted.values()]

    values = {node: Value(i) for i, node in enumerate([*reads, *writes, *numbers, *body])}
    calls = [Instruction.of(node, values) for node in body]
    places = [(values[op].index, item) for op, item in wanted]
    program = Program(calls, places, policy, tokens_vary(region))
    examples = (
        [in_example(value_of(n)) for n in nodes] for nodes in (reads + writes, numbers, firsts)
    )
    steps, launches = program.plan(*examples, device_of(last))  # type: ignore[call-arg, arg-type]

    with graph.inserting_before(last):
        outputs = [_allocation(node, sizes) for node in firsts]
        run = graph.call_function(RUN, (program.text(), reads, writes, numbers, outputs))
    note_launches(run, launches)
    modules = dict(zip(steps, map(module_of, region.ops), strict=True))
    run.meta[LISTED] = [
        (x.kernel, tuple(s.op.name for s in x.steps), modules.get(x.steps[-1].whole or x.steps[-1]))
        for x in launches
    ]
    reason, culprit = region.cause or (None, region.ops[0])
    run.meta[CAUSE] = name_of(culprit), module_of(culprit), source_of(culprit), reason
    if "custom" in last.meta:  # This names the stream.
        for node in (*outputs, run):
            node.meta["custom"] = last.meta["custom"]
    doing: dict[Step, list[Launch]] = {}
    for launch in launches:
        for step in launch.steps:
            doing.setdefault(step.whole or step, []).append(launch)
    for node, step in zip(region.ops, steps, strict=True):
        if step in doing:  # A concatenation may need no launch.
            used = {launch.kernel for launch in doing[step]}
            for site in fused_sites(node):
                if site.kernel not in used:
                    note_site(site, main_kernel(doing[step]))
    late = [node for node in region.waiting if node < last]
    for nodes, output in zip(wanted.values(), outputs, strict=True):
        for node in nodes:
            node.replace_all_uses_with(output)
    for node in sorted({*region.members, *body}, reverse=True):
        if not node.users and (node in region.members or is_view(node)):
            graph.erase_node(node)
    for node in reversed(late):
        if not is_erased(node):
            run.append(node)
    erase_unused(run.all_input_nodes)


def _body_and_inputs(ops: list[fx.Node]) -> tuple[list[fx.Node], list[fx.Node]]:
    """The ops with the views that lead to them, in order, and what those start from."""
    inside = {*ops, *(user for node in ops for user in node.users if is_result(user))}
    body: dict[fx.Node, None] = {}
    inputs: dict[fx.Node, None] = {}

    def visit(node: fx.Node) -> None:
        if node not in inside and not is_view(node):
            inputs[node] = None
        elif node not in body:
            for operand in node.all_input_nodes:
                visit(operand)
            body[node] = None

    for node in ops:
        visit(node)
    return list(body), list(inputs)


def _wanted_outside(region: Region) -> dict[tuple[fx.Node, Any], list[fx.Node]]:
    """The nodes that stand for each result which leaves the region, by op and place."""
    wanted: dict[tuple[fx.Node, Any], list[fx.Node]] = {}
    for op in region.ops:
        items = [(user.args[1], user) for user in op.users if is_result(user)]
        for item, node in items or [(0, op)]:
            if _is_used_outside(node, region):
                wanted.setdefault((op, item), []).append(node)
    return wanted


def _is_used_outside(node: fx.Node, region: Region) -> bool:
    return any(
        user.target not in OPS and _is_used_outside(user, region)
        if user in region.members
        else True
        for user in node.users
    )


def _allocation(node: fx.Node, sizes: Sizes) -> fx.Node:
    value: torch.Tensor = value_of(node)
    options: dict[str, Any] = {"dtype": value.dtype, "device": value.device}
    if not value.ndim:  # Inductor would fill an empty scalar, with a kernel.
        return _scalar(node.graph, value, options)
    layout = tuple([sizes.node_for(n) for n in part] for part in (value.shape, value.stride()))
    empty = node.graph.call_function(aten.empty_strided.default, layout, options)
    empty.meta[VALUE] = value
    return empty


def _scalar(graph: fx.Graph, value: torch.Tensor, options: dict[str, Any]) -> fx.Node:
    empty = graph.call_function(aten.empty_strided.default, ([1], [1]), options)
    scalar = graph.call_function(aten.view.default, (empty, []))
    with value.fake_mode:  # type: ignore[attr-defined]
        empty.meta[VALUE], scalar.meta[VALUE] = value.view(1), value
    return scalar
