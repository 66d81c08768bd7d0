"""`fusedk cache`."""

import os
from collections.abc import Mapping
from pathlib import Path

import typer

from fusedk.cli.errors import failing_as
from fusedk.lowering.runtime.disk_cache import cache_directory, stored_kernels
from fusedk.report.wording import amount, counted, printable

app = typer.Typer(no_args_is_help=True, help="Manage the compiled kernels on disk.")


@app.command()
def info() -> None:
    """Say where the cache is and what it holds."""
    print(describe_cache())


@app.command()
def clear() -> None:
    """Delete the compiled kernels. They are compiled again when next needed."""
    with failing_as("cannot clear the cache"):
        entries = stored_kernels()
        for entry in entries:
            entry.unlink(missing_ok=True)
    print(printable(f"Deleted {_contents(entries)} from {cache_directory()}"))


def describe_cache() -> str:
    with failing_as("cannot read the cache"):
        return printable(f"{cache_directory()}: {_contents(stored_kernels())}")


def _contents(entries: Mapping[Path, os.stat_result]) -> str:
    size = sum(status.st_size for status in entries.values())
    return f"{counted(len(entries), 'kernel')}, {amount(size, 'B')}"
