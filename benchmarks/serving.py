"""Time a decode step of Llama at each batch size that servers run, beside Inductor and the floor.

    python benchmarks/serving.py --models llama-1b --workers 14 --json llama-1b.json
    python benchmarks/serving.py --dynamic

The models have their published shapes and random weights, but the 8B has 8 of its layers. A step
meets 256 filled slots of a static cache, and both backends have CUDA graphs. The floor is worked
out: the bytes at 3.24 TB/s, or the arithmetic at 798 TFLOP/s.

With `--dynamic`, one compiled step takes a batch that changes on every call.
"""

import argparse
import json
import random
import statistics
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from pathlib import Path
from typing import Any

import torch
import transformers as hf
from steps import Job, milliseconds
from turns import in_turns
from yardstick import MODELS

from fusedk.lowering.kernels.spans import span_of
from fusedk.lowering.runtime.platform import runtime_for

BATCHES = (1, 2, 4, 8, 16, 17, 24, 32, 48, 64, 96, 128, 192, 256)
_LAYERS = {"llama-1b": 16, "llama-8b": 8}
_FILLED, _SLOTS, _STEPS, _ROUNDS = 256, 288, 12, 5
_BYTES_A_MS, _FLOPS_A_MS = 3.24e9, 798e9
Step = Callable[[torch.Tensor, Any], torch.Tensor]


@cache
def _model(name: str) -> Any:
    config = MODELS[name](num_hidden_layers=_LAYERS[name], tie_word_embeddings=True)
    with torch.device("cuda"):
        return hf.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()


def _compiled(name: str, **options: Any) -> Step:
    model = _model(name)

    def step(tokens: torch.Tensor, held: Any) -> torch.Tensor:
        return model(tokens, past_key_values=held).logits

    return torch.no_grad()(torch.compile(step, **options))


def _request(name: str, batch: int) -> tuple[torch.Tensor, Any]:
    config = _model(name).config
    held = hf.StaticCache(config=config, max_cache_len=_SLOTS)
    heads = config.num_key_value_heads, config.head_dim
    held.early_initialization(batch, *heads, torch.bfloat16, torch.device("cuda"))
    for layer in held.layers:
        layer.keys.normal_(), layer.values.normal_()
    return torch.randint(1000, 30000, (batch, 1), device="cuda"), held


def _milliseconds(calls: Sequence[tuple[Step, torch.Tensor, Any]]) -> float:
    def rewind() -> None:
        for held in {id(held): held for *_, held in calls}.values():
            for layer in held.layers:
                layer.cumulative_length.fill_(_FILLED)

    def run() -> torch.Tensor:
        for step, tokens, held in calls:
            logits = step(tokens, held)
        return logits

    return milliseconds(Job(run, len(calls), reset=rewind))[0]


def _in_rounds(*contenders: Sequence[tuple[Step, torch.Tensor, Any]]) -> list[float]:
    rounds = [list(map(_milliseconds, contenders)) for _ in range(_ROUNDS)]
    return [statistics.median(times) for times in zip(*rounds, strict=True)]


def _floor(name: str, batch: int) -> float:
    config, weights = _model(name).config, _model(name).num_parameters()
    cached = 2 * _LAYERS[name] * config.num_key_value_heads * config.head_dim * _FILLED * batch
    return max(2 * (weights + cached) / _BYTES_A_MS, 2 * weights * batch / _FLOPS_A_MS)


def _prepare(case: tuple[str, int, list[str]]) -> Callable[[], dict[str, Any]]:
    name, batch, backends = case
    request = _request(name, batch)
    steps = (_compiled(name, backend=x, mode="reduce-overhead", dynamic=False) for x in backends)
    contenders = [[(step, *request)] * _STEPS for step in steps]
    for calls in contenders:
        _milliseconds(calls[:3])
    row = {"model": name, "batch": batch, "floor": _floor(name, batch)}
    return lambda: row | dict(zip(backends, _in_rounds(*contenders), strict=True))


def _dynamic(name: str) -> Iterator[str]:
    """A server keeps one cache, and each step takes its first rows."""
    tokens, whole = _request(name, max(BATCHES))

    def rows(batch: int) -> tuple[torch.Tensor, Any]:
        held = _request(name, 1)[1]
        for layer, of_whole in zip(held.layers, whole.layers, strict=True):
            layer.keys, layer.values = of_whole.keys[:batch], of_whole.values[:batch]
        return tokens[:batch].clone(), held

    step, loaded = (
        _compiled(name, backend="fusedk", dynamic=True),
        runtime_for(tokens.device)._loaded,
    )
    batches = random.Random(0).sample(range(2, max(BATCHES) + 1), 60) + list(BATCHES[1:])
    requests, opened, waits, firsts = {n: rows(n) for n in batches}, set(), 0, []
    for batch, request in requests.items():
        before = len(loaded)
        first = _milliseconds([(step, *request)])
        if span_of(batch) in opened:
            waits += len(loaded) > before
            firsts.append(first)
        opened.add(span_of(batch))
    yield f"{name}: {len(requests)} batch sizes in {len(opened)} spans; {waits} later ones compiled"
    yield f"a size's first call takes {statistics.median(firsts):.0f} ms"

    sizes = (8, 24, 48, 96, 192)
    static = _compiled(name, backend="fusedk", dynamic=False)
    contenders = [[(x, *requests[n]) for n in sizes] * 10 for x in (step, static)]
    varying, fixed = _in_rounds(*contenders)
    yield f"batches of {sizes} in turn: {varying:.3f} ms a step, and {fixed:.3f} with static shapes"


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--models", nargs="+", choices=_LAYERS, default=list(_LAYERS))
    parser.add_argument("--batches", nargs="+", type=int, default=BATCHES)
    parser.add_argument("--backends", nargs="+", default=["inductor", "fusedk"])
    parser.add_argument("--workers", type=int, default=1, help="processes that compile")
    parser.add_argument("--dynamic", action="store_true")
    parser.add_argument("--json", type=Path)
    args = parser.parse_args()
    if args.dynamic:
        for line in (line for name in args.models for line in _dynamic(name)):
            print(line, flush=True)
        return
    cases = [(name, batch, args.backends) for name in args.models for batch in args.batches]
    rows = in_turns(_prepare, cases, args.workers)
    for row in rows:
        print(*(f"{key} {x:.3f}" if isinstance(x, float) else x for key, x in row.items()))
    if args.json:
        saved = {"hardware": torch.cuda.get_device_name(), "rows": rows}
        args.json.write_text(json.dumps(saved, indent=1) + "\n")


if __name__ == "__main__":
    main()
