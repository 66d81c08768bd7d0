"""Decode on the CPU from compressed-tensors checkpoints, through `fusedk.optimize`.

    python benchmarks/packed.py
    python benchmarks/packed.py --llama-bench PATH --gguf bf16.gguf q8_0.gguf q4_0.gguf

Every linear layer is rounded to nearest in groups of 32, as in llama.cpp's Q8_0 and Q4_0. The
output layer is untied from the embedding and rounded too. The contenders take turns, and a figure
is the median of three rates, each over 128 tokens after a prompt of one.
"""

import argparse
import json
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import transformers as hf
from compressed_tensors.compressors import ModelCompressor
from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config

import fusedk

_TOKENS, _GROUP, _ROUNDS = 128, 32, 3


def loaded(name: str, bits: int) -> Any:
    model = hf.AutoModelForCausalLM.from_pretrained(name, dtype=torch.bfloat16)
    if bits == 16:
        return model
    model.config.tie_word_embeddings = False
    model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight.detach().clone())
    scheme = {"num_bits": bits, "strategy": "group", "group_size": _GROUP}
    groups = {"layers": {"targets": ["Linear"], "weights": scheme}}
    apply_quantization_config(model, QuantizationConfig(config_groups=groups))
    for layer in model.modules():
        if isinstance(layer, torch.nn.Linear):
            peaks = layer.weight.detach().unflatten(1, (-1, _GROUP)).abs().amax(-1)
            layer.weight_scale.data = peaks.clamp(min=1e-6) / (2 ** (bits - 1) - 0.5)
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(folder)
        compressor.update_config(folder)
        return hf.AutoModelForCausalLM.from_pretrained(folder)


def our_rate(model: Any) -> float:
    ids, start = torch.ones(1, 1, dtype=torch.long), time.perf_counter()
    model.generate(ids, min_new_tokens=_TOKENS, max_new_tokens=_TOKENS, do_sample=False)
    return _TOKENS / (time.perf_counter() - start)


def their_rate(program: str, file: str) -> float:
    sizes = ["-p", "0", "-n", str(_TOKENS), "-r", "1", "-t", str(torch.get_num_threads())]
    command = [program, "-m", file, "-o", "json", *sizes]
    return json.loads(subprocess.run(command, check=True, capture_output=True).stdout)[0]["avg_ts"]


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--llama-bench", help="llama.cpp's program, built for this processor")
    parser.add_argument("--gguf", nargs=3, help="the same model in 16, 8 and 4 bits")
    args = parser.parse_args()
    print(f"{args.model}, {torch.get_num_threads()} threads, torch {torch.__version__}, tokens/s")
    for place, bits in enumerate((16, 8, 4)):
        contenders: dict[str, Callable[[], float]] = {
            "fusedk": partial(our_rate, fusedk.optimize(loaded(args.model, bits)))
        }
        if args.llama_bench:
            contenders["llama.cpp"] = partial(their_rate, args.llama_bench, args.gguf[place])
        rounds = [[rate() for rate in contenders.values()] for _ in range(1 + _ROUNDS)][1:]
        rates = map(statistics.median, zip(*rounds, strict=True))
        shown = (f"{name} {rate:.1f}" for name, rate in zip(contenders, rates, strict=True))
        print(f"{bits:2} bits:", *shown, flush=True)


if __name__ == "__main__":
    main()
