"""What many prompt lengths cost a model that is compiled with `dynamic=True`.

    python benchmarks/lengths.py llama-1b
    python benchmarks/lengths.py smollm2 --backend inductor --device cpu --most 256

The lengths are seeded and all differ, and the longest comes first. `graphs` counts Dynamo's
compilations and `kernels` fusedk's, from an empty cache; `compiling` counts the calls that compiled
a kernel. Memory is in MiB. Then each length is run three times more, and its best time is taken.
"""

import argparse
import os
import random
import statistics
import tempfile
import time
from pathlib import Path
from typing import Any

import torch
from steps import tokens
from torch._dynamo.utils import counters
from yardstick import MODELS, build, stored_kernels

_LENGTHS, _REPORT_EVERY = 200, 50


def seconds_for(model: Any, length: int) -> float:
    ids = tokens(1, length)
    start = time.perf_counter()
    model(ids, use_cache=False, logits_to_keep=1).logits.sum().item()
    return time.perf_counter() - start


def count_costs(model: Any, lengths: list[int], device: str) -> None:
    print("lengths graphs kernels compiling  resident  device seconds")
    kernels, seconds = [0], 0.0
    for count, length in enumerate(lengths, 1):
        seconds += seconds_for(model, length)
        kernels.append(len(stored_kernels()))
        if count == 1 or count % _REPORT_EVERY == 0:
            pages = int(Path("/proc/self/statm").read_text().split()[1])
            host = pages * os.sysconf("SC_PAGE_SIZE") / 2**20
            held = torch.cuda.memory_reserved() / 2**20 if device == "cuda" else 0
            graphs, compiling = counters["stats"]["unique_graphs"], len(set(kernels)) - 1
            counts = f"{count:7}{graphs:7}{kernels[-1]:8}{compiling:10}"
            print(f"{counts}{host:10.0f}{held:8.0f}{seconds:8.1f}", flush=True)


def time_repeats(model: Any, lengths: list[int]) -> None:
    seconds = [min(seconds_for(model, length) for _ in range(3)) for length in lengths]
    print(f"A repeated length takes {1e3 * statistics.mean(seconds):.2f} ms, as a mean")


def seeded_lengths(most: int) -> list[int]:
    return [most, *random.Random(0).sample(range(2, most), _LENGTHS - 1)]


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("model", choices=[name for name in MODELS if name != "bert"])
    parser.add_argument("--backend", default="fusedk")
    parser.add_argument("--device", default="cuda", choices=("cuda", "cpu"))
    parser.add_argument("--most", type=int, default=2048, help=f"tokens, over {_LENGTHS}")
    args = parser.parse_args()
    if args.most <= _LENGTHS:
        parser.error(f"--most must be over {_LENGTHS}")
    with tempfile.TemporaryDirectory() as cache, torch.device(args.device), torch.no_grad():
        os.environ["FUSEDK_CACHE_DIR"] = cache
        model = torch.compile(build(args.model), backend=args.backend, dynamic=True)
        lengths = seeded_lengths(args.most)
        count_costs(model, lengths, args.device)
        time_repeats(model, lengths)


if __name__ == "__main__":
    main()
