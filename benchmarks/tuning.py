"""Measure the tuning results that ship with fusedk, and judge the predictor that they feed.

    python benchmarks/tuning.py ship        # Measure all, and write the results into the package.
    python benchmarks/tuning.py fit         # Only fit the shipped predictors again. Needs no GPU.
    python benchmarks/tuning.py measure gemm product-NN    # Only some, into the cache.
    python benchmarks/tuning.py judge gemm product-NN

`measure` skips what the cache already holds, so an interrupted `ship` goes on where it stopped.
"""

import argparse
import os
import random
import statistics
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, get_args

import torch

from fusedk import ops, templates
from fusedk.lowering.configs import predictor, results
from fusedk.lowering.configs.choice import Choice, Family
from fusedk.lowering.kernels.records import Step
from fusedk.lowering.regions.planner import plan
from fusedk.lowering.regions.tuning_sessions import tuning
from fusedk.lowering.runtime import cuda
from fusedk.lowering.runtime.platform import Device, runtime_for
from fusedk.lowering.runtime.targets import default_device
from fusedk.lowering.tuning import fitting
from fusedk.lowering.tuning.sessions import Finding, Session

_LEAST, _MOST = 16, 16384
_FITTING_SEED, _JUDGING_SEED, _JUDGED = 1, 2, 30
_CUBES = (4096, 1024, 256)  # Searched thoroughly, and first: their winners start other searches.
_PRODUCT = templates.product()
_REDUCTIONS = [templates.reduce(torch.mul, dim=dim) for dim in (0, 1)]
_SHIPPED_FOR = [cuda.describe((9, 0), 132, "NVIDIA H100 80GB HBM3")]


def product(layout: str, m: int, n: int, k: int) -> None:
    a = torch.randn(m, k) if layout[0] == "N" else torch.randn(k, m).T
    b = torch.randn(k, n) if layout[1] == "N" else torch.randn(n, k).T
    _PRODUCT(a, b)


def gemm(m: int, n: int, k: int) -> None:
    """TMA needs whole vectors, and 16 rows would be another family's work."""
    n, k = n + -n % 8, k + -k % 8
    ops.linear(*(torch.randn(rows, k, dtype=torch.bfloat16) for rows in (max(m, 17), n)))


def reduction(dim: int, m: int, n: int, _: int) -> None:
    matrix = torch.randn(m, n)
    _REDUCTIONS[dim](matrix, torch.randn(matrix.shape[dim]).unsqueeze(1 - dim))


# Each with the number of sizes that are measured.
SWEEPS: dict[str, tuple[Callable[[int, int, int], None], int]] = {
    "gemm": (gemm, 200),
    "product-NN": (partial(product, "NN"), 200),
    "product-NT": (partial(product, "NT"), 200),
    "product-TN": (partial(product, "TN"), 160),
    "product-TT": (partial(product, "TT"), 160),
    "reduce-columns": (partial(reduction, 0), 80),
    "reduce-rows": (partial(reduction, 1), 80),
}


def sizes(name: str, seed: int, count: int) -> Iterator[list[int]]:
    dice = random.Random(f"{name} {seed}")
    for _ in range(count):
        yield [round(_LEAST * (_MOST / _LEAST) ** dice.random()) for _ in range(3)]


def searched(session: Session, run: Callable[[], object]) -> list[Finding]:
    with tuning(session):
        run()
    for x in session.findings:
        times = f"{x.microseconds_before:9.1f} us {x.origin}, {x.microseconds_after:9.1f} us best"
        print(x.family, x.sizes, times, f"of {x.tried}:", *x.after.values(), flush=True)
    return session.findings


def measure(name: str, seconds: float) -> None:
    run, count = SWEEPS[name]
    for side in _CUBES:
        searched(Session(6 * seconds, keeps_measured=True), partial(run, side, side, side))
    for size in sizes(name, _FITTING_SEED, count):
        searched(Session(seconds / 2, keeps_measured=True), partial(run, *size))


def judge(name: str, seconds: float) -> None:
    """Nothing is stored, so each size is new to the predictor."""
    findings = [
        finding
        for size in sizes(name, _JUDGING_SEED, _JUDGED)
        for finding in searched(Session(4 * seconds, stores=False), partial(SWEEPS[name][0], *size))
    ]
    ratios = [x.microseconds_before / x.microseconds_after for x in findings]
    predicted = sum(x.origin == "predicted" for x in findings)
    mean, worst = statistics.geometric_mean(ratios), max(ratios)
    print(f"{name} on {torch.cuda.get_device_name()}: {predicted} of {len(ratios)} sizes predicted")
    print(f"{name}: {mean:.3f} times the best found, and at worst {worst:.2f}")


def write_shipped(device: Device) -> None:
    for family in get_args(Family):
        measured = results.results_for(device, family)
        if ordered := sorted(measured.all(), key=lambda result: result.key):
            folder = results.folder_in(results.shipped_folder(), measured.device, family)
            folder.mkdir(parents=True, exist_ok=True)
            (folder / "results.json").write_text(results.as_text(measured.device, ordered))
            print(f"wrote {len(ordered)} results to {folder}")


def swept_choices(device: Device) -> list[Choice[Any]]:
    """A problem for each predictor that the sweeps feed. The product's layouts share one."""
    matrix = torch.empty(1024, 1024, device="meta")
    arguments = ops.linear.bind(matrix.bfloat16(), matrix.bfloat16())
    step = Step(ops.linear, arguments, ops.linear.layout(arguments))
    plans = [plan([step], step.results, device, "own")]
    plans.append(_PRODUCT.plan([matrix, matrix], None, device)[1])
    for dim, kernel in enumerate(_REDUCTIONS):
        plans.append(kernel.plan([matrix, matrix[0].unsqueeze(1 - dim)], None, device)[1])
    return [launch.choice for launches in plans for launch in launches if launch.choice]


def fit_shipped(device: Device) -> None:
    """From the shipped files alone, so that anyone can repeat it."""
    for choice in swept_choices(device):
        name = choice.results.device
        folder = results.folder_in(results.shipped_folder(), name, choice.family)
        shipped = results.Results(name, [folder])
        if len(lessons := fitting.lessons(choice, shipped)) >= predictor.FEWEST_PROBLEMS:
            trees = fitting.fit(choice, lessons)
            for outdated in folder.glob("*.trees"):
                outdated.unlink()
            (path,) = predictor.files(choice, shipped)
            path.write_bytes(trees.as_bytes())
            print(f"wrote what {len(lessons)} results teach to {path}")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("action", choices=("ship", "fit", "measure", "judge"))
    parser.add_argument("names", nargs="*", help=", ".join(SWEEPS))
    parser.add_argument("--seconds", type=float, default=1, help="scales the time of each search")
    args = parser.parse_args()
    if unknown := set(args.names).difference(SWEEPS):
        parser.error(f"unknown: {', '.join(unknown)}")
    if args.action == "fit":
        for device in _SHIPPED_FOR:
            fit_shipped(device)
        return
    if args.action != "judge":
        os.environ["FUSEDK_SHIPPED_TUNING"] = "0"
    with torch.device("cuda"):
        for name in args.names or SWEEPS:
            (judge if args.action == "judge" else measure)(name, args.seconds)
    if args.action == "ship":
        device = runtime_for(default_device()).device
        write_shipped(device)
        fit_shipped(device)


if __name__ == "__main__":
    main()
