"""Time seeded random single sites beside Inductor, and list those on which fusedk is slower.

    python benchmarks/sweep.py --sites 300 --seed 0 --workers 14
    python benchmarks/sweep.py --sites 40 --device cpu --shrink 8

The workers only fill the compile caches. One process then times every site, with the two backends
taking turns. A site counts as slower if it is over 5% slower in each of two such timings. On a GPU
the times are the device's and the host's together, as a program without CUDA graphs has them.
"""

import argparse
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context

import torch
from random_sites import Site, site_for

_BACKENDS = ("inductor", "fusedk")
_ROUNDS, _ROUND_SECONDS = 7, 0.01
_SLOWER = 1.05


def _step(site: Site, backend: str) -> Callable[[], object]:
    compiled = torch.compile(site.function, backend=backend, dynamic=False)
    leaves = [x for x in site.arguments if x.requires_grad]
    incoming = torch.randn_like(compiled(*site.arguments))
    if not site.trains:
        return partial(compiled, *site.arguments)
    return lambda: torch.autograd.grad(compiled(*site.arguments), leaves, incoming)


def _seconds(step: Callable[[], object], calls: int, device: str) -> float:
    synchronise = getattr(torch, device).synchronize
    synchronise()
    start = time.perf_counter()
    for _ in range(calls):
        step()
    synchronise()
    return (time.perf_counter() - start) / calls


def _compiled(device: str, shrink: int, seed: int) -> tuple[Site, list[Callable[[], object]]]:
    torch.compiler.reset()
    site = site_for(seed, device, shrink)
    steps = [_step(site, backend) for backend in _BACKENDS]
    for step in steps:
        _seconds(step, 2, device)
    return site, steps


def _fill_caches(device: str, shrink: int, seed: int) -> None:
    _compiled(device, shrink, seed)
    torch.cuda.empty_cache()


def _times(steps: list[Callable[[], object]], device: str) -> list[float]:
    calls = max(round(_ROUND_SECONDS / _seconds(steps[0], 1, device)), 1)
    rounds = [[_seconds(step, calls, device) for step in steps] for _ in range(_ROUNDS)]
    return [statistics.median(times) for times in zip(*rounds, strict=True)]


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--sites", type=int, default=300)
    parser.add_argument("--seed", type=int, default=0, help="that of the first site")
    parser.add_argument("--device", default="cuda", choices=("cuda", "cpu"))
    parser.add_argument("--shrink", type=int, default=1, help="divides the largest sizes")
    parser.add_argument("--workers", type=int, default=0, help="processes that compile ahead")
    args = parser.parse_args()
    seeds = range(args.seed, args.seed + args.sites)
    if args.workers:
        with ProcessPoolExecutor(args.workers, get_context("spawn")) as pool:
            for seed in seeds:  # A failure shows below, when its site is timed.
                pool.submit(_fill_caches, args.device, args.shrink, seed)

    hardware = torch.cuda.get_device_name() if args.device == "cuda" else "CPU"
    print(f"{hardware}, torch {torch.__version__}\nseed  inductor_us  fusedk_us  speed-up")
    speed_ups, slower = [], []
    for seed in seeds:
        site, steps = _compiled(args.device, args.shrink, seed)
        theirs, ours = _times(steps, args.device)
        if ours > _SLOWER * theirs:
            theirs, ours = _times(steps, args.device)
            slower += [seed] * (ours > _SLOWER * theirs)
        speed_ups.append(theirs / ours)
        figures = f"{seed:4} {1e6 * theirs:12.1f} {1e6 * ours:10.1f} {speed_ups[-1]:9.2f}"
        print(figures, "SLOWER" * (seed in slower), site.name, flush=True)
    print(f"geometric mean {statistics.geometric_mean(speed_ups):.2f}; slower: {slower or 'none'}")
    return int(bool(slower))


if __name__ == "__main__":
    raise SystemExit(main())
