"""Files that fusedk 0.1.0 wrote still serve. They are in saved/, and are never written again.

The reports are what `fusedk report --json` printed for saved/model.py, beside their text. The tuner
stored the results for an emulated H100, whose times were made up.
"""

import json
import shutil
from pathlib import Path

import pytest
from typer.testing import CliRunner

from fusedk import Report
from fusedk.cli import app
from fusedk.lowering import ops
from fusedk.lowering.configs import results
from fusedk.lowering.runtime import cuda
from support.planning import meta, planner_of

SAVED = Path(__file__).with_name("saved") / "0.1.0"
H100 = cuda.describe((9, 0), 132, "NVIDIA H100 80GB HBM3")
CALLS = {
    "norm": (ops.rms_norm, meta(32, 2048), meta(2048)),
    "few rows": (ops.linear, meta(2, 512), meta(256, 512)),
    "gemm": (ops.linear, meta(128, 256), meta(256, 256)),
}
pytestmark = pytest.mark.filterwarnings("error:fusedk ignores")


@pytest.fixture
def cache(tmp_path, monkeypatch):
    shutil.copytree(SAVED / "tuning", tmp_path / "tuning")
    monkeypatch.setenv("FUSEDK_CACHE_DIR", str(tmp_path))
    return tmp_path


def file_of(family, root):
    (path,) = root.glob(f"tuning/v1/*/{family.replace(' ', '-')}/*.json")
    return path


@pytest.mark.parametrize("family", CALLS)
def test_a_stored_winner_is_used(cache, family):
    (stored,) = json.loads(file_of(family, SAVED).read_text())["results"]
    (launch,) = planner_of(*CALLS[family])(H100)
    config, origin = launch.choice.decision
    assert origin == "measured" and config != launch.choice.default
    assert vars(config) == dict(zip(stored["parameters"], stored["timings"][0][:-1], strict=True))


@pytest.mark.parametrize("family", CALLS)
def test_a_result_opens_whole_and_is_stored_as_it_was(cache, monkeypatch, family):
    monkeypatch.setenv("FUSEDK_SHIPPED_TUNING", "0")
    known, path = results.results_for(H100, family), file_of(family, cache)
    (result,) = known.all()
    path.unlink()
    known.store(result)
    assert path.read_bytes() == file_of(family, SAVED).read_bytes()


@pytest.mark.parametrize("name", ["report", "report_verified_and_timed"])
def test_a_report_is_shown_whole(name):
    data = json.loads((SAVED / f"{name}.json").read_text())
    report = Report(data, [])
    assert report.to_dict() == data
    assert set((SAVED / f"{name}.txt").read_text().split()) <= set(repr(report).split())
    page = report.to_html()
    for site in data["sites"]:
        assert (site["kernel"] or site["reason"]) in page


def assert_extends(new, old, path="the report"):
    """Within a version, keys may be added and a reason may be reworded."""
    if isinstance(old, dict):
        for key, value in old.items():
            assert key in new, f"{path} has lost {key}"
            if key != "reason" or value is None:
                assert_extends(new[key], value, f"{path}.{key}")
    elif isinstance(old, list):
        assert len(new) == len(old), path
        for index, pair in enumerate(zip(new, old, strict=True)):
            assert_extends(*pair, f"{path}[{index}]")
    else:
        assert new == old, path


def test_a_new_report_compares_with_a_saved_one(monkeypatch):
    monkeypatch.chdir(SAVED.parents[2])
    old = json.loads((SAVED / "report.json").read_text())
    flags = ["--device", "cuda", "--dtype", "bfloat16", "--json"]
    done = CliRunner().invoke(app, ["report", old["target"], *flags], catch_exceptions=False)
    new = json.loads(done.stdout)
    assert_extends(new, old)
