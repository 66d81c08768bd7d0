"""Time a first call from saved files beside a cold one, each in a fresh process with empty caches.

    python benchmarks/deploy.py
    python benchmarks/deploy.py --model smollm2 --layers 2 --device cpu

The model has random weights, and a call gives a prompt's last logits. One process compiles, calls
and saves it, and another loads the file and calls it. The clock starts before fusedk is imported or
the file is opened, and stops when the logits are on the host. The counts are of what each compiler
had to build. `error` is the relative L2 distance from eager's logits.
"""

import argparse
import os
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
import transformers as hf
from yardstick import MODELS

WAYS = ("aot_compile", "cache_artifacts")
_CACHES = ("TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "FUSEDK_CACHE_DIR")


def last_logits(model: Any, tokens: torch.Tensor) -> torch.Tensor:
    return model(tokens, use_cache=False, logits_to_keep=1).logits


def _compiled(way: str, backend: str, inputs: tuple[Any, ...]) -> Any:
    if way == "cache_artifacts":
        return torch.compile(last_logits, backend=backend, fullgraph=True)
    torch._dynamo.config.enable_aot_compile = True
    # Torch cannot save its guards on the decorators of transformers.
    options = {"guard_filter_fn": torch.compiler.keep_portable_guards_unsafe}
    function = torch.compile(last_logits, backend=backend, fullgraph=True, options=options)
    return function.aot_compile((inputs, {}))


def _loaded(way: str, backend: str, file: Path) -> Any:
    if way == "aot_compile":
        with file.open("rb") as opened:
            return torch.compiler.load_compiled_function(opened)
    torch.compiler.load_cache_artifacts(file.read_bytes())
    return _compiled(way, backend, ())


def _built(caches: Path) -> dict[str, int]:
    """fusedk's loaded kernels lie elsewhere than those it compiles, but Triton's do not."""
    of_triton = [x for cubin in caches.rglob("*.cubin") for x in cubin.parent.iterdir()]
    unpacked = torch._dynamo.utils.counters["inductor"]["triton_bundler_read_and_emit_kernel"]
    return {
        "fusedk kernels": len(list(caches.glob("FUSEDK_CACHE_DIR/kernels/*/*"))),
        "triton files": len(of_triton) - unpacked,
        "c++ libraries": len(list(caches.glob("TORCHINDUCTOR_CACHE_DIR/*/*.so"))),
    }


@torch.no_grad()
def _first_call(way: str, is_cold: bool, args: argparse.Namespace, folder: Path) -> dict[str, Any]:
    file = folder / way
    torch.manual_seed(0)
    with torch.device(args.device):
        config = MODELS[args.model](**({"num_hidden_layers": args.layers} if args.layers else {}))
        model = hf.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
        inputs = model, torch.randint(config.vocab_size, (1, args.tokens))
    expected = last_logits(*inputs).cpu().float()
    assert "fusedk" not in sys.modules
    start = time.perf_counter()
    function = _compiled(way, args.backend, inputs) if is_cold else _loaded(way, args.backend, file)
    logits = function(*inputs).cpu().float()
    seconds = time.perf_counter() - start
    if is_cold and way == "aot_compile":
        function.save_compiled_function(str(file))
    elif is_cold:
        file.write_bytes(torch.compiler.save_cache_artifacts()[0])
    return {
        "seconds": seconds,
        **_built(Path(os.environ["FUSEDK_CACHE_DIR"]).parent),
        "error": float((logits - expected).norm() / expected.norm()),
        "file MB": file.stat().st_size / 1e6,
    }


def _in_fresh_process(way: str, is_cold: bool, args: argparse.Namespace, folder: Path) -> Any:
    caches = {name: str(folder / f"{way}-{is_cold}" / name) for name in _CACHES}
    with patch.dict(os.environ, caches), ProcessPoolExecutor(1, get_context("spawn")) as pool:
        return pool.submit(_first_call, way, is_cold, args, folder).result()


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--ways", nargs="+", default=WAYS, choices=WAYS)
    parser.add_argument("--model", default="llama-1b", choices=MODELS)
    parser.add_argument("--layers", type=int, help="fewer than the model has")
    parser.add_argument("--tokens", type=int, default=128)
    parser.add_argument("--backend", default="fusedk")
    parser.add_argument("--device", default="cuda")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        for way in args.ways:
            seconds = []
            for start in ("cold", "saved"):
                row = _in_fresh_process(way, start == "cold", args, Path(folder))
                seconds.append(row["seconds"])
                figures = "  ".join(f"{name} {value:.3g}" for name, value in row.items())
                print(f"{way:16} {start:6} {figures}", flush=True)
            print(f"{way:16} saved / cold {seconds[1] / seconds[0]:.2f}", flush=True)


if __name__ == "__main__":
    main()
