import json
import runpy
from pathlib import Path

import pytest

SCRIPT = Path(__file__).parents[1] / "benchmarks" / "chart.py"
TIMES = {"inductor": 12, "fusedk": 8, "inductor-graphs": 6, "fusedk-graphs": 2}


@pytest.fixture
def chart():
    return runpy.run_path(SCRIPT)


@pytest.fixture
def saved(tmp_path):
    def save(*workloads, hardware="a GPU", failed=None):
        rows = [
            {"workload": workload, "contender": name, "hardware": hardware}
            | ({} if name == failed else {"ms": ms})
            for workload in workloads
            for name, ms in TIMES.items()
        ]
        path = tmp_path / f"{len(list(tmp_path.iterdir()))}.json"
        path.write_text(json.dumps(rows))
        return path

    return save


def test_decoding_compares_graphs_and_a_failed_contender_has_no_bar(chart, saved):
    bars = chart["read"]([saved("train-a", "decode-a"), saved("prefill-a", failed="fusedk")])
    panels = chart["draw"](bars).axes
    assert [[bar.get_width() for bar in axes.patches] for axes in panels] == [[3], [1.5]]


def test_runs_are_not_mixed(chart, saved):
    with pytest.raises(SystemExit, match="several files have train-a"):
        chart["read"]([saved("train-a"), saved("train-a")])
    with pytest.raises(SystemExit, match="different hardware"):
        chart["read"]([saved("train-a"), saved("train-b", hardware="another")])
    with pytest.raises(SystemExit, match="both contenders"):
        chart["read"]([saved("train-a", failed="fusedk"), saved("train-a", failed="inductor")])
