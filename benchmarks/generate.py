"""Time `model.generate` with transformers' default cache, which grows, in new tokens a second.

    python benchmarks/generate.py llama-1b
    python benchmarks/generate.py smollm2 --device cpu --searches greedy

The model's `forward` is compiled with `dynamic=True`; `field/measure.py` times the static cache.
Models have the published shapes and random weights. Each timed call has a longer prompt than the
one before, and a new total length, so the prompt and planning are timed too. `graphs` counts
Dynamo's compilations.
"""

import argparse
import statistics
import time
from typing import Any

import torch
import transformers as hf
from steps import tokens
from torch._dynamo.utils import counters
from yardstick import MODELS, build

# A batch's size, and arguments of `generate`. Batches are padded on the left.
SEARCHES: dict[str, tuple[int, dict[str, Any]]] = {
    "greedy": (1, {}),
    "padded": (8, {}),
    "sampling": (8, {"do_sample": True, "top_k": 50, "temperature": 0.8}),
    "beams": (2, {"num_beams": 4}),
}
CALLS = 5  # The first two warm up.


def seconds(model: Any, batch: int, length: int, new: int, arguments: dict[str, Any]) -> float:
    mask = torch.arange(length) >= torch.linspace(0, length // 2, batch)[:, None]
    ids, mask = (x.to(model.device, torch.long) for x in (tokens(batch, length), mask))
    start = time.perf_counter()
    model.generate(
        ids,
        attention_mask=mask,
        min_new_tokens=new,
        max_new_tokens=new,
        pad_token_id=0,
        **arguments,
    ).tolist()
    return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("model", choices=[name for name in MODELS if name != "bert"])
    parser.add_argument("--contenders", default="eager,inductor,fusedk")
    parser.add_argument("--searches", default=",".join(SEARCHES))
    parser.add_argument("--device", default="cuda", choices=("cuda", "cpu"))
    parser.add_argument("--dtype", default="bfloat16", choices=("bfloat16", "float16", "float32"))
    parser.add_argument("--prompt", type=int, default=128, help="tokens in the first prompt")
    parser.add_argument("--new", type=int, default=64, help="tokens generated for each prompt")
    args = parser.parse_args()
    hardware = torch.cuda.get_device_name() if args.device == "cuda" else "CPU"
    print(
        args.model, hardware, args.dtype, "torch", torch.__version__, "transformers", hf.__version__
    )
    print("contender search      tokens/s  warm_up_s  graphs")
    lengths = [args.prompt + call * args.new for call in range(CALLS)]
    for contender in args.contenders.split(","):
        torch.compiler.reset()
        with torch.device(args.device):
            model = build(args.model, args.dtype)
        if contender != "eager":
            model.forward = torch.compile(model.forward, backend=contender, dynamic=True)
        for search in args.searches.split(","):
            batch, chosen = SEARCHES[search]
            counters.clear()
            times = [seconds(model, batch, n, args.new, chosen) for n in lengths]
            rate, graphs = (
                batch * args.new / statistics.median(times[2:]),
                counters["stats"]["unique_graphs"],
            )
            print(
                f"{contender:10}{search:10}{rate:10.1f}{sum(times[:2]):11.1f}{graphs:8}",
                flush=True,
            )


if __name__ == "__main__":
    main()
