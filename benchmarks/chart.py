"""Draw fusedk's speed over Inductor's, from results that `yardstick.py --json` has saved.

    python benchmarks/chart.py benchmarks/results/*.json --output docs/yardstick.svg

A workload is drawn if one file, and so one run, has both its contenders: in decoding those with
CUDA graphs, and otherwise those in the default mode.
"""

import argparse
import json
from collections.abc import Iterable, Iterator
from itertools import groupby
from pathlib import Path
from typing import NamedTuple

import matplotlib as mpl
from matplotlib.figure import Figure

# By the first word of a workload's name: a heading, and the ending of its contenders' names.
KINDS = {
    "decode": ("Decoding, both with CUDA graphs", "-graphs"),
    "prefill": ("Prefill", ""),
    "train": ("Training", ""),
}
LABELS = {
    "bert": "BERT base, padded",
    "gemma2": "Gemma 2 2B, 8 layers",
    "gpt-oss": "gpt-oss, 4 layers",
    "llama-1b": "Llama 3.2 1B",
    "llama-1b-b16": "Llama 3.2 1B, batch 16",
    "llama-1b-loss": "Llama 3.2 1B, loss only",
    "llama-8b": "Llama 3 8B",
    "llama-8b-fp8": "Llama 3 8B, fp8 weights",
    "moe": "Qwen3 MoE, 6 layers",
    "qwen3": "Qwen3 0.6B",
    "qwen3-padded": "Qwen3 0.6B, padded",
}
# The background is clear, and these can be read on white and on black.
GREY, BLUE, ORANGE = "#767d87", "#2f7de1", "#d9730d"
STYLE = {
    "font.size": 10,
    "svg.hashsalt": "fusedk",  # The same results give the same file.
    **dict.fromkeys(["text.color", "ytick.color"], GREY),
}


class Bar(NamedTuple):
    hardware: str
    kind: str
    model: str
    inductor_ms: float
    fusedk_ms: float

    @property
    def speed_up(self) -> float:
        return self.inductor_ms / self.fusedk_ms


def bars_in(path: Path) -> Iterator[Bar]:
    rows = [row for row in json.loads(path.read_text()) if "ms" in row]
    times = {(row["workload"], row["contender"]): row["ms"] for row in rows}
    for workload, hardware in {row["workload"]: row["hardware"] for row in rows}.items():
        kind, _, model = workload.partition("-")
        pair = [times.get((workload, name + KINDS[kind][1])) for name in ("inductor", "fusedk")]
        if all(pair):
            yield Bar(hardware, kind, model, *pair)


def read(paths: Iterable[Path]) -> list[Bar]:
    """No run is silently preferred to another."""
    bars = [bar for path in paths for bar in bars_in(path)]
    if not bars:
        raise SystemExit("no file has both contenders of a workload")
    names = [f"{bar.kind}-{bar.model}" for bar in bars]
    if repeated := {name for name in names if names.count(name) > 1}:
        raise SystemExit(f"several files have {', '.join(sorted(repeated))}; give only one")
    if len(hardware := {bar.hardware for bar in bars}) > 1:
        raise SystemExit(f"the files are of different hardware: {', '.join(sorted(hardware))}")
    return sorted(bars, key=lambda bar: (list(KINDS).index(bar.kind), bar.model))


def milliseconds(time: float) -> str:
    return f"{time:.2f}" if time < 10 else f"{time:.1f}"


def draw(bars: list[Bar]) -> Figure:
    groups = [(kind, list(group)) for kind, group in groupby(bars, lambda bar: bar.kind)]
    heights = [len(group) for _, group in groups]
    figure = Figure((8, 0.26 * len(bars) + 0.4 * len(groups) + 0.9), layout="constrained")
    figure.suptitle(f"fusedk's speed over Inductor's, on {bars[0].hardware}", weight="bold")
    panels = figure.subplots(len(groups), sharex=True, squeeze=False, height_ratios=heights)[:, 0]
    end = 1.16 * max(1, *(bar.speed_up for bar in bars))
    for axes, (kind, group) in zip(panels, groups, strict=True):
        labels = [LABELS.get(bar.model, bar.model) for bar in group]
        axes.barh(labels, [bar.speed_up for bar in group], 0.7, color=BLUE)
        for row, bar in enumerate(group):
            text = f" {bar.speed_up:.2f}\N{MULTIPLICATION SIGN}"
            axes.text(max(bar.speed_up, 1), row, text, va="center", color=BLUE, weight="bold")
        axes.axvline(1, color=ORANGE, linewidth=1.5)
        axes.set(xlim=(0, end), ylim=(len(group) - 0.5, -0.5))
        axes.set_title(KINDS[kind][0], loc="left", size=10, weight="bold")
        times = axes.secondary_yaxis("right")
        times.set_ticks(
            range(len(group)),
            [f"{milliseconds(x.inductor_ms)} → {milliseconds(x.fusedk_ms)} ms" for x in group],
        )
        for each in (axes, times):
            each.spines[:].set_visible(False)
            each.tick_params(length=0)
    panels[-1].set_xticks([1], ["Inductor"], color=ORANGE, weight="bold")
    panels[0].annotate(
        "Inductor → fusedk", (1, 1), (4, 6), xycoords="axes fraction", textcoords="offset points"
    )
    return figure


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("results", nargs="+", type=Path)
    parser.add_argument("--output", type=Path, default=Path("docs/yardstick.svg"))
    args = parser.parse_args()
    bars = read(args.results)
    with mpl.rc_context(STYLE):
        draw(bars).savefig(args.output, transparent=True, metadata={"Date": None})
    print(f"{args.output}: {len(bars)} workloads")


if __name__ == "__main__":
    main()
