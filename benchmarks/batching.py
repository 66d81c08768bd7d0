"""Time `generate_batch` on requests of mixed lengths, with `fusedk.optimize` and with `paged|sdpa`.

    python benchmarks/batching.py llama-1b
    python benchmarks/batching.py llama-1b --dtype float32 --requests 32

Prompts have 16 to 512 tokens, and each gets 64 new ones, greedily. The second call is timed, with
new prompts.
"""

import argparse
import random
import time
from typing import Any

import torch
import transformers as hf
from yardstick import MODELS

import fusedk

_NEW_TOKENS, _BLOCK, _BATCH_TOKENS = 64, 256, 4096


def _run(model: Any, requests: int, seed: int) -> tuple[float, list[list[int]]]:
    draw = random.Random(seed)
    prompts = [draw.choices(range(1000, 30000), k=draw.randint(16, 512)) for _ in range(requests)]
    search = hf.GenerationConfig(max_new_tokens=_NEW_TOKENS, do_sample=False, eos_token_id=-1)
    sizes = {"block_size": _BLOCK, "num_blocks": 3 * requests, "max_batch_tokens": _BATCH_TOKENS}
    start = time.perf_counter()
    outputs = model.generate_batch(prompts, search, hf.ContinuousBatchingConfig(**sizes))
    tokens = [output.generated_tokens for output in outputs.values()]
    return sum(map(len, tokens)) / (time.perf_counter() - start), tokens


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("model", choices=MODELS)
    parser.add_argument("--requests", type=int, default=256)
    parser.add_argument("--dtype", default="bfloat16")
    parser.add_argument("--device", default="cuda")
    args = parser.parse_args()
    torch.manual_seed(0)
    with torch.device(args.device):
        options = {"dtype": getattr(torch, args.dtype), "attn_implementation": "paged|sdpa"}
        model = hf.AutoModelForCausalLM.from_config(MODELS[args.model](), **options).eval()
    _run(model, 4, seed=0)
    theirs, wanted = _run(model, args.requests, seed=1)
    _run(fusedk.optimize(model), args.requests, seed=0)
    ours, got = _run(model, args.requests, seed=1)
    same = sum(a == b for a, b in zip(got, wanted, strict=True))
    print(
        f"tokens a second: paged|sdpa {theirs:.0f}, fusedk {ours:.0f}, or {ours / theirs:.1f} times"
    )
    print(f"{same} of {args.requests} requests have the same tokens")


if __name__ == "__main__":
    main()
