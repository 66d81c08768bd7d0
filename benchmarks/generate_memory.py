"""Watch the memory over many calls of an optimised `generate`, with changing lengths and batches.

python benchmarks/generate_memory.py llama-1b
"""

import argparse
import random
import resource

import torch
import transformers as hf
from steps import tokens
from torch._dynamo.utils import counters
from yardstick import MODELS

import fusedk

_MIB = 2**20


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", choices=[name for name in MODELS if name != "bert"])
    parser.add_argument("--calls", type=int, default=200)
    parser.add_argument("--layers", type=int, default=2)
    parser.add_argument("--device", default="cuda")
    args = parser.parse_args()
    draw = random.Random(0)
    with torch.device(args.device):
        config = MODELS[args.model](num_hidden_layers=args.layers)
        model = hf.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    fusedk.optimize(model)
    print("calls  graphs  allocated_mib  reserved_mib  process_peak_mib")
    for call in range(1, args.calls + 1):
        prompt = tokens(draw.randint(1, 16), draw.randint(8, 512)).to(args.device)
        model.generate(prompt, max_new_tokens=draw.randint(4, 32), do_sample=True, pad_token_id=0)
        if call % 25 == 0:
            held = torch.cuda.memory_allocated() // _MIB, torch.cuda.memory_reserved() // _MIB
            process = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024
            graphs = counters["stats"]["unique_graphs"]
            print(f"{call:5} {graphs:7} {held[0]:14} {held[1]:13} {process:17}", flush=True)


if __name__ == "__main__":
    main()
