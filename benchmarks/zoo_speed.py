"""Time each small model of the tests' zoo on a CPU, beside Inductor, in inference and in training.

    PYTHONPATH=tests python benchmarks/zoo_speed.py
    PYTHONPATH=tests python benchmarks/zoo_speed.py llama bert --modes training

The two backends take turns. A model counts as slower if it is over 5% slower.
"""

import argparse
import statistics
from collections.abc import Callable
from typing import Any

import torch
from sweep import BACKENDS, SLOWER, Step, confirmed_times

from support.zoo import ZOO

_MODES = ("inference", "training")


def _step(name: str, backend: str, trains: bool) -> Step:
    torch.manual_seed(0)
    model, inputs = ZOO[name].build("eager", "cpu")
    compiled: Callable[..., Any] = torch.compile(model.train(trains), backend=backend)

    def train() -> None:
        model.zero_grad()
        compiled(**inputs)[0].square().mean().backward()

    return train if trains else torch.no_grad()(lambda: compiled(**inputs))


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("names", nargs="*", default=list(ZOO))
    parser.add_argument("--modes", nargs="+", choices=_MODES, default=_MODES)
    args = parser.parse_args()
    print(f"torch {torch.__version__}, {torch.get_num_threads()} threads")
    print(f"{'model':24} inductor_us  fusedk_us  speed-up")
    ratios = []
    for mode in args.modes:
        for name in args.names:
            torch.compiler.reset()
            steps = [_step(name, backend, mode == "training") for backend in BACKENDS]
            theirs, ours = confirmed_times(steps, "cpu")
            ratios.append(theirs / ours)
            figures = f"{1e6 * theirs:11.0f} {1e6 * ours:10.0f} {theirs / ours:9.2f}"
            print(
                f"{f'{name}, {mode}':24}", figures, "SLOWER" * (ours > SLOWER * theirs), flush=True
            )
    print(f"geometric mean {statistics.geometric_mean(ratios):.2f}")
    return int(min(ratios) * SLOWER < 1)


if __name__ == "__main__":
    raise SystemExit(main())
