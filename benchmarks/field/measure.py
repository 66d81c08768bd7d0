"""Time many whole models under eager, Inductor and fusedk, in little GPU time.

    python benchmarks/field/measure.py workloads,released,others --json run.json
    python benchmarks/field/measure.py workloads 'decode-*' flux --contenders fusedk --profile

A workload has one process, in which its contenders share the weights. As many workloads as fit in
memory compile side by side. Each is timed while the others are paused, its contenders taking turns.
Latency-bound workloads give `inductor` and `fusedk` CUDA graphs. In those marked `optimize`,
`fusedk` goes through `fusedk.optimize`; `fusedk-plain` is always the bare backend. `error` is the
median over rows of the relative distance from eager. `first_call_s` is only a guide, as the
processes slow one another: `yardstick.py` measures it, and peak memory, properly.
"""

import argparse
import copy
import fnmatch
import importlib
import json
import os
import signal
import statistics
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import pool
import torch

# The modules of workloads also import from the folder above.
sys.path.append(str(Path(__file__).resolve().parents[1]))

from steps import Job, busiest_kernels, keep_caches_at, milliseconds

_ROUNDS, _ENOUGH_MS, _COMPARED_ROWS = 8, 500, 512
Row = dict[str, Any]


@dataclass
class Workload:
    """`job(compile_)` is called for each contender. `gib` is the memory that all of them need."""

    job: Callable[["Compile"], Job]
    gib: float
    graphs: bool = False
    optimize: bool = False
    contenders: tuple[str, ...] | None = None


class Late(BaseException):
    """The time for compiling is over."""


@dataclass
class Compile:
    """Calling it compiles a model or function as the contender does."""

    contender: str
    graphs: bool
    optimize: bool = False

    def adopt(self, model: Any) -> tuple[Any, "Compile | None"]:
        """An optimised twin that needs no more compiling, or else the model and this compiler."""
        if self.optimize and self.contender == "fusedk":
            import fusedk  # Not before the process has forked.

            return fusedk.optimize(twin(model)), None
        return model, self

    def __call__(self, function: Any) -> Any:
        mode = "reduce-overhead" if self.graphs else None
        settings = {
            "inductor": {"mode": mode},
            "inductor-tuned": {"mode": "max-autotune"},
            "fusedk": {"backend": "fusedk", "mode": mode},
            "fusedk-plain": {"backend": "fusedk"},
        }
        if self.contender == "eager":
            return function
        return torch.compile(function, **settings[self.contender])


def twin(model: Any) -> Any:
    """A copy that shares the weights."""
    return copy.deepcopy(model, {id(p): p for p in model.parameters()})


