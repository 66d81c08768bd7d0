"""`fusedk cache`."""

import re
from pathlib import Path

import typer

from fusedk.cli.errors import failing_as
from fusedk.lowering.runtime.disk_cache import cache_directory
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
        entries = _entries()
        contents = _contents(entries)
        for entry in entries:
            entry.unlink(missing_ok=True)
    print(printable(f"Deleted {contents} from {cache_directory()}"))


def describe_cache() -> str:
    with failing_as("cannot read the cache"):
        return printable(f"{cache_directory()}: {_contents(_entries())}")


def _entries() -> list[Path]:
    """Only what fusedk wrote: FUSEDK_CACHE_DIR may name a folder that holds other things."""
    paths = cache_directory().glob("kernels/v*/*")
    return [path for path in paths if re.fullmatch("[0-9a-f]{64}", path.name) and path.is_file()]


def _contents(entries: list[Path]) -> str:
    size = sum(entry.stat().st_size for entry in entries)
    return f"{counted(len(entries), 'kernel')}, {amount(size, 'B')}"
