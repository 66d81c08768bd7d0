"""Compare the report's count of fusedk's launches with the profiler's, on this GPU.

    PYTHONPATH=benchmarks/field python benchmarks/launch_counts.py decode-llama-1b 'train-*'

The workloads are those of the modules `workloads` and `released` on the path. Each has a process,
and as many run side by side as fit in memory. Both counts are of one run of a workload, with all
its steps and any backward pass. The exit status is 1 if any differ.
"""

import argparse
import fnmatch
import importlib
import os
import sys
import traceback
from collections import Counter
from functools import partial
from pathlib import Path
from typing import Any

import torch

KERNELS = {path.stem for path in (Path(__file__).parents[1] / "csrc").glob("*/*.cu")}
WARM_RUNS = 3  # Contests are held, and CUDA graphs recorded, in the first of them.


def run_afresh(job: Any) -> None:
    getattr(job, "reset", lambda: None)()
    job.run()


def profiled(job: Any) -> Counter[str]:
    torch.cuda.synchronize()
    activities = [torch.profiler.ProfilerActivity.CUDA]
    with torch.profiler.profile(activities=activities, acc_events=True) as profile:
        run_afresh(job)
        torch.cuda.synchronize()
    return Counter({row.key: row.count for row in profile.key_averages() if row.key in KERNELS})


def reported(job: Any) -> Counter[str]:
    """The job is not traced itself, so the report is of the functions that it has compiled."""
    import fusedk  # Only after the fork, which nothing of CUDA's may precede.

    untraced = torch.compiler.disable(run_afresh)
    data = fusedk.explain(lambda: untraced(job)).to_dict()
    counts: Counter[str] = Counter()
    for each_pass in filter(None, (data, data["backward"])):
        assert sum(each_pass["kernels"].values()) == each_pass["launches"]
        for kernel, count in each_pass["kernels"].items():
            counts[kernel.rpartition("/")[2]] += count
    return counts


def compare(name: str, workload: Any, _await_turn: Any) -> None:
    """It ends its process, with 0 if the counts agree."""
    try:
        compile_ = importlib.import_module("measure").Compile
        torch.manual_seed(0)
        with torch.device("cuda"):
            job = workload.job(compile_("fusedk", workload.graphs, workload.optimize))
        for _ in range(WARM_RUNS):
            run_afresh(job)
        ran, planned = profiled(job), reported(job)
        lines = [f"{name:24} report {planned.total():6}  profiler {ran.total():6}"] + [
            f"  {kernel:22} report {planned[kernel]:6}  profiler {ran[kernel]:6}"
            for kernel in sorted(planned | ran)
            if planned[kernel] != ran[kernel]
        ]
        agree = planned == ran and ran.total() > 0
    except Exception:
        lines, agree = [f"{name:24} failed", traceback.format_exc(limit=-6)], False
    print("\n".join(lines), flush=True)
    os._exit(int(not agree))


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("names", nargs="+", help="workloads; wildcards work")
    parser.add_argument("--modules", default="workloads,released", help="those with WORKLOADS")
    parser.add_argument("--gib", type=float, default=76, help="the GPU memory to fill")
    parser.add_argument("--wait", type=int, default=480, help="seconds that a workload may take")
    args = parser.parse_args()
    # Neither threads nor CUDA may start before the fork.
    os.environ.update(TORCHINDUCTOR_COMPILE_THREADS="1", PYTORCH_NVML_BASED_CUDA_CHECK="1")
    torch.set_num_threads(1)
    modules = map(importlib.import_module, args.modules.split(","))
    known = {name: workload for module in modules for name, workload in module.WORKLOADS.items()}
    if unknown := [pattern for pattern in args.names if not fnmatch.filter(known, pattern)]:
        parser.error(f"no workload is called {', '.join(unknown)}")
    chosen = {name: known[name] for each in args.names for name in fnmatch.filter(known, each)}
    pool, failures = importlib.import_module("pool"), 0
    tasks = [pool.Task(name, partial(compare, name, x), x.gib) for name, x in chosen.items()]
    for name, status in pool.run(tasks, args.gib, args.wait):
        failures += status != 0
        if status not in (0, 1):
            print(f"{name:24} ended with status {status}")
    print(f"{len(chosen) - failures} of {len(chosen)} agree")
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(main())
