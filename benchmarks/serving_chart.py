"""Draw a decode step's time against its batch, from results that `serving.py --json` has saved.

python benchmarks/serving_chart.py benchmarks/results/serving/*.json
"""

import argparse
import json
from pathlib import Path
from typing import Any

import matplotlib as mpl
from chart import BLUE, GREY, ORANGE, STYLE
from matplotlib.figure import Figure

_TITLES = {"llama-1b": "Llama 3.2 1B", "llama-8b": "Llama 3 8B, 8 layers"}
_LINES = {"inductor": ("Inductor", ORANGE), "fusedk": ("fusedk", BLUE), "floor": ("Floor", GREY)}


def draw(hardware: str, rows: list[dict[str, Any]]) -> Figure:
    figure = Figure((8, 3.2), layout="constrained")
    figure.suptitle(f"Milliseconds for a decode step, on {hardware}", weight="bold")
    for axes, (model, title) in zip(figure.subplots(1, 2), _TITLES.items(), strict=True):
        own = [row for row in rows if row["model"] == model]
        for key, (label, colour) in _LINES.items():
            points = [[row[name] for row in own] for name in ("batch", key)]
            axes.loglog(*points, marker=".", color=colour, label=label, base=2)
        axes.set(title=title, xlabel="Batch")
        axes.spines[["top", "right"]].set_visible(False)
        for axis in (axes.xaxis, axes.yaxis):
            axis.set_major_formatter("{x:g}")
    figure.axes[0].legend(frameon=False)
    return figure


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", nargs="+", type=Path)
    parser.add_argument("--output", type=Path, default=Path("docs/serving.svg"))
    args = parser.parse_args()
    runs = [json.loads(path.read_text()) for path in args.results]
    if len(hardware := {run["hardware"] for run in runs}) > 1:
        raise SystemExit(f"the files are of different hardware: {', '.join(sorted(hardware))}")
    greys = dict.fromkeys(["xtick.color", "axes.labelcolor", "axes.edgecolor"], GREY)
    with mpl.rc_context(STYLE | greys):
        figure = draw(hardware.pop(), [row for run in runs for row in run["rows"]])
        figure.savefig(args.output, transparent=True, metadata={"Date": None})


if __name__ == "__main__":
    main()
