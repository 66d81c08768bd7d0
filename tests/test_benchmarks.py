"""The benchmarks need a GPU to run, but they can at least be imported."""

import os
import subprocess
import sys
import tomllib
from pathlib import Path

FOLDER = Path(__file__).parents[1] / "benchmarks"


def printed_by(code, folder):
    paths = filter(None, [str(Path(__file__).parent), os.environ.get("PYTHONPATH")])
    env = os.environ | {"PYTHONPATH": os.pathsep.join(paths)}
    command = [sys.executable, "-c", code]
    done = subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_each_benchmark_finds_what_it_imports():
    names = sorted(path.stem for path in FOLDER.glob("*.py"))
    assert printed_by(f"import {', '.join(names)}; print('all')", FOLDER).endswith("all\n")


def test_the_manual_has_a_title_for_each_field_workload():
    code = "import measure, others, released, workloads\n"
    code += "print(*others.WORKLOADS, *released.WORKLOADS, *workloads.WORKLOADS)"
    groups = tomllib.loads((FOLDER / "field" / "titles.toml").read_text("utf-8"))
    titled = [name for group in groups.values() for name in group["workloads"]]
    assert sorted(printed_by(code, FOLDER / "field").split()) == sorted(titled)


def test_the_pool_keeps_to_its_memory_and_ends_a_task_that_hangs():
    code = """if True:
        import os, time, pool
        def timed(await_turn):
            await_turn()
            os._exit(7)
        tasks = [pool.Task("small", timed, 4), pool.Task("large", lambda _: time.sleep(600), 6)]
        print(*pool.run(tasks, gib=10, seconds=2))
    """
    assert printed_by(code, FOLDER / "field") == "('large', -9) ('small', 7)\n"
