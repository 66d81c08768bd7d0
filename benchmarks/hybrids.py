"""Prefill of small models with linear attention, beside a Llama of the same depth.

    TORCHINDUCTOR_FORCE_DISABLE_CACHES=1 python benchmarks/hybrids.py qwen3.5 fusedk --device cpu

`fusedk` goes through `fusedk.optimize`. The models have four layers that are 512 wide, and random
weights. A time is the least of five, taken in turns with eager.
"""

import argparse
import copy
import time

import torch
import transformers as hf

import fusedk

_SIZES = {"vocab_size": 1000, "hidden_size": 512, "intermediate_size": 1024}
_SIZES |= {"num_hidden_layers": 4, "num_attention_heads": 4, "num_key_value_heads": 2}
_LAYERS = ["mamba", "mlp", "mamba", "attention"]
_CONFIGS = {
    "llama": lambda: hf.LlamaConfig(**_SIZES),
    "qwen3.5": lambda: hf.Qwen3_5TextConfig(
        **_SIZES, head_dim=128, linear_num_value_heads=8, linear_num_key_heads=4
    ),
    "nemotron-h": lambda: hf.NemotronHConfig(
        **_SIZES, mamba_num_heads=16, layers_block_type=_LAYERS
    ),
}


def seconds(model: torch.nn.Module, ids: torch.Tensor) -> float:
    start = time.perf_counter()
    model(ids, use_cache=False).logits[0, 0, 0].item()
    return time.perf_counter() - start


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("model", choices=_CONFIGS)
    parser.add_argument("contender", choices=("inductor", "fusedk"))
    parser.add_argument("--device", default="cuda", choices=("cuda", "cpu"))
    parser.add_argument("--tokens", type=int, default=512)
    args = parser.parse_args()
    with torch.device(args.device):
        model = hf.AutoModelForCausalLM.from_config(_CONFIGS[args.model]()).eval()
        ids = torch.randint(_SIZES["vocab_size"], (1, args.tokens))
    fast = (fusedk.optimize if args.contender == "fusedk" else torch.compile)(copy.deepcopy(model))
    first = seconds(fast, ids)
    rounds = [(seconds(fast, ids), seconds(model, ids)) for _ in range(5)]
    ours, eager = map(min, zip(*rounds, strict=True))
    figures = f"{1e3 * ours:.0f} ms, eager {1e3 * eager:.0f} ms, first call {first:.0f} s"
    print(args.model, args.contender, figures)


if __name__ == "__main__":
    main()
