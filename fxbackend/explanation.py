"""`fusedk.explain`: compile once, and keep a record of what happened."""

from collections.abc import Callable, Mapping
from typing import Any

import torch

from fusedk.compiled_methods import compiles_itself
from fusedk.graph_breaks import graph_breaks
from fusedk.lowering.checks import expect, expect_choice
from fusedk.lowering.runtime.targets import GPUS, PLATFORMS, platform_named
from fusedk.options import Options
from fusedk.remarks import collected_remarks
from fusedk.report import Report
from fusedk.report.recorder import Recorder
from fusedk.verification import Verdict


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
        recorder = Recorder(fn, chosen, gpu or device, Verdict() if verify else None)
        torch.compiler.reset()
        try:
            compiled = fn if compiles_itself(fn) else torch.compile(fn, backend=recorder)
            with (
                # Parts of the model may have been compiled already, each with its own backend.
                torch.compiler.set_stance(force_backend=recorder),
                collected_remarks() as remarks,
                graph_breaks() as breaks,
                recorder.outside_graphs,
            ):
                compiled(*args, **kwargs)
        finally:
            torch.compiler.reset()
        return recorder.report(breaks, remarks)

    return explain
