"""Tables on standard output, and progress on standard error."""

import logging
import sys
import traceback
import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, redirect_stdout
from dataclasses import replace
from itertools import compress
from threading import Timer

import rich.table
from rich import box
from rich.console import Console
from rich.text import Text

from fusedk.cli.errors import Refusal
from fusedk.progress import shown_if_slow
from fusedk.report.tables import Table, plain_text
from fusedk.report.wording import printable

_GUTTER = 3


def show(lines: Iterable[str], tables: Iterable[Table]) -> None:
    """Only `Text` is printed, since rich would read a name such as `[red]` in a str as markup."""
    console = Console()
    if not console.is_terminal:
        print(plain_text(lines, tables))
        return
    for line in lines:
        console.print(Text(line))
    for table in (_fitted(each, console.width) for each in tables):
        drawn = rich.table.Table(box=box.SIMPLE_HEAD, show_edge=False, header_style="dim")
        for column, is_figure in zip(table.columns, table.is_figure, strict=True):
            justify: rich.console.JustifyMethod = "right" if is_figure else "left"
            drawn.add_column(column, justify=justify, overflow="fold")
        for row in table.rows:
            drawn.add_row(*map(Text, row))
        console.print(Text(f"\n{table.title}", "bold red" if table.alarming else "bold"), drawn)


def _fitted(table: Table, width: int) -> Table:
    """Paths cannot be wrapped legibly, so where they do not fit, a row's texts are stacked."""
    needed = sum(column + _GUTTER for column in table.widths)
    if needed <= width or "module" not in table.columns:
        return table

    def stacked(row: Sequence[str], separator: str) -> list[str]:
        texts = [cell for cell, figure in zip(row, table.is_figure, strict=True) if not figure]
        return [separator.join(texts), *compress(row, table.is_figure)]

    rows = [stacked(row, "\n  ") for row in table.rows]
    return replace(table, columns=stacked(table.columns, ", "), rows=rows)


def tell(message: str) -> None:
    print(printable(message), file=sys.stderr, flush=True)


@contextmanager
def progress(activity: str, quiet_seconds: float = 0) -> Iterator[None]:
    """A spinner in a terminal. A log gets a line instead, if the work outlasts `quiet_seconds`."""
    if sys.stderr.isatty():
        with shown_if_slow(activity, quiet_seconds=0):
            yield
        return
    timer = Timer(quiet_seconds, tell, [f"{activity}..."])
    timer.start()
    try:
        yield
    finally:
        timer.cancel()


@contextmanager
def noise(shown: bool) -> Iterator[None]:
    """Keep standard output for the report, and standard error for fusedk's own lines."""
    log, handler = logging.getLogger("fusedk"), logging.StreamHandler()
    with redirect_stdout(sys.stderr), warnings.catch_warnings():
        if shown:
            log.addHandler(handler)
            log.setLevel(logging.INFO)
        else:
            warnings.simplefilter("ignore")
            warnings.filterwarnings("default", "fusedk ")
            logging.disable(logging.CRITICAL)
        try:
            yield
        except Refusal as refusal:
            if shown and refusal.__cause__:
                for line in "".join(traceback.format_exception(refusal.__cause__)).splitlines():
                    tell(line)
            raise
        finally:
            logging.disable(logging.NOTSET)
            log.setLevel(logging.NOTSET)
            log.removeHandler(handler)
