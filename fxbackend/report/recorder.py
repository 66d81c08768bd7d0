"""The fusedk backend without Inductor's code, keeping what a report needs."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from torch import fx

from fusedk.lowering.checks import expect
from fusedk.lowering.graph.nodes import graphs_in, tensors_in, value_of
from fusedk.lowering.graph.sites import name_modules
from fusedk.lowering.ops.definition import OPS
from fusedk.lowering.passes import lower
from fusedk.lowering.runtime.platform import Device, Unsupported, runtime_for
from fusedk.lowering.runtime.targets import (
    GPUS,
    description_of,
    planning_for,
    platform_named,
    platform_of,
)
from fusedk.lowering.torch_internals import (
    frame_owner,
    is_traceable_wrapper_subclass,
    without_innermost_mode,
)
from fusedk.lowering.training import FORMULAS
from fusedk.options import Options
from fusedk.remarks import remark
from fusedk.report import Report
from fusedk.report.costs import Meter
from fusedk.report.launches import Count, Planner, Tally
from fusedk.report.lists import cuts_in, listed_launches
from fusedk.report.module_paths import expand_and_name_repeats, module_paths
from fusedk.report.operations import Operation, note_late_sites, operations_in
from fusedk.report.summary import Findings, Graph, summarise
from fusedk.verification import Verdict, Verifier

_WITH_GRADIENTS = {x for formula in FORMULAS.values() for x in formula.with_policy.values()}


class Recorder:
    """`target` is the platform or the card to plan for, if not the tensors' own device."""

    def __init__(
        self, fn: object, options: Options, target: str | None, verdict: Verdict | None
    ) -> None:
        from fusedk import backend  # It wraps Dynamo's DDPOptimizer, which `import fusedk` may not.

        self._backend = backend
        self._paths = module_paths(fn)
        self._options, self._target, self._verdict = options, target, verdict
        self._platform = target and platform_named(target)
        self._planner = Planner(target)
        self._graphs: list[Graph] = []
        self._platforms: list[str] = []
        self._devices: list[Device] = []
        self._direct = Count()
        self.outside_graphs = Meter(lambda *call: self._direct.add(self._planner.count_call(*call)))

    def __call__(self, module: fx.GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
        platforms = {platform_of(x.device) for x in _tensors_of(module)}
        for body in graphs_in(module):
            name_modules(body.graph, self._paths, frame_owner())
        expand_and_name_repeats(module)
        verifier = self._verifier(module, platforms)
        sites, exemption = self._backend.find_sites(module, self._options)
        operations = operations_in(module)
        graph = Graph(sites, list(operations.values()), exemption.to_dict() if exemption else None)
        if verifier:
            verifier.prepare(module, self._options.kernels)
        graph.sites += lower(module, self._options.kernels, self._options.disable, self._target)
        note_late_sites(operations)
        device = self._device_of(module)
        reaches_inductor = self._options.remainder != "aten" and (
            exemption is None or exemption.has_inductor
        )
        forward = None
        if device and reaches_inductor and _trains_ops(module):
            forward = self._counted_in_training(graph, module, inputs, device)
        if forward is None:
            graph.cuts, graph.listed = cuts_in(module.graph), listed_launches(module.graph)
            forward = Tally(self._planner, graph.forward).around(module.forward)
        # Dynamo may abandon a compilation and start again, so only a finished one is counted.
        self._graphs.append(graph)
        self._platforms += sorted(platforms)
        self._devices += [device] if device else []
        forward = partial(verifier.run, forward) if verifier else forward

        def run(*args: Any) -> Any:
            graph.runs += 1
            with without_innermost_mode():  # The meter is for what runs outside graphs.
                return forward(*args)

        return run

    def _counted_in_training(
        self, graph: Graph, module: fx.GraphModule, inputs: Sequence[Any], device: Device
    ) -> Callable[..., Any] | None:
        """Ops that need a gradient are joined only after autograd has written both passes."""
        from fusedk.handover.rehearsal import rehearse  # Importing Inductor takes seconds.

        with planning_for(device):
            try:
                forward, backward = rehearse(module, inputs, self._options)
            except Exception as error:  # Torch may refuse the tensors that stand in for a GPU's.
                cause = f"{type(error).__name__}: {str(error).strip()}".partition("\n")[0]
                remark(
                    f"a graph's ops are counted singly, as its gradient failed to trace: {cause}"
                )
                return None
            graph.cuts, graph.listed = cuts_in(forward.graph), listed_launches(forward.graph)
        each_forward = self._planner.count_graph(forward)
        each_backward = self._planner.count_graph(backward) if backward else Count()
        graph.backward = in_backward = Count()

        def run(*args: Any) -> Any:
            graph.forward.add(each_forward)
            in_backward.add(each_backward)
            return module.forward(*args)

        return run

    def _device_of(self, module: fx.GraphModule) -> Device | None:
        places = sorted({x.device for x in _tensors_of(module)}, key=lambda x: x.type == "cpu")
        try:
            if self._target:
                return description_of(self._target)
            return runtime_for(places[0]).device if places else None
        except Unsupported:
            return None

    def _verifier(self, module: fx.GraphModule, platforms: set[str]) -> Verifier | None:
        if self._verdict is None:
            return None
        expect("meta" not in platforms, "verify needs tensors that have values")
        values = _tensors_of(module)
        wrappers = [type(x).__name__ for x in values if is_traceable_wrapper_subclass(x)]
        expect(not wrappers, f"verify needs plain tensors, and one is a {''.join(wrappers[:1])}")
        expect(
            self._platform in (None, *platforms) or not platforms,
            f"verify runs the kernels of {self._platform}, so the tensors must be there",
        )
        return Verifier(module, self._verdict, self._options.precision == "fp8")

    def report(self, breaks: list[dict[str, Any]], remarks: list[str]) -> Report:
        architectures = (x.under(self._options.kernels).architecture for x in self._devices)
        findings = Findings(
            self._platform or next((name for name in self._platforms if name != "cpu"), "cpu"),
            self._options.disable,
            self._options.precision,
            self._graphs,
            breaks,
            [Operation(name, cost=cost) for name, cost in self.outside_graphs.calls],
            self._verdict.to_dict() if self._verdict else None,
            remarks,
            self._target if self._target in GPUS else None,
            self._direct,
            all(architecture.measured for architecture in architectures),
        )
        operations = [op for graph in self._graphs for op in graph.operations]
        return Report(summarise(findings), operations)


def _tensors_of(module: fx.GraphModule) -> list[Any]:
    return tensors_in(value_of(list(module.graph.nodes)))


def _trains_ops(module: fx.GraphModule) -> bool:
    calls = (node.target for body in graphs_in(module) for node in body.graph.nodes)
    outputs = tensors_in(value_of(module.graph.output_node().args))
    has_ops = any(target in OPS or target in _WITH_GRADIENTS for target in calls)
    return has_ops and any(x.grad_fn for x in outputs)
