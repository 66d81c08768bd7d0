"""The saved rows of `field/measure.py`: merging runs, and setting fusedk beside Inductor."""

import json
import sys
import tomllib
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

_TITLES = Path(__file__).parent / "field" / "titles.toml"
_PAIR = {"inductor": "Inductor", "fusedk": "fusedk"}
Row = dict[str, Any]
Runs = dict[str, dict[str, Row]]  # For each workload, the row of each contender in one run.


@dataclass(frozen=True)
class Comparison:
    """A workload's contenders in one run. It has no rows if it was never measured."""

    workload: str
    title: str
    size: str
    rows: dict[str, Row]

    def figure(self, contender: str, key: str = "ms") -> float | None:
        return self.rows.get(contender, {}).get(key)

    @property
    def speed_up(self) -> float | None:
        theirs, ours = map(self.figure, _PAIR)
        return theirs / ours if theirs and ours else None

    @property
    def excuse(self) -> str:
        """Why there is no speed-up."""
        for contender, name in _PAIR.items():
            if failure := self.rows.get(contender, {}).get("failure"):
                return f"{name} {'took too long to compile' if failure == 'late' else 'failed'}"
        return "not measured"


@dataclass(frozen=True)
class Group:
    """In one that `stands_in`, the card is planned as another."""

    key: str
    heading: str
    stands_in: bool
    comparisons: list[Comparison]


def grouped(runs: Runs) -> list[Group]:
    return [
        Group(
            key,
            group["heading"],
            group.get("stands_in", False),
            [
                Comparison(name, *text, runs.get(name, {}))
                for name, text in group["workloads"].items()
            ],
        )
        for key, group in tomllib.loads(_TITLES.read_text("utf-8")).items()
    ]


def merged(paths: Iterable[Path]) -> Runs:
    """A later file replaces all of a workload's rows, if it sets fusedk beside Inductor."""
    known = [x.workload for group in grouped({}) for x in group.comparisons]
    runs: Runs = {}
    for path in paths:
        for workload, rows in _read(path).items():
            if workload not in known:
                raise SystemExit(f"{path}: {_TITLES.name} does not list {workload}")
            if rows.keys() >= _PAIR.keys() and any("ms" in rows[name] for name in _PAIR):
                runs[workload] = rows
            else:
                print(f"{path}: left out {workload}, which compares nothing", file=sys.stderr)
    return {workload: runs[workload] for workload in known if workload in runs}


def _read(path: Path) -> Runs:
    runs: Runs = {}
    for row in json.loads(path.read_bytes()):
        if "compiled" in row:
            raise SystemExit(f"{path} is from yardstick.py, and belongs in results/yardstick/")
        row.pop("kernels", None)
        runs.setdefault(row["workload"], {})[row["contender"]] = row
    return runs


def as_json(runs: Runs) -> str:
    """A row takes one line."""
    lines = (json.dumps(row) for rows in runs.values() for row in rows.values())
    return "[\n" + ",\n".join(lines) + "\n]\n"


def usual_hardware(runs: Runs) -> str:
    return Counter(rows["fusedk"]["hardware"] for rows in runs.values()).most_common(1)[0][0]


def footnotes(runs: Runs) -> dict[str, str]:
    """For each workload that needs one: its unusual hardware, and its row's own `note`."""
    usual, notes = usual_hardware(runs), {}
    for workload, rows in runs.items():
        hardware = rows["fusedk"]["hardware"]
        parts = [hardware != usual and f"On {hardware}.", rows["fusedk"].get("note")]
        if note := " ".join(filter(None, parts)):
            notes[workload] = note
    return notes


def marks(notes: dict[str, str]) -> dict[str, str]:
    """The sign of each distinct footnote."""
    return {note: "†" * count for count, note in enumerate(dict.fromkeys(notes.values()), 1)}


def three_digits(figure: float) -> str:
    return f"{figure:#.3g}" if figure < 99.95 else f"{figure:,.0f}"
