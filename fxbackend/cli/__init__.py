"""The `fusedk` command. docs/cli.md is its manual."""

import sys

import typer

from fusedk.cli import cache, doctor, report, selftest, tune
from fusedk.cli.errors import Refusal
from fusedk.cli.terminal import tell

app = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    help="fusedk, a torch.compile backend that explains itself.",
)
app.command()(report.report)
app.command()(tune.tune)
app.command()(doctor.doctor)
app.command()(selftest.selftest)
app.add_typer(cache.app, name="cache")


def main() -> None:
    try:
        app(prog_name="fusedk")
    except Refusal as refusal:
        tell(f"fusedk: {refusal}")
        sys.exit(2)
