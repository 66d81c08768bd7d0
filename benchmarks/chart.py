"""Draw fusedk's speed over Inductor's, from files that `field/measure.py --json` has written.

    python benchmarks/chart.py benchmarks/results/field.json run.json --output preview.png

`publish.py` draws the manual's charts with this.
"""

import argparse
from pathlib import Path
from typing import Any

import matplotlib as mpl
from field_results import Group, Runs, footnotes, grouped, marks, merged, usual_hardware
from matplotlib.axes import Axes
from matplotlib.figure import Figure

# The background is clear, and these can be read on white and on black.
_GREY, _BLUE, _ORANGE, _RED = "#767d87", "#2f7de1", "#d9730d", "#e5484d"
_GREY_PARTS = ("text.color", "xtick.color", "ytick.color", "axes.labelcolor", "axes.edgecolor")
_STYLE = {
    "font.size": 9,
    "svg.fonttype": "none",
    "svg.hashsalt": "fusedk",  # The same results give the same file.
    **dict.fromkeys(_GREY_PARTS, _GREY),
}
_LONGEST_BAR = 6  # A longer one is cut, so that the others can still be told apart.
_HEADING_ROWS, _GAP = 1.5, 0.08
_SERVED = {"llama-1b": "Llama 3.2 1B", "llama-8b": "Llama 3 8B, 8 layers"}
_LINES = {"inductor": ("Inductor", _ORANGE), "fusedk": ("fusedk", _BLUE), "floor": ("Floor", _GREY)}


def _height(groups: list[Group]) -> float:
    return sum(len(group.comparisons) + _HEADING_ROWS for group in groups)


def _draw_column(axes: Axes, groups: list[Group], signs: dict[str, str]) -> None:
    row, titles = 0.0, {}
    for group in groups:
        row += _HEADING_ROWS
        axes.text(0, row - 1, group.heading, weight="bold", va="center")
        axes.vlines(1, row - 0.5, row + len(group.comparisons) - 0.5, color=_ORANGE, zorder=3)
        for each in group.comparisons:
            titles[row] = each.title
            if each.speed_up is None:
                excuse = each.excuse + signs.get(each.workload, "")
                axes.text(1 + _GAP, row, excuse, va="center", style="italic")
            else:
                length = min(each.speed_up, _LONGEST_BAR)
                colour = _BLUE if round(each.speed_up, 2) >= 1 else _RED
                label = f"{each.speed_up:.2f}\N{MULTIPLICATION SIGN}{signs.get(each.workload, '')}"
                label = f"… {label}" if length < each.speed_up else label
                axes.barh(row, length, 0.7, color=colour)
                end = max(length, 1) + _GAP
                axes.text(end, row, label, va="center", color=colour, weight="bold")
            row += 1
    axes.set_yticks(list(titles), list(titles.values()))
    axes.set_xticks([1], ["Inductor"], color=_ORANGE, weight="bold")
    axes.tick_params(length=0)
    axes.spines[:].set_visible(False)


@mpl.rc_context(_STYLE)
def field(runs: Runs) -> Figure:
    """A bar for every workload, in two columns."""
    groups, notes = grouped(runs), footnotes(runs)
    splits = [(groups[:cut], groups[cut:]) for cut in range(1, len(groups))]
    columns = min(splits, key=lambda pair: max(map(_height, pair)))
    rows, signs = max(map(_height, columns)), marks(notes)
    figure = Figure((10, 0.2 * rows + 0.9), layout="constrained")
    figure.suptitle(f"fusedk's speed over Inductor's, on {usual_hardware(runs)}", weight="bold")
    for axes, column in zip(figure.subplots(1, 2), columns, strict=True):
        _draw_column(axes, column, {workload: signs[note] for workload, note in notes.items()})
        axes.set(xlim=(0, 1.3 * _LONGEST_BAR), ylim=(rows - 0.3, 0))
    below = ["Large models have fewer layers.", *(f"{sign} {note}" for note, sign in signs.items())]
    figure.supxlabel(" ".join(below), size=9)
    return figure


@mpl.rc_context(_STYLE)
def serving(runs: list[dict[str, Any]]) -> Figure:
    """A decode step's time against its batch, from what `serving.py --json` has written."""
    figure = Figure((8, 3.2), layout="constrained")
    hardware = " and ".join(sorted({run["hardware"] for run in runs}))
    figure.suptitle(f"Milliseconds for a decode step, on {hardware}", weight="bold")
    for axes, (model, title) in zip(figure.subplots(1, 2), _SERVED.items(), strict=True):
        own = [row for run in runs for row in run["rows"] if row["model"] == model]
        for key, (label, colour) in _LINES.items():
            points = [[row[name] for row in own] for name in ("batch", key)]
            axes.loglog(*points, marker=".", color=colour, label=label, base=2)
        axes.set(title=title, xlabel="Batch")
        axes.spines[["top", "right"]].set_visible(False)
        for axis in (axes.xaxis, axes.yaxis):
            axis.set_major_formatter("{x:g}")
    figure.axes[0].legend(frameon=False)
    return figure


@mpl.rc_context(_STYLE)
def save(figure: Figure, path: Path, description: str | None = None) -> None:
    figure.savefig(path, transparent=True, metadata={"Date": None, "Description": description})


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("results", nargs="+", type=Path, help="the oldest first")
    parser.add_argument("--output", type=Path, default=Path("chart.svg"))
    args = parser.parse_args()
    if not (runs := merged(args.results)):
        raise SystemExit("no file sets fusedk beside Inductor")
    save(field(runs), args.output)
    print(f"{args.output}: {len(runs)} workloads")


if __name__ == "__main__":
    main()
