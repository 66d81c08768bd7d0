"""`fusedk report`."""

import json
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

import torch
import typer

from fusedk.cli import arguments, targets
from fusedk.cli.arguments import backend_options, of_backend, output
from fusedk.cli.bench import bench as time_backends
from fusedk.cli.errors import NeedsValues, Refusal, failing_as, gist, refuse_unless
from fusedk.cli.terminal import noise, progress, show, tell
from fusedk.cli.workload import Request, Workload
from fusedk.explanation import explain_with
from fusedk.lowering.runtime.targets import Platform, default_device, find_device, platform_of
from fusedk.lowering.torch_internals import backend_failure
from fusedk.options import Mode
from fusedk.report import Report, extended
from fusedk.report.tables import Data, headlines, tables_of, verdict
from fusedk.report.wording import percent


def report(
    target: arguments.Target,
    device: Annotated[
        Platform | None, of_backend("Report this device's kernels, present or not.")
    ] = None,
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
    as_json: Annotated[bool, output("Print JSON instead of tables.", "--json")] = False,
    html: Annotated[Path | None, output("Also write a page.", metavar="FILE")] = None,
    min_coverage: Annotated[
        float | None, output("Exit with 1 below this share of sites or of FLOPs.", metavar="SHARE")
    ] = None,
    verify: Annotated[bool, output("Compare each site with eager.", "--verify")] = False,
    bench: Annotated[bool, output("Time eager, Inductor and fusedk.", "--bench")] = False,
    mode: Annotated[Mode, output("torch.compile's mode, for --bench.", metavar="MODE")] = "default",
    verbose: arguments.Verbose = False,
) -> None:
    """Say what fusedk fuses in a model, what it does not, and why."""
    refuse_unless(bench or mode == "default", "--mode applies only to --bench")
    refuse_unless(
        min_coverage is None or 0 <= min_coverage <= 1,
        f"--min-coverage is {min_coverage}, expected a share from 0 to 1",
    )
    if html:
        _check_page_path(html)
    runs = verify or bench
    refuse_unless(
        not (runs and device and find_device(device) is None),
        f"--verify and --bench run the model, and this machine has no {device} device",
    )
    device_name = device or platform_of(default_device())
    request = Request(
        find_device(device_name) if runs else None,
        runs,
        getattr(torch, dtype) if dtype else None,
        *(batch, length, decode, train, attention, weights, trust_remote_code),
    )
    options = {"mode": mode, **backend_options(kernels, precision, disable)}

    with noise(shown=verbose):
        workload = targets.load_with(imports or (), target, request)
        try:
            result = _explain(workload, options, device_name, verify)
        except NeedsValues:
            if weights or not workload.is_cheap_to_fill:
                raise
            workload = targets.load(target, replace(request, weights="random"))
            result = _explain(workload, options, device_name, verify)
        result = extended(result, target=target, workload=workload.describe())
        if bench:
            result = extended(result, bench=time_backends(workload, options))

    data = result.to_dict()
    if as_json:
        print(json.dumps(data, indent=2))
    else:
        show(headlines(data), tables_of(data))
    if html:
        with failing_as("cannot write the page"):
            html.write_text(result.to_html(), encoding="utf-8")
    failures = list(_failures(data, min_coverage))
    for failure in failures:
        tell(f"fusedk: {failure}")
    raise typer.Exit(1 if failures else 0)


def _check_page_path(path: Path) -> None:
    """Checked before the long work, and so that a slip cannot overwrite the model's own file."""
    is_other_file = (
        path.suffix.lower() not in (".html", ".htm") and path.is_file() and path.stat().st_size
    )
    refuse_unless(not is_other_file, f"--html {path}: that file exists, and is not a page")
    refuse_unless(not path.is_dir(), f"--html {path}: that is a folder")
    refuse_unless(path.parent.is_dir(), f"--html {path}: there is no folder {path.parent}")


def _explain(workload: Workload, options: dict[str, Any], device: str, verify: bool) -> Report:
    try:
        explain = explain_with(options=options, device=device, verify=verify)
    except ValueError as error:
        raise Refusal(str(error)) from error
    activity = "Tracing and verifying" if verify else "Tracing"
    with progress(activity, quiet_seconds=4), failing_as("the model raised"), workload.running():
        try:
            return explain(workload.model, *workload.args, **workload.kwargs)
        except backend_failure() as error:
            cause = gist(error.inner_exception)
            raise Refusal(
                f"a rule or fusedk itself failed: {cause}; --verbose shows where"
            ) from error


def _failures(data: Data, least: float | None) -> Iterator[str]:
    for key, noun in (("sites", "sites"), ("flops", "FLOPs")):
        share = data["coverage"][key] or 0.0
        if least is not None and share < least:
            yield f"{percent(share)} of {noun} are fused, less than --min-coverage {least}"
    if data["verification"] and data["verification"]["first_difference"]:
        yield verdict(data["verification"])
