"""`fusedk tune`."""

import math
from collections.abc import Sequence
from typing import Annotated

import torch
import typer

from fusedk import tuning
from fusedk.backend import backend
from fusedk.cli import arguments, targets
from fusedk.cli.bench import hardware, time_calls, timed_call
from fusedk.cli.errors import Refusal, failing_as, refuse_unless
from fusedk.cli.terminal import noise, progress, show, tell
from fusedk.cli.workload import Request
from fusedk.lowering.configs.results import user_folder
from fusedk.lowering.runtime.platform import Unsupported, runtime_for
from fusedk.lowering.runtime.targets import default_device
from fusedk.options import Options
from fusedk.report.tables import Table
from fusedk.report.wording import counted, printable

_INTERRUPTED = 130


def tune(
    target: arguments.Target,
    seconds: Annotated[float, typer.Option(help="For the search of each problem.", min=0)] = 10,
    kernels: arguments.Kernels = None,
    precision: arguments.ChosenPrecision = "default",
    disable: arguments.Disable = None,
    imports: arguments.Imports = None,
    dtype: arguments.Dtype = None,
    batch: arguments.Batch = None,
    length: arguments.Length = None,
    decode: arguments.Decode = False,
    train: arguments.Train = False,
    attention: arguments.ChosenAttention = None,
    weights: arguments.ChosenWeights = None,
    trust_remote_code: arguments.TrustRemoteCode = False,
    verbose: arguments.Verbose = False,
) -> None:
    """Search the fastest kernels for a model on this GPU, and store them."""
    refuse_unless(math.isfinite(seconds), f"--seconds is {seconds}, expected a finite number")
    options = arguments.backend_options(kernels, precision, disable)
    with failing_as("cannot tune"):
        Options.parse(options)
    device = _tunable_device()
    request = Request(
        device,
        True,
        getattr(torch, dtype) if dtype else None,
        *(batch, length, decode, train, attention, weights, trust_remote_code),
    )
    findings: list[tuning.Finding] = []
    with noise(shown=verbose):
        workload = targets.load_with(imports or (), target, request)
        model = torch.compile(workload.model, backend=backend, options=options)
        with failing_as("the model failed"):
            with progress("Compiling and timing", quiet_seconds=4):
                before = time_calls(model, workload)["median_seconds"]
            try:
                with tuning.search(seconds) as findings:
                    timed_call(model, workload)
            except KeyboardInterrupt:
                tell(f"fusedk: interrupted; what was found for {_count(findings)} is stored")
                raise typer.Exit(_INTERRUPTED) from None
            after = time_calls(model, workload)["median_seconds"]
    lines = [
        f"{target}: {workload.describe()}",
        f"Tuned {_count(findings)} on {hardware(device)}, stored in {user_folder()}",
        f"A call took {1e3 * before:.3f} ms before, and takes {1e3 * after:.3f} ms after.",
    ]
    show(map(printable, lines), [_table(findings)] if findings else [])


def _tunable_device() -> torch.device:
    device = default_device()
    try:
        refuse_unless(
            runtime_for(device).device.name, "only GPU kernels are tuned, and there is no GPU"
        )
    except Unsupported as reason:
        raise Refusal(f"cannot tune: {reason}") from None
    return device


def _count(findings: Sequence[tuning.Finding]) -> str:
    return counted(len(findings), "problem")


def _table(findings: Sequence[tuning.Finding]) -> Table:
    rows = [
        [
            finding.family,
            ", ".join(f"{name} {size}" for name, size in finding.sizes.items()),
            str(finding.tried),
            f"{finding.microseconds_before:.1f} us",
            f"{finding.microseconds_after:.1f} us",
            ", ".join(f"{k}={v}" for k, v in finding.after.items() if v != finding.before[k])
            or "-",
        ]
        for finding in findings
    ]
    return Table("Each alone", ["family", "sizes", "tried", "before", "after", "changed"], rows)