def prepare(workload: Workload, contender: str, row: Row) -> tuple[Job, torch.Tensor]:
    """Compile and warm up. Returns the job, and a sample of its first result's rows."""
    torch.manual_seed(0)
    with torch.device("cuda"):
        job = workload.job(Compile(contender, workload.graphs, workload.optimize))
    torch.manual_seed(0)
    job.reset()
    start = time.perf_counter()
    result = job.run()[job.rows].detach().float()
    result = result.reshape(-1, result.shape[-1])
    result = result[:: max(1, len(result) // _COMPARED_ROWS)].cpu()
    row["first_call_s"] = time.perf_counter() - start
    if contender != "eager":
        milliseconds(job), milliseconds(job)
    torch.cuda.empty_cache()
    return job, result


def late(*_: Any) -> None:
    raise Late


def time_in_turns(jobs: dict[str, Job]) -> dict[str, list[tuple[float, float]]]:
    """The first round only warms up. A slow job sits out once it has run for long enough."""
    times: dict[str, list[tuple[float, float]]] = {contender: [] for contender in jobs}
    for round_ in range(_ROUNDS):
        for contender, job in jobs.items():
            if round_ < 2 or sum(t for t, _ in times[contender]) * job.steps < _ENOUGH_MS:
                times[contender].append(milliseconds(job))
    return {contender: rounds[1:] for contender, rounds in times.items()}


def contend(
    name: str, workload: Workload, args: Any, folder: str, await_turn: Callable[[], None]
) -> None:
    keep_caches_at(os.path.join(folder, name))
    plain_differs = workload.graphs or workload.optimize
    chosen = [
        c for c in workload.contenders or args.contenders if c != "fusedk-plain" or plain_differs
    ]
    hardware = torch.cuda.get_device_name()
    rows = {c: {"workload": name, "contender": c, "hardware": hardware} for c in chosen}
    jobs, results = {}, {}
    # The timer counts this process's own time, so that it rests while another is timed.
    signal.signal(signal.SIGPROF, late)
    signal.setitimer(signal.ITIMER_PROF, args.wait)
    try:
        for contender in chosen:
            try:
                jobs[contender], results[contender] = prepare(workload, contender, rows[contender])
            except Exception as error:
                print(name, contender, traceback.format_exc(), file=sys.stderr)
                message = " ".join(str(error).split())[:200]
                rows[contender]["failure"] = f"{type(error).__name__}: {message}"
        signal.setitimer(signal.ITIMER_PROF, 0)
    except Late:
        pass
    await_turn()
    times = time_in_turns(jobs)
    for contender, row in rows.items():
        if contender not in jobs:
            row.setdefault("failure", "late")
            continue
        row["ms"], row["host_ms"] = map(statistics.median, zip(*times[contender], strict=True))
        if "eager" in results:
            eager = results["eager"]
            errors = (results[contender] - eager).norm(dim=-1) / eager.norm(dim=-1)
            row["error"] = float(errors.nan_to_num(nan=1.0).median())
        # This comes after all timing, as the profiler slows later launches.
        if args.profile and contender != "eager":
            row["kernels"] = busiest_kernels(jobs[contender])
    with open(os.path.join(folder, f"{name}.json"), "w") as out:
        json.dump(list(rows.values()), out)
    os._exit(0)


def race(workloads: dict[str, Workload], args: Any) -> Iterator[list[Row]]:
    """Yields each workload's rows."""
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        tasks = [
            pool.Task(name, partial(contend, name, workload, args, folder), workload.gib)
            for name, workload in workloads.items()
        ]
        for name, _ in pool.run(tasks, args.gib, 2 * args.wait):
            if (path := Path(folder, f"{name}.json")).exists():
                yield json.loads(path.read_bytes())
            else:
                failure = "the process ended or hung"
                yield [{"workload": name, "contender": "all", "failure": failure}]


def summary(row: Row) -> str:
    if "ms" not in row:
        return f"{row['contender']} FAILED {row['failure'][:70]}"
    return f"{row['contender']} {row['ms']:.3f} (error {row.get('error', 0):.3f})"


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("modules", help="modules that have WORKLOADS, with commas")
    parser.add_argument("names", nargs="*", default=["*"], help="workloads; wildcards work")
    parser.add_argument(
        "--contenders", type=lambda text: text.split(","), default=["eager", "fusedk", "inductor"]
    )
    parser.add_argument("--wait", type=int, default=225, help="seconds that a workload may compile")
    parser.add_argument("--gib", type=float, default=76, help="the GPU memory to fill")
    parser.add_argument("--profile", action="store_true", help="also record the busiest kernels")
    parser.add_argument("--json", help="write every figure to this file")
    args = parser.parse_args()
    # With no pool of threads and no CUDA context, forking is safe.
    os.environ.update(TORCHINDUCTOR_COMPILE_THREADS="1", PYTORCH_NVML_BASED_CUDA_CHECK="1")
    torch.set_num_threads(1)
    known = {
        n: w
        for module in args.modules.split(",")
        for n, w in importlib.import_module(module).WORKLOADS.items()
    }
    chosen = {
        n: w for n, w in known.items() if any(fnmatch.fnmatch(n, pattern) for pattern in args.names)
    }
    rows = []
    for new in race(chosen, args):
        rows += new
        print(f"{new[0]['workload']:24}", "; ".join(map(summary, new)), flush=True)
        if args.json:
            with open(args.json, "w") as out:
                json.dump(rows, out, indent=1)
    return int(any("ms" not in row for row in rows))


if __name__ == "__main__":
    sys.exit(main())
