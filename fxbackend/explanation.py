"""`fusedk.explain`: compile once, and keep a record of what happened."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import nn

from fusedk.compiled_methods import compiles_itself
from fusedk.graph_breaks import graph_breaks
from fusedk.lowering.checks import expect, expect_choice
from fusedk.lowering.runtime.targets import GPUS, PLATFORMS, platform_named
from fusedk.lowering.torch_internals import is_compiled
from fusedk.options import Options
from fusedk.remarks import collected_remarks, remark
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
            # Once it is warm, an optimised model makes its remarks only while it is traced.
            is_optimised = compiles_itself(getattr(fn, "forward", None))
            is_traced = is_optimised or not _is_compiled_whole(fn)
            compiled = torch.compile(fn, backend=recorder) if is_traced else fn
            with (
                # Parts of the model may have been compiled already, each with its own backend.
                torch.compiler.set_stance(force_backend=recorder),
                collected_remarks() as remarks,
                graph_breaks() as breaks,
                recorder.outside_graphs,
            ):
                compiled(*args, **kwargs)
                _remark_on(fn)
        finally:
            torch.compiler.reset()
        return recorder.report(breaks, remarks)

    return explain


def _is_compiled_whole(fn: object) -> bool:
    """Whether it is a model that compiles its own forward pass, or a method of one.

    It is then called as it is, so that the report has the graphs that its user's calls have.
    """
    model = getattr(fn, "__self__", fn)
    if not isinstance(model, nn.Module):
        return False
    # `Module.compile` leaves a direct call of `forward` alone.
    is_forward = getattr(fn, "__name__", None) == "forward"
    return _has_compiled_forward(model) or (is_compiled(model) and not is_forward)


def _has_compiled_forward(model: nn.Module) -> bool:
    forward = vars(model).get("forward")
    return compiles_itself(forward) or hasattr(forward, "get_compiler_config")


def _remark_on(fn: object) -> None:
    """On the ways in which this call may differ from those that its user makes."""
    if not isinstance(fn, nn.Module):
        return
    if (
        torch.is_grad_enabled()
        and not fn.training
        and any(x.requires_grad for x in fn.parameters())
    ):
        remark(
            "gradients are on, so this is training; for inference, call it under torch.no_grad()"
        )
    # `optimize` replaces the `forward` of a packed linear layer too, which has no children.
    parts = (x for x in fn.modules() if x is not fn and [*x.children()])
    if not _is_compiled_whole(fn) and any(map(_is_compiled_whole, parts)):
        remark(
            "parts of the model are compiled alone, and this is the report of compiling it whole"
        )
