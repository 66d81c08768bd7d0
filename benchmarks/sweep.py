"""Time seeded random single sites beside Inductor, and list those on which fusedk is slower.

    python benchmarks/sweep.py --sites 300 --seed 0 --workers 14
    python benchmarks/sweep.py --sites 40 --device cpu --shrink 8

The workers compile side by side. Once all have, each in turn times its sites, with the two backends
taking turns. A site counts as slower if a second, longer timing finds it over 5% slower. On a GPU
the times are the device's and the host's together, as a program without CUDA graphs has them.
"""

import argparse
import math
import statistics
import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from random_sites import Site, site_for
from turns import in_turns

BACKENDS = ("inductor", "fusedk")
_ROUNDS, _MORE_ROUNDS = 7, 25
_ROUND_SECONDS = {"cuda": 0.004, "cpu": 0.03}
SLOWER, _BEHIND = 1.05, 1.03
Step = Callable[[], object]


class Timing(NamedTuple):
    seed: int
    name: str
    theirs: float  # Seconds. Both are NaN if either backend has failed.
    ours: float


def _step(site: Site, compiled: Callable[..., torch.Tensor]) -> Step:
    leaves = [x for x in site.arguments if x.requires_grad]
    incoming = torch.randn_like(compiled(*site.arguments))
    if not site.trains:
        return partial(compiled, *site.arguments)
    return lambda: torch.autograd.grad(compiled(*site.arguments), leaves, incoming)


def _seconds(step: Step, calls: int, device: str) -> float:
    synchronise = getattr(torch, device).synchronize
    synchronise()
    start = time.perf_counter()
    for _ in range(calls):
        step()
    synchronise()
    return (time.perf_counter() - start) / calls


def _warm(steps: Sequence[Step], device: str) -> None:
    for step in steps:
        _seconds(step, 2, device)


def _times(steps: Sequence[Step], device: str, rounds: int) -> list[float]:
    calls = max(round(_ROUND_SECONDS[device] / _seconds(steps[0], 1, device)), 1)
    times: dict[Step, list[float]] = {step: [] for step in steps}
    for turn in range(rounds):
        for step in reversed(steps) if turn % 2 else steps:
            times[step].append(_seconds(step, calls, device))
    return list(map(statistics.median, times.values()))


def confirmed_times(steps: Sequence[Step], device: str) -> list[float]:
    """The seconds of Inductor's step and of fusedk's, from a longer timing if fusedk is behind."""
    _warm(steps, device)
    theirs, ours = _times(steps, device, _ROUNDS)
    return _times(steps, device, _MORE_ROUNDS) if ours > _BEHIND * theirs else [theirs, ours]


def _compile(site: Site, device: str) -> list[Any]:
    compiled = [torch.compile(site.function, backend=x, dynamic=False) for x in BACKENDS]
    _warm([_step(site, function) for function in compiled], device)
    return compiled


def _time(seed: int, site: Site, compiled: Sequence[Any], device: str) -> Timing:
    steps = [_step(site, function) for function in compiled]
    return Timing(seed, site.name, *confirmed_times(steps, device))


def _prepare(device: str, shrink: int, seed: int) -> Callable[[], Timing]:
    """A site's tensors are drawn again to be timed, since all together would not fit."""
    try:
        compiled = _compile(site_for(seed, device, shrink), device)
    except Exception as error:
        return partial(Timing, seed, f"FAILED: {error}".splitlines()[0], math.nan, math.nan)
    return lambda: _time(seed, site_for(seed, device, shrink), compiled, device)


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--sites", type=int, default=300)
    parser.add_argument("--seed", type=int, default=0, help="that of the first site")
    parser.add_argument("--only", type=int, nargs="+", help="the seeds of single sites")
    parser.add_argument("--device", default="cuda", choices=("cuda", "cpu"))
    parser.add_argument("--shrink", type=int, default=1, help="divides the largest sizes")
    parser.add_argument("--workers", type=int, default=1, help="processes that compile")
    args = parser.parse_args()
    seeds = args.only or range(args.seed, args.seed + args.sites)
    timings = in_turns(partial(_prepare, args.device, args.shrink), seeds, args.workers)

    hardware = torch.cuda.get_device_name() if args.device == "cuda" else "CPU"
    print(f"{hardware}, torch {torch.__version__}\nseed  inductor_us  fusedk_us  speed-up")
    timed = [x for x in timings if not math.isnan(x.ours)]
    slower = [x.seed for x in timed if x.ours > SLOWER * x.theirs]
    for seed, name, theirs, ours in timings:
        figures = f"{seed:4} {1e6 * theirs:12.1f} {1e6 * ours:10.1f} {theirs / ours:9.2f}"
        print(figures, "SLOWER" * (seed in slower), name)
    mean = statistics.geometric_mean(x.theirs / x.ours for x in timed)
    print(f"geometric mean {mean:.2f}; slower: {slower or 'none'}")
    return int(bool(slower) or len(timed) < len(timings))


if __name__ == "__main__":
    raise SystemExit(main())
