"""What many prompt lengths cost a model that is compiled with `dynamic=True`.

    python benchmarks/lengths.py llama-1b
    python benchmarks/lengths.py smollm2 --backend inductor --device cpu --most 256

The lengths are seeded and all differ, and the longest comes first. `graphs` counts Dynamo's
compilations and `kernels` fusedk's, from an empty cache. Memory is in MiB.
"""

import argparse
import os
import random
import tempfile
import time
from pathlib import Path

import torch
from torch._dynamo.utils import counters
from yardstick import MODELS, build, stored_kernels, tokens

_LENGTHS, _REPORT_EVERY = 200, 50


def measure(name: str, backend: str, device: str, most: int) -> None:
    model = torch.compile(build(name), backend=backend, dynamic=True)
    lengths = [most, *random.Random(0).sample(range(2, most), _LENGTHS - 1)]
    start = time.perf_counter()
    for count, length in enumerate(lengths, 1):
        model(tokens(1, length), use_cache=False, logits_to_keep=1).logits.sum().item()
        if count == 1 or count % _REPORT_EVERY == 0:
            pages = int(Path("/proc/self/statm").read_text().split()[1])
            host = pages * os.sysconf("SC_PAGE_SIZE") / 2**20
            held = torch.cuda.memory_reserved() / 2**20 if device == "cuda" else 0
            graphs, seconds = counters["stats"]["unique_graphs"], time.perf_counter() - start
            figures = f"{graphs:7}{len(stored_kernels()):8}{host:10.0f}{held:8.0f}{seconds:8.1f}"
            print(f"{backend:9}{count:7}{figures}", flush=True)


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
    print("backend  lengths graphs kernels  resident  device seconds")
    with tempfile.TemporaryDirectory() as cache, torch.device(args.device), torch.no_grad():
        os.environ.update(FUSEDK_CACHE_DIR=cache, YARDSTICK_DTYPE="bfloat16")
        measure(args.model, args.backend, args.device, args.most)


if __name__ == "__main__":
    main()
