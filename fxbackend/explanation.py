"""`fusedk.explain`: compile once, and keep a record of what happened."""

from collections.abc import Callable, Sequence
from pathlib import PurePath
from typing import Any

import torch
from torch import Tensor, fx

from fusedk.backend import compile_graph
from fusedk.lowering.graph.sites import Site
from fusedk.options import Options
from fusedk.report import Report


class Recorder:
    """The fusedk backend, keeping what a report needs."""

    def __init__(self, options: Options) -> None:
        self._options = options
        self._devices: list[str] = []
        self._graphs = 0
        self._graph_breaks: list[dict[str, Any]] = []
        self._sites: list[Site] = []

    def __call__(self, module: fx.GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
        # Dynamo may abandon a compilation and start again, so only a finished one is counted.
        compiled, sites = compile_graph(module, inputs, self._options)
        self._graphs += 1
        self._sites += sites
        self._devices += [x.device.type for x in inputs if isinstance(x, Tensor)]
        ending: Any = module.compile_subgraph_reason
        if ending.graph_break:
            frames = [
                f"{PurePath(frame.filename).name}:{frame.lineno}" for frame in ending.user_stack
            ]
            cause = ending.reason.strip().partition("\n")[0]
            self._graph_breaks.append({"reason": cause, "source": frames[-1] if frames else None})
        return compiled

    def report(self) -> Report:
        device = next((device for device in self._devices if device != "cpu"), "cpu")
        return Report(device, self._graphs, self._graph_breaks, self._sites)


def explain(fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Report:
    """Run `fn(*args, **kwargs)` once under fusedk, and report what was fused, what not, and why.

    Like `torch._dynamo.explain`, this clears what `torch.compile` holds in memory, so that every
    graph is seen. Functions compiled earlier still work, and compile again on their next call.
    """
    if not callable(fn):
        raise TypeError(f"explain needs a model or a function, not {type(fn).__name__}")
    recorder = Recorder(Options(remainder="aten"))
    torch.compiler.reset()
    try:
        torch.compile(getattr(fn, "_orig_mod", fn), backend=recorder)(*args, **kwargs)
    finally:
        torch.compiler.reset()
    return recorder.report()
