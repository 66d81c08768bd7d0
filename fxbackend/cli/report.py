"""`fusedk report`."""

import json
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Annotated

import torch
import typer

from fusedk.cli import arguments, targets
from fusedk.cli.arguments import backend_options, of_backend, output
from fusedk.cli.bench import bench as time_backends
from fusedk.cli.errors import NeedsValues, Refusal, failing_as, gist, refuse_unless
from fusedk.cli.terminal import noise, progress, show, tell
from fusedk.cli.workload import Request, Workload
from fusedk.explanation import explain_with
from fusedk.lowering.runtime.targets import (
    Gpu,
    Platform,
    default_device,
    find_device,
    platform_named,
    platform_of,
)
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
    gpu: Annotated[Gpu | None, of_backend("Report this card's kernels, present or not.")] = None,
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
    min_native: Annotated[
        float | None,
        output("Exit with 1 below this share of FLOPs on own kernels.", metavar="SHARE"),
    ] = None,
    verify: Annotated[bool, output("Compare each site with eager.", "--verify")] = False,
    bench: Annotated[bool, output("Time eager, Inductor and fusedk.", "--bench")] = False,
    mode: Annotated[Mode, output("torch.compile's mode, for --bench.", metavar="MODE")] = "default",
    verbose: arguments.Verbose = False,
) -> None:
    """Say what fusedk fuses in a model, what it does not, and why."""
    refuse_unless(bench or mode == "default", "--mode applies only to --bench")
    for flag, share in (("--min-coverage", min_coverage), ("--min-native", min_native)):
        is_share = share is None or 0 <= share <= 1
        refuse_unless(is_share, f"{flag} is {share}, expected a share from 0 to 1")
    if html:
        _check_page_path(html)
    runs = verify or bench
    refuse_unless(
        not (runs and device and find_device(device) is None),
        f"--verify and --bench run the model, and this machine has no {device} device",
    )
    refuse_unless(not (runs and gpu), "--verify and --bench run on this machine, so take no --gpu")
    device_name = device or (platform_named(gpu) if gpu else platform_of(default_device()))
    request = Request(
        find_device(device_name) if runs else None,
        runs,
        getattr(torch, dtype) if dtype else None,
        *(batch, length, decode, train, attention, weights, trust_remote_code),
        gpu or device_name,
    )
    options = {"mode": mode, **backend_options(kernels, precision, disable)}

    with noise(shown=verbose):
        workload = targets.load_with(imports or (), target, request)
        try:
            explain = explain_with(options=options, device=device_name, gpu=gpu, verify=verify)
        except ValueError as error:
            raise Refusal(str(error)) from error
        try:
            result = _explain(workload, explain, verify)
        except NeedsValues:
            if weights or not workload.is_cheap_to_fill:
                raise
            workload = targets.load(target, replace(request, weights="random"))
            result = _explain(workload, explain, verify)
        described = {"workload": workload.describe(), "quantisation": workload.quantisation}
        result = extended(result, target=target, **described)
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
    failures = list(_failures(data, min_coverage, min_native))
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


def _explain(workload: Workload, explain: Callable[..., Report], verify: bool) -> Report:
    activity = "Tracing and verifying" if verify else "Tracing"
    with progress(activity, quiet_seconds=4), failing_as("the model raised"), workload.running():
        try:
            return explain(workload.model, *workload.args, **workload.kwargs)
        except backend_failure() as error:
            cause = gist(error.inner_exception)
            raise Refusal(
                f"a rule or fusedk itself failed: {cause}; --verbose shows where"
            ) from error


def _failures(data: Data, least_fused: float | None, least_native: float | None) -> Iterator[str]:
    if data["verification"] and data["verification"]["first_difference"]:
        yield verdict(data["verification"])
    if least_fused is None and least_native is None:
        return
    if data["quantisation"] and not data["quantisation"]["planned"]:
        yield "the quantised model could not be planned, so no share can be met"
        return
    if not data["sites"]:
        yield "there is no site at all, so no share can be met"
        return
    coverage, flops = data["coverage"], data["flops"]
    native = flops["native"] / max(flops["total"], 1)
    gates = (
        (coverage["sites"], "sites are fused", "--min-coverage", least_fused),
        (coverage["flops"], "FLOPs are fused", "--min-coverage", least_fused),
        (native, "FLOPs run on fusedk's kernels", "--min-native", least_native),
    )
    for share, what, flag, least in gates:
        if least is not None and (share or 0) < least:
            yield f"{percent(share or 0)} of {what}, less than {flag} {least}"
    if unknown := dict.fromkeys(op["op"] for op in data["unknown_costs"]):
        yield (
            f"the share of FLOPs is unknown, since the cost of {', '.join(unknown)} is; "
            "torch.utils.flop_counter.register_flop_formula gives a custom op one"
        )
