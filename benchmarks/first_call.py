"""Time a cold first call on Llamas of several depths, each in a process of its own.

    python benchmarks/first_call.py 4 32 --contenders optimize,fusedk,inductor

The layers are those of Llama 3.2 1B. A call is a decode step against a static cache, or with
`--generate` eight new tokens. It includes the import of the compiler.
"""

import argparse
import os
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from itertools import product
from multiprocessing import get_context

import torch
import transformers as hf
from steps import keep_caches_at
from yardstick import MODELS


@torch.no_grad()
def _seconds(contender: str, layers: int, args: argparse.Namespace, folder: str) -> float:
    keep_caches_at(os.path.join(folder, f"{contender}{layers}"))
    with torch.device(args.device):
        config = MODELS[args.model](num_hidden_layers=layers)
        model = hf.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
        cache, prompt = hf.StaticCache(config=config, max_cache_len=256), torch.arange(16)[None]
        model(prompt, past_key_values=cache)
    start = time.perf_counter()
    if contender == "optimize":
        import fusedk

        fusedk.optimize(model)
    else:
        model.forward = torch.compile(model.forward, backend=contender)
    if args.generate:
        model.generate(prompt, min_new_tokens=8, max_new_tokens=8, pad_token_id=0).cpu()
    else:
        model(prompt[:, :1].clone(), past_key_values=cache).logits.cpu()
    return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("layers", type=int, nargs="+")
    parser.add_argument("--contenders", default="optimize,inductor")
    parser.add_argument("--model", default="llama-1b", choices=MODELS)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--generate", action="store_true")
    parser.add_argument("--workers", type=int, default=1)
    args = parser.parse_args()
    cases = list(product(args.contenders.split(","), args.layers))
    pool = ProcessPoolExecutor(args.workers, get_context("spawn"), max_tasks_per_child=1)
    with tempfile.TemporaryDirectory() as folder, pool:
        jobs = [pool.submit(_seconds, *case, args, folder) for case in cases]
        for (contender, layers), job in zip(cases, jobs, strict=True):
            print(f"{contender:10} {layers:3} layers {job.result():6.1f} s", flush=True)


if __name__ == "__main__":
    main()
