"""The benchmarks need a GPU to run, but they can at least be imported."""

import os
import subprocess
import sys
import tomllib
from pathlib import Path

FOLDER = Path(__file__).parents[1] / "benchmarks"


def printed_by(code, folder):
    env = os.environ | {"PYTHONPATH": str(Path(__file__).parent)}
    command = [sys.executable, "-c", code]
    done = subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_each_benchmark_finds_what_it_imports():
    names = sorted(path.stem for path in FOLDER.glob("*.py"))
    assert printed_by(f"import {', '.join(names)}; print('all')", FOLDER).endswith("all\n")


def test_the_manual_has_a_title_for_each_field_workload():
    code = "import measure, released, workloads; print(*released.WORKLOADS, *workloads.WORKLOADS)"
    groups = tomllib.loads((FOLDER / "field" / "titles.toml").read_text("utf-8"))
    titled = [name for group in groups.values() for name in group["workloads"]]
    assert sorted(printed_by(code, FOLDER / "field").split()) == sorted(titled)
