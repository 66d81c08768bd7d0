"""Write the manual's tables and charts of speeds from the results that are saved in `results/`.

    python benchmarks/publish.py
    python benchmarks/publish.py run.json later-run.json

Files from `field/measure.py --json` are first merged into `results/field.json`, the oldest first.
A workload's rows are replaced together, and only by a run that has both fusedk and Inductor.
A page names a table in a pair of comments, and all that lies between them is rewritten.
"""

import argparse
import hashlib
import json
import re
import statistics
import tomllib
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from field_results import (
    Comparison,
    Group,
    Runs,
    as_json,
    footnotes,
    grouped,
    marks,
    merged,
    three_digits,
    usual_hardware,
)

_BLOCK = re.compile(r"(?s)(<!-- results: ([\w-]+) -->\n).*?(<!-- end -->)")
_TIMED = {"eager": "Eager", "inductor": "Inductor", "fusedk": "fusedk"}


def _table(columns: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """Empty columns are left out, and those that start with figures are aligned to the right."""
    kept = [column for column in zip(columns, *rows, strict=True) if any(column[1:])]
    rules = ["--:" if next(filter(None, x[1:]))[0].isdigit() else "---" for x in kept]
    head, *body = zip(*kept, strict=True)
    return "".join(f"| {' | '.join(line)} |\n" for line in (head, ["---", *rules[1:]], *body))


def _cell(each: Comparison, contender: str, key: str = "ms") -> str:
    figure = each.figure(contender, key)
    return "" if figure is None else three_digits(figure)


def _speeds(group: Group, runs: Runs) -> str:
    notes = footnotes(runs)
    signs = marks(notes)

    def row(each: Comparison) -> list[str]:
        errors = [each.figure(name, "error") for name in ("inductor", "fusedk")]
        sign = signs.get(notes.get(each.workload, ""), "")
        return [
            f"`{each.workload}`{sign}",
            "; ".join(filter(None, (each.title, each.size))),
            *(_cell(each, contender) for contender in _TIMED),
            f"{each.speed_up:.2f}" if each.speed_up else each.excuse,
            _cell(each, "fusedk-plain"),
            "" if None in errors else ", ".join(f"{error:.3f}" for error in errors),
        ]

    times = [f"{name}, ms" for name in _TIMED.values()]
    columns = ["Workload", "Model", *times, "Speed-up", "Plain backend, ms", "Errors"]
    used = dict.fromkeys(notes[x.workload] for x in group.comparisons if x.workload in notes)
    below = [f"On {usual_hardware(runs)}.", *(f"{signs[note]} {note}" for note in used)]
    is_measured = any(each.rows for each in group.comparisons)
    return _table(columns, map(row, group.comparisons)) + f"\n{' '.join(below)}\n" * is_measured


def _headline(groups: list[Group]) -> str:
    own = [each for group in groups if not group.stands_in for each in group.comparisons]
    gains = [each.speed_up for each in own if each.speed_up]
    return (
        f"Of {len(own)} workloads, {len(gains)} have a time for both compilers. On those, fusedk "
        f"is {statistics.geometric_mean(gains):.2f} times as fast as Inductor\n"
        f"(geometric mean; from {min(gains):.2f} to {max(gains):.2f}).\n"
    )


def _memory_and_first_calls(rows: list[dict[str, Any]]) -> str:
    """Decoding is compared with CUDA graphs, where a run has them."""
    runs: Runs = {}
    for row in sorted(rows, key=lambda row: row["contender"].endswith("-graphs")):
        runs.setdefault(row["workload"], {})[row["contender"].removesuffix("-graphs")] = row
    shown = [each for group in grouped(runs) for each in group.comparisons if each.speed_up]
    units, pair = {"peak_gib": "GiB", "first_call_s": "first call, s"}, ("inductor", "fusedk")
    columns = ["Workload", *(f"{_TIMED[name]}, {unit}" for unit in units.values() for name in pair)]
    cells = (
        [f"`{each.workload}`", *(_cell(each, name, key) for key in units for name in pair)]
        for each in shown
    )
    hardware = " and ".join(sorted({row["hardware"] for row in rows}))
    return f"{_table(columns, cells)}\nOn {hardware}.\n"


def _recorded(record: dict[str, Any]) -> str:
    commands = "".join(f"{command}\n" for command in record["commands"])
    source = f"On {record['hardware']}, with fusedk {record['version']}."
    source += f" {record['note']}" if "note" in record else ""
    return f"```sh\n{commands}```\n\n{_table(record['columns'], record['rows'])}\n{source}\n"


class Manual:
    """The pages and charts under `root`, as its saved results would have them."""

    def __init__(self, root: Path) -> None:
        self.root, self.results = root, root / "benchmarks" / "results"
        self.field = self.results / "field.json"

    def _runs_in(self, folder: str) -> list[Any]:
        return [json.loads(x.read_bytes()) for x in sorted(self.results.glob(f"{folder}/*.json"))]

    def tables(self) -> dict[str, str]:
        runs = merged([self.field])
        groups = grouped(runs)
        records = tomllib.loads((self.results / "recorded.toml").read_text("utf-8"))
        yardstick = [row for run in self._runs_in("yardstick") for row in run]
        return {
            "headline": _headline(groups),
            "memory": _memory_and_first_calls(yardstick),
            **{group.key: _speeds(group, runs) for group in groups},
            **{name: _recorded(record) for name, record in records.items()},
        }

    def pages(self) -> dict[Path, str]:
        """Each table must stand in exactly one place."""
        tables = self.tables()
        paths = [self.root / "README.md", *sorted(self.root.glob("docs/*.md"))]
        texts = {path: path.read_text("utf-8") for path in paths}
        named = [found[2] for text in texts.values() for found in _BLOCK.finditer(text)]
        if odd := {x for x in (*named, *tables) if named.count(x) != 1 or x not in tables}:
            raise SystemExit(f"not saved, or not shown exactly once: {', '.join(sorted(odd))}")
        return {
            path: _BLOCK.sub(lambda found: f"{found[1]}{tables[found[2]]}\n{found[3]}", text)
            for path, text in texts.items()
        }

    def chart_digests(self) -> dict[Path, str]:
        """A chart holds a digest of its data, since its bytes vary with matplotlib's version."""
        data = {"field": grouped(merged([self.field])), "serving": self._runs_in("serving")}
        return {
            self.root / "docs" / f"{name}.svg": hashlib.sha256(repr(drawn).encode()).hexdigest()
            for name, drawn in data.items()
        }

    def stale(self) -> list[Path]:
        pages = [path for path, text in self.pages().items() if path.read_text("utf-8") != text]
        digests = self.chart_digests().items()
        return pages + [path for path, digest in digests if digest not in path.read_text("utf-8")]

    def publish(self, new_runs: Iterable[Path] = ()) -> None:
        import chart  # Checking for stale pages needs no matplotlib.

        runs = merged([self.field, *new_runs])
        self.field.write_text(as_json(runs), "utf-8")
        for path, text in self.pages().items():
            path.write_text(text, "utf-8")
        figures = chart.field(runs), chart.serving(self._runs_in("serving"))
        for figure, (path, digest) in zip(figures, self.chart_digests().items(), strict=True):
            chart.save(figure, path, f"Drawn from results with the SHA-256 {digest}")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("runs", nargs="*", type=Path, help="the oldest first")
    manual = Manual(Path(__file__).resolve().parents[1])
    manual.publish(parser.parse_args().runs)
    print(manual.tables()["headline"], end="")


if __name__ == "__main__":
    main()
