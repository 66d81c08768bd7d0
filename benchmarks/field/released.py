"""The fourteen workloads of `yardstick.py`, for `measure.py`."""

from functools import cache, partial
from typing import Any

import torch
import yardstick
from measure import Workload

_build = cache(yardstick.build)


def _shared_model(name: str) -> Any:
    model = _build(name)
    if name in yardstick.MIXTURES:
        # An earlier contender's decode job has changed this.
        model.set_experts_implementation("grouped_mm")
    torch.manual_seed(1)
    return model


GIB = {
    "decode-llama-1b": 4,
    "decode-llama-1b-b16": 9,
    "decode-llama-8b": 18,
    "decode-qwen3": 3,
    "decode-moe": 10,
    "decode-gpt-oss": 10,
    "prefill-llama-1b": 5,
    "prefill-qwen3-padded": 4,
    "prefill-gemma2": 7,
    "prefill-bert": 2,
    "prefill-gpt-oss": 40,
    "train-llama-1b": 36,
    "train-llama-1b-loss": 36,
    "train-gpt-oss": 72,
}
WORKLOADS = {
    name: Workload(
        partial(yardstick.WORKLOADS[name], _shared_model), gib, name.startswith("decode")
    )
    for name, gib in GIB.items()
}
