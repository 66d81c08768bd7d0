"""Time fusedk's own passes on Llamas of growing depth. They should take time in proportion to it.

    python benchmarks/passes.py 32 320

The graph is one decode step, lowered for an H100. That needs no GPU, and nothing is run.
"""

import argparse
import gc
import time
from typing import Any

import torch
import transformers as hf
from torch import fx
from torch._dynamo.exc import BackendCompilerFailed

from fusedk.backend import find_sites
from fusedk.cache_keyword import cache_keyword
from fusedk.lowering.passes import lower
from fusedk.options import Options


class Measured(Exception):
    """Ends a compilation once the passes are over."""


def measure(layers: int) -> None:
    config = hf.LlamaConfig(
        vocab_size=512,
        hidden_size=256,
        intermediate_size=512,
        num_hidden_layers=layers,
        num_attention_heads=4,
        num_key_value_heads=2,
    )
    model = hf.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    cache, token = hf.StaticCache(config=config, max_cache_len=64), torch.zeros(1, 1).long()
    with_cache = {cache_keyword(model): cache}
    model(token, **with_cache)

    def backend(module: fx.GraphModule, _: Any) -> None:
        gc.collect()  # Dynamo's garbage is not the passes' to pay for.
        nodes, traced = len(module.graph.nodes), time.process_time()
        find_sites(module, Options.parse({}))
        rewritten = time.process_time()
        lower(module, "auto", platform="cuda")
        spans = traced - start, rewritten - traced, time.process_time() - rewritten
        print(f"{layers:6} {nodes:6}", *(f"{span:10.2f}" for span in spans), flush=True)
        raise Measured

    torch.compiler.reset()
    start = time.process_time()
    try:
        torch.compile(model, backend=backend, fullgraph=True)(token, **with_cache)
    except BackendCompilerFailed as failure:
        if not isinstance(failure.inner_exception, Measured):
            raise


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("layers", nargs="+", type=int)
    print("Seconds of CPU time, with torch", torch.__version__)
    print("layers  nodes     dynamo    rewrite      lower")
    with torch.no_grad():
        for depth in parser.parse_args().layers:
            measure(depth)
