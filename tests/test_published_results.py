"""The manual shows the saved speeds, and a new run replaces them workload by workload."""

import json
import shutil
from importlib import import_module
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


@pytest.fixture
def script(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    return import_module


@pytest.fixture
def copy(script, tmp_path):
    for name in ("docs", "benchmarks/results"):
        shutil.copytree(ROOT / name, tmp_path / name)
    shutil.copy(ROOT / "README.md", tmp_path)
    return script("publish").Manual(tmp_path)


@pytest.fixture
def run(tmp_path):
    """Saves what `measure.py` would. A contender has its milliseconds, or its failure."""

    def save(workload, hardware="a GPU", **contenders):
        rows = [
            {"workload": workload, "contender": name, "hardware": hardware}
            | {"failure" if isinstance(result, str) else "ms": result}
            for name, result in contenders.items()
        ]
        path = tmp_path / f"{len(list(tmp_path.iterdir()))}.json"
        path.write_text(json.dumps(rows))
        return path

    return save


def test_the_manual_is_current(script):
    assert script("publish").Manual(ROOT).stale() == [], "run python benchmarks/publish.py"


def test_a_new_run_makes_the_manual_stale_until_it_is_published(copy, run):
    before = json.loads(copy.field.read_text())
    new = run("swin", inductor=12, fusedk=16)
    copy.field.write_text(json.dumps([*before, *json.loads(new.read_text())]))
    assert {path.name for path in copy.stale()} == {"README.md", "benchmarks.md", "field.svg"}

    copy.field.write_text(json.dumps(before))
    copy.publish([new])
    assert copy.stale() == []
    page = (copy.root / "docs" / "benchmarks.md").read_text()
    assert "| 12.0 | 16.0 | 0.75 |" in page and "† On a GPU." in page
    others = [row for row in json.loads(copy.field.read_text()) if row["workload"] != "swin"]
    assert others == [row for row in before if row["workload"] != "swin"]


def test_a_table_stands_once(copy):
    (copy.root / "docs" / "more.md").write_text("<!-- results: gemm -->\n<!-- end -->\n")
    with pytest.raises(SystemExit, match="exactly once: gemm"):
        copy.stale()


def test_contenders_of_different_runs_are_never_mixed(script, run):
    def times(*runs):
        rows = script("field_results").merged(runs)["flux"]
        return {name: row.get("ms") for name, row in rows.items()}

    old = run("flux", eager=9, inductor=6, fusedk=4)
    assert times(old, run("flux", inductor=5, fusedk=3)) == {"inductor": 5, "fusedk": 3}
    assert times(old, run("flux", inductor=5, fusedk="Error")) == {"inductor": 5, "fusedk": None}
    for useless in ({"fusedk": 1}, {"all": "it hung"}, {"inductor": "late", "fusedk": "late"}):
        assert times(old, run("flux", **useless)) == {"eager": 9, "inductor": 6, "fusedk": 4}


def test_foreign_results_are_refused(script, run):
    merged = script("field_results").merged
    with pytest.raises(SystemExit, match="does not list unknown"):
        merged([run("unknown", inductor=2, fusedk=1)])
    with pytest.raises(SystemExit, match="is from yardstick"):
        merged([ROOT / "benchmarks" / "results" / "yardstick" / "decode.json"])


def test_the_chart_has_every_workload_with_its_bar_or_its_reason(script, run):
    runs = [run("flux", inductor=6, fusedk=4), run("swin", inductor=3, fusedk=4)]
    runs += [run("wan", inductor="late", fusedk=4), run("minilm", inductor=1, fusedk="Error")]
    results = script("field_results")
    columns = script("chart").field(results.merged(runs)).axes
    texts = [text.get_text() for axes in columns for text in axes.texts]
    workloads = sum(len(group.comparisons) for group in results.grouped({}))
    assert sorted(bar.get_width() for axes in columns for bar in axes.patches) == [0.75, 1.5]
    assert {"Inductor took too long to compile", "fusedk failed"} <= set(texts)
    assert texts.count("not measured") == workloads - len(runs)
