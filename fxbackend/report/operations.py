"""A rewritten graph as a report sees it: the operations that do work, without views or sizes."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, fx, nn

from fusedk.lowering.graph.effects import writes
from fusedk.lowering.graph.nodes import (
    graphs_in,
    is_view,
    named_arguments,
    storages,
    tensors_in,
    value_of,
)
from fusedk.lowering.graph.sites import Site, fused_sites, module_of, name_of, sites_at, source_of
from fusedk.lowering.ops.definition import OPS
from fusedk.lowering.torch_internals import (
    HigherOrderOperator,
    OpOverload,
    schema_of,
    tree_map_only,
)
from fusedk.report.costs import Cost, cost_of_call

# The arguments of fusedk's ops that stand for a neighbour which the op has absorbed.
_ABSORBED = ("bias", "activation", "residual", "mask", "causal", "soft_cap", "sinks")


@dataclass(eq=False)
class Operation:
    name: str
    module: str | None = None
    source: str | None = None
    cost: Cost = field(default_factory=Cost)
    shape: str = ""
    is_input: bool = False
    is_fused: bool = False
    is_uncompiled: bool = False
    absorbed: list[str] = field(default_factory=list)
    sites: list[Site] = field(default_factory=list)
    operands: list["Operation"] = field(default_factory=list)

    @property
    def kernel(self) -> str | None:
        return next((site.kernel for site in self.sites if site.kernel), None)

    @property
    def misses(self) -> list[Site]:
        return [site for site in self.sites if site.op is None]


def operations_in(module: fx.GraphModule) -> dict[fx.Node, Operation]:
    found: dict[fx.Node, Operation] = {}
    costs: dict[str, Cost] = {}
    makers: dict[fx.Node, list[Operation]] = {}
    writers: dict[int, Operation] = {}  # By storage. No edge of the graph leads from a write.

    def origins(node: fx.Node) -> list[Operation]:
        written = [writers[storage] for storage in storages([node]) if storage in writers]
        return written or makers[node]

    runs = runs_of_bodies(module)
    for node in (node for body in graphs_in(module) for node in body.graph.nodes):
        operands = list(dict.fromkeys(op for n in node.all_input_nodes for op in origins(n)))
        makers[node] = operands
        if node.op == "placeholder" and _is_activation(value_of(node)):
            name = node.name.removeprefix("l_").removeprefix("kwargs_").strip("_")
            makers[node] = [Operation(name, shape=_shape(node), is_input=True)]
        elif does_work(node):
            found[node] = _operation(node, operands, _cost(node, costs).times(runs[node.graph]))
            makers[node] = [found[node]]
            if isinstance(node.target, OpOverload):
                writers |= dict.fromkeys(writes(node), found[node])
        elif not tensors_in(value_of(node)):
            makers[node] = []
    return found


def runs_of_bodies(module: fx.GraphModule) -> Counter[fx.Graph]:
    """How often a forward pass is taken to run each graph: once for each call that names it."""
    runs = Counter([module.graph])
    for node in module.graph.nodes:
        if isinstance(node.target, HigherOrderOperator):
            names = [x.target for x in node.all_input_nodes if x.op == "get_attr"]
            if node.target.name() == "autograd_function_apply":
                del names[1:2]  # Its backward pass.
            for body in (attrgetter(str(name))(module) for name in names):
                runs += runs_of_bodies(body) if isinstance(body, fx.GraphModule) else Counter()
    return runs


def note_late_sites(operations: Mapping[fx.Node, Operation]) -> None:
    """Call it after lowering, which takes over some stock nodes."""
    for node, operation in operations.items():
        if late := [site for site in fused_sites(node) if site not in operation.sites]:
            operation.sites += late
            operation.is_fused = True


def _is_activation(value: Any) -> bool:
    return isinstance(value, Tensor) and not isinstance(value, nn.Parameter)


def does_work(node: fx.Node) -> bool:
    if sites_at(node) or node.target in OPS or isinstance(node.target, HigherOrderOperator):
        return True
    if isinstance(node.target, OpOverload) and schema_of(node.target).is_mutable:
        return True
    is_item = name_of(node) == "getitem" and not isinstance(value_of(node.args[0]), Tensor)
    gives_tensors = bool(tensors_in(value_of(node)))
    return node.op.startswith("call") and gives_tensors and not is_item and not is_view(node)


def _operation(node: fx.Node, operands: list[Operation], cost: Cost) -> Operation:
    op = OPS.get(node.target)
    arguments = named_arguments(node) if op else {}
    return Operation(
        op.name if op else name_of(node),
        module_of(node),
        source_of(node),
        cost,
        _shape(node),
        is_fused=op is not None,
        absorbed=[
            arguments[name] if isinstance(arguments[name], str) else name
            for name in _ABSORBED
            if arguments.get(name)
        ],
        sites=sites_at(node),
        operands=operands,
    )


def _shape(node: fx.Node) -> str:
    return " ".join(str(list(x.shape)) for x in tensors_in(value_of(node))[:1])


def _cost(node: fx.Node, known: dict[str, Cost]) -> Cost:
    """Layers repeat, so most calls are `known`."""
    arguments = fx.map_arg((node.args, node.kwargs), value_of)
    if not tensors_in(arguments):
        return Cost()
    key = repr((node.target, tree_map_only(Tensor, _layout, arguments)))
    if key not in known:
        known[key] = cost_of_call(node.target, *arguments)
    return known[key]


def _layout(x: Tensor) -> tuple[Any, ...]:
    is_strided = x.layout == torch.strided and not x.is_nested
    return (x.shape, x.stride(), x.dtype) if is_strided else (id(x),)
