"""Generate text with a pretrained model, in eager PyTorch, under Inductor and under fusedk."""

import argparse
import statistics
import time
from collections.abc import Callable
from typing import Any

import torch
import transformers as hf
from torch import Tensor

import fusedk
from fusedk.cache_keyword import cache_keyword


class Decoder:
    """Greedy decoding against a static cache. Only the step for one token is compiled."""

    def __init__(self, model: Any, prompt: Tensor, tokens: int, slots: int) -> None:
        self.model, self.prompt, self.tokens = model, prompt, tokens
        self.cache = hf.StaticCache(
            model.config, max_cache_len=max(slots, prompt.shape[1] + tokens + 1)
        )
        self.with_cache = {cache_keyword(model): self.cache, "use_cache": True}

    def step(self, tokens: Tensor) -> Tensor:
        logits = self.model(tokens, **self.with_cache).logits
        return logits[:, -1:].argmax(-1)

    def read_prompt(self) -> Tensor:
        self.cache.reset()
        return self.step(self.prompt)

    def generate(self, step: Callable[[Tensor], Tensor]) -> tuple[list[int], float]:
        """The new tokens, and how many came each second."""
        tokens = [self.read_prompt()]
        tokens[0].cpu()  # The prompt is not part of the time.
        start = time.perf_counter()
        for _ in range(self.tokens):
            tokens.append(step(tokens[-1]).clone())  # A CUDA graph reuses its output.
        generated = torch.cat(tokens, 1)[0].tolist()
        return generated, self.tokens / (time.perf_counter() - start)


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--prompt", default="Why is the sky blue?")
    parser.add_argument("--tokens", type=int, default=48)
    parser.add_argument("--slots", type=int, default=2048, help="the least size of the cache")
    parser.add_argument("--dtype", default="float32", choices=["float32", "bfloat16", "float16"])
    args = parser.parse_args()
    if args.tokens < 1:
        parser.error("--tokens must be at least 1")

    device = "cuda" if torch.cuda.is_available() else "cpu"
    tokenizer = hf.AutoTokenizer.from_pretrained(args.model)
    model = hf.AutoModelForCausalLM.from_pretrained(args.model, dtype=args.dtype).to(device)
    text = args.prompt
    if tokenizer.chat_template:
        turn = [{"role": "user", "content": text}]
        text = tokenizer.apply_chat_template(turn, add_generation_prompt=True, tokenize=False)
    prompt = tokenizer(text, return_tensors="pt").input_ids.to(device)
    decoder = Decoder(model, prompt, args.tokens, args.slots)

    print(fusedk.explain(decoder.step, decoder.read_prompt()), "\nCompiling...", flush=True)
    mode = "reduce-overhead" if device == "cuda" else "default"
    steps = {
        "eager": decoder.step,
        "Inductor": torch.compile(decoder.step, mode=mode),
        "fusedk": torch.compile(decoder.step, backend="fusedk", mode=mode),
    }
    tokens = {name: decoder.generate(step)[0] for name, step in steps.items()}
    rates = {
        name: statistics.median(decoder.generate(step)[1] for _ in range(3))
        for name, step in steps.items()
    }

    cpu = f"{torch.get_num_threads()} CPU threads"
    hardware = torch.cuda.get_device_name() if device == "cuda" else cpu
    print(f"\n{args.prompt}\n{tokenizer.decode(tokens['fusedk'], skip_special_tokens=True)}\n")
    print(f"On {hardware}, in {args.dtype}:")
    for name, rate in rates.items():
        gain = "" if name == "fusedk" else f"; fusedk is {rates['fusedk'] / rate:.2f} times as fast"
        print(f"  {name:8} {rate:7.1f} tokens/s{gain}")
    same = tokens["fusedk"] == tokens["eager"]
    print(f"fusedk's tokens {'are the same as' if same else 'differ from'} eager's.")


if __name__ == "__main__":
    main()
