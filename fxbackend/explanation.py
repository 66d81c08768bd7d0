"""`fusedk.explain`: compile once, and keep a record of what happened."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import fx

from fusedk.compiled_methods import compiles_itself
from fusedk.graph_breaks import graph_breaks
from fusedk.lowering.checks import expect, expect_choice
from fusedk.lowering.graph.nodes import graphs_in, tensors_in, value_of
from fusedk.lowering.graph.sites import name_modules
from fusedk.lowering.passes import lower
from fusedk.lowering.runtime.targets import GPUS, PLATFORMS, platform_named, platform_of
from fusedk.lowering.torch_internals import (
    frame_owner,
    is_traceable_wrapper_subclass,
    without_innermost_mode,
)
from fusedk.options import Options
from fusedk.remarks import collected_remarks
from fusedk.report import Report
from fusedk.report.costs import Meter
from fusedk.report.launches import count_launches, count_lists
from fusedk.report.lists import cuts_in, listed_launches
from fusedk.report.module_paths import module_paths
from fusedk.report.operations import Operation, note_late_sites, operations_in
from fusedk.report.summary import Findings, Graph, summarise
from fusedk.verification import Verdict, Verifier


def explain(fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Report:
    """Run `fn(*args, **kwargs)` once under fusedk, and report what was fused, what not, and why.

    Like `torch._dynamo.explain`, this clears what `torch.compile` holds in memory, so that every
    graph is seen. Functions compiled earlier still work, and compile again on their next call.
    """
    return explain_with()(fn, *args, **kwargs)


def explain_with(
    *,
    options: Mapping[str, Any] | None = None,
    device: str | None = None,
    verify: bool = False,
    gpu: str | None = None,
) -> Callable[..., Report]:
    """An `explain` with settings.

    `options` are the backend's. `device` is the platform whose kernels are reported, which need
    not be present, and `gpu` names one card. `verify` compares each site with eager PyTorch.
    """
    chosen = Options.parse(options or {})
    if device is not None:
        expect_choice("device", device, PLATFORMS)
    if gpu is not None:
        expect_choice("gpu", gpu, GPUS)
        expect(device in (None, platform_named(gpu)), f"the {gpu} is no {device} device")
        expect(not verify, "verify runs this machine's kernels, so it takes no gpu")

    def explain(fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Report:
        if not callable(fn):
            raise TypeError(f"explain needs a model or a function, not {type(fn).__name__}")
        fn = getattr(fn, "_orig_mod", fn)
        recorder = _Recorder(fn, chosen, gpu or device, Verdict() if verify else None)
        torch.compiler.reset()
        try:
            compiled = fn if compiles_itself(fn) else torch.compile(fn, backend=recorder)
            with (
                # Parts of the model may have been compiled already, each with its own backend.
                torch.compiler.set_stance(force_backend=recorder),
                collected_remarks() as remarks,
                graph_breaks() as breaks,
                Meter() as outside_graphs,
            ):
                compiled(*args, **kwargs)
        finally:
            torch.compiler.reset()
        return recorder.report(breaks, outside_graphs, remarks)

    return explain


class _Recorder:
    """The fusedk backend without Inductor, keeping what a report needs."""

    def __init__(
        self, fn: object, options: Options, target: str | None, verdict: Verdict | None
    ) -> None:
        from fusedk import backend  # It wraps Dynamo's DDPOptimizer, which `import fusedk` may not.

        self._backend = backend
        self._paths = module_paths(fn)
        self._options, self._target, self._verdict = options, target, verdict
        self._platform = target and platform_named(target)
        self._graphs: list[Graph] = []
        self._platforms: list[str] = []

    def __call__(self, module: fx.GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
        values = tensors_in(value_of(list(module.graph.nodes)))
        platforms = {platform_of(x.device) for x in values}
        for body in graphs_in(module):
            name_modules(body.graph, self._paths, frame_owner())
        verifier = self._verifier(module, platforms)
        sites, exemption = self._backend.find_sites(module, self._options)
        operations = operations_in(module)
        graph = Graph(sites, list(operations.values()), exemption.to_dict() if exemption else None)
        if verifier:
            verifier.prepare(module, self._options.kernels)
        graph.sites += lower(module, self._options.kernels, self._options.disable, self._target)
        note_late_sites(operations)
        graph.launch_lists = count_lists(module)
        graph.launches = count_launches(module, self._options.kernels)
        graph.cuts, graph.listed = cuts_in(module.graph), listed_launches(module.graph)
        # Dynamo may abandon a compilation and start again, so only a finished one is counted.
        self._graphs.append(graph)
        self._platforms += sorted(platforms)
        forward = partial(verifier.run, module.forward) if verifier else module.forward

        def run(*args: Any) -> Any:
            graph.runs += 1
            with without_innermost_mode():  # The meter is for what runs outside graphs.
                return forward(*args)

        return run

    def _verifier(self, module: fx.GraphModule, platforms: set[str]) -> Verifier | None:
        if self._verdict is None:
            return None
        expect("meta" not in platforms, "verify needs tensors that have values")
        values = tensors_in(value_of(list(module.graph.nodes)))
        wrappers = [type(x).__name__ for x in values if is_traceable_wrapper_subclass(x)]
        expect(not wrappers, f"verify needs plain tensors, and one is a {''.join(wrappers[:1])}")
        expect(
            self._platform in (None, *platforms) or not platforms,
            f"verify runs the kernels of {self._platform}, so the tensors must be there",
        )
        return Verifier(module, self._verdict, self._options.precision == "fp8")

    def report(
        self, breaks: list[dict[str, Any]], outside_graphs: Meter, remarks: list[str]
    ) -> Report:
        findings = Findings(
            self._platform or next((name for name in self._platforms if name != "cpu"), "cpu"),
            self._options.disable,
            self._options.precision,
            self._graphs,
            breaks,
            [Operation(name, cost=cost) for name, cost in outside_graphs.calls],
            self._verdict.to_dict() if self._verdict else None,
            remarks,
            self._target if self._target in GPUS else None,
        )
        operations = [op for graph in self._graphs for op in graph.operations]
        return Report(summarise(findings), operations)
