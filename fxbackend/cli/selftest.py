"""`fusedk selftest`: do the kernels give the right results on this machine?"""

import warnings
from typing import Annotated, Literal

import torch
from typer import Exit, Option

from fusedk.cli.bench import hardware
from fusedk.cli.errors import Refusal
from fusedk.cli.terminal import progress, show
from fusedk.lowering.checks import FLOATS
from fusedk.lowering.runtime.platform import FallbackWarning, Unsupported, runtime_for
from fusedk.lowering.runtime.targets import Platform, default_device, find_device
from fusedk.report.tables import Table, make_table
from fusedk.report.wording import counted
from fusedk.selftest import SAMPLES, Outcome, try_sample

_DTYPES = {str(dtype).removeprefix("torch."): dtype for dtype in FLOATS}
_MESSAGE_LINES = 4  # Of a compiler's log.


def selftest(
    device: Annotated[
        Platform | None, Option(help="By default this machine's GPU, or else its CPU.")
    ] = None,
    kernels: Annotated[
        Literal["own", "portable", "ampere"],
        Option(help="On CUDA, this GPU's kernels, the portable ones, or an A100's."),
    ] = "own",
    dtype: Annotated[
        Literal["float32", "float16", "bfloat16"] | None, Option(help="By default all three.")
    ] = None,
) -> None:
    """Run every kernel on this machine, and compare with the references."""
    chosen, names = _usable(device), [name for name in _DTYPES if dtype in (None, name)]
    outcomes: dict[str, dict[str, Outcome]] = {}
    with progress(f"Compiling and running the kernels on {hardware(chosen)}"):
        for sample in SAMPLES:
            outcomes[sample.name] = {
                name: try_sample(sample, _DTYPES[name], chosen, kernels)
                if _DTYPES[name] in sample.dtypes
                else Outcome()
                for name in names
            }
    ran = [x for row in outcomes.values() for x in row.values() if x.kernels]
    failed = sum(x.failure is not None for x in ran)
    count = counted(len({kernel for x in ran for kernel in x.kernels}), "kernel")
    headline = f"{hardware(chosen)}, {count}: {len(ran) - failed} passed, {failed} failed."
    show([headline], [_errors(outcomes, names), *([_failures(outcomes)] if failed else [])])
    raise Exit(1 if failed else 0)


def _usable(platform: str | None) -> torch.device:
    device = find_device(platform) if platform else default_device()
    if device is None:
        raise Refusal(f"this machine has no {platform} device that torch can use")
    try:
        with warnings.catch_warnings(action="ignore", category=FallbackWarning):
            runtime_for(device)
    except Unsupported as reason:
        raise Refusal(f"no kernel can run on {hardware(device)}: {reason}") from None
    return device


def _errors(outcomes: dict[str, dict[str, Outcome]], dtypes: list[str]) -> Table:
    def cell(outcome: Outcome) -> str | None:
        return "FAILED" if outcome.failure else f"{outcome.error:.0e}" if outcome.kernels else None

    def kernels(row: dict[str, Outcome]) -> str:
        names = (kernel for outcome in row.values() for kernel in outcome.kernels)
        return ", ".join(dict.fromkeys(name.removeprefix("portable/") for name in names))

    rows = ([name, *map(cell, row.values()), kernels(row)] for name, row in outcomes.items())
    return make_table("Relative errors", ", ".join(["check", *dtypes, "kernels"]), rows)


def _failures(outcomes: dict[str, dict[str, Outcome]]) -> Table:
    rows = (
        [name, dtype, " ".join(outcome.failure.splitlines()[:_MESSAGE_LINES])]
        for name, row in outcomes.items()
        for dtype, outcome in row.items()
        if outcome.failure
    )
    return make_table("Failures", "check, dtype, reason", rows, alarming=True)
