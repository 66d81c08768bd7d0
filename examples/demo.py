"""Generate text with a pretrained model, in eager PyTorch, under Inductor and under fusedk."""

import argparse
import copy
import statistics
import time
from collections.abc import Callable
from functools import partial

import torch
import transformers as hf
from torch import Tensor

import fusedk


def tokens_per_second(generate: Callable[[], Tensor], tokens: int) -> float:
    start = time.perf_counter()
    generate().cpu()
    return tokens / (time.perf_counter() - start)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--prompt", default="Why is the sky blue?")
    parser.add_argument("--tokens", type=int, default=48)
    parser.add_argument("--dtype", default="float32", choices=["float32", "bfloat16", "float16"])
    args = parser.parse_args()
    if args.tokens < 1:
        parser.error("--tokens must be at least 1")

    device = "cuda" if torch.cuda.is_available() else "cpu"
    tokenizer = hf.AutoTokenizer.from_pretrained(args.model)
    plain = hf.AutoModelForCausalLM.from_pretrained(args.model, dtype=args.dtype).to(device)
    text = args.prompt
    if tokenizer.chat_template:
        turn = [{"role": "user", "content": text}]
        text = tokenizer.apply_chat_template(turn, add_generation_prompt=True, tokenize=False)
    prompt = tokenizer(text, return_tensors="pt").input_ids.to(device)

    model = fusedk.optimize(copy.deepcopy(plain))

    # With a static cache, transformers compiles the step with Inductor. On a CPU it must be told.
    inductor = hf.CompileConfig(mode="reduce-overhead" if device == "cuda" else "default")
    inductor._compile_all_devices = True
    settings = {"min_new_tokens": args.tokens, "max_new_tokens": args.tokens, "do_sample": False}
    eager = partial(plain.generate, prompt, **settings)
    ways = {
        "eager": eager,
        "Inductor": partial(eager, cache_implementation="static", compile_config=inductor),
        "fusedk": partial(model.generate, prompt, **settings),
    }
    tokens = {name: generate()[0, prompt.shape[1] :].tolist() for name, generate in ways.items()}
    rates = {
        name: statistics.median(tokens_per_second(generate, args.tokens) for _ in range(3))
        for name, generate in ways.items()
    }

    cpu = f"{torch.get_num_threads()} CPU threads"
    hardware = torch.cuda.get_device_name() if device == "cuda" else cpu
    print(f"{args.prompt}\n{tokenizer.decode(tokens['fusedk'], skip_special_tokens=True)}\n")
    print(f"On {hardware}, in {args.dtype}, with the prompt's time:")
    for name, rate in rates.items():
        gain = "" if name == "fusedk" else f"; fusedk is {rates['fusedk'] / rate:.2f} times as fast"
        print(f"  {name:8} {rate:7.1f} tokens/s{gain}")
    same = tokens["fusedk"] == tokens["eager"]
    print(f"fusedk's tokens {'are the same as' if same else 'differ from'} eager's.")


if __name__ == "__main__":
    main()
