"""The launches of each zoo model on an H100, which need not be present, are those on record.

A lost fusion shows as a difference. After a wanted change, this writes the record again:

    PYTHONPATH=tests python tests/lowering/passes/test_zoo_launches.py
"""

import json
from pathlib import Path
from unittest import mock

import pytest
import torch
import transformers

from fusedk.backend import find_sites
from fusedk.lowering.passes import lower, precompile
from fusedk.lowering.runtime import cuda
from fusedk.options import Options
from support.zoo import ZOO

RECORD = Path(__file__).with_name("zoo_launches.json")

H100 = cuda.describe((9, 0), 132)
DECODING = ("llama", "qwen3", "gemma2", "gpt_oss", "gpt2")
CASES = [*ZOO, *(f"{name} decoding" for name in DECODING)]


@torch.no_grad()
def launches_of(case):
    """For each list, the kernel of each launch and the ops that it serves."""
    name, *decoding = case.split()
    model, inputs = ZOO[name].build("eager", "cpu", torch.bfloat16)
    if decoding:
        cache = transformers.StaticCache(model.config, max_cache_len=16)
        model(inputs["input_ids"][:, :3], past_key_values=cache)
        inputs = {"input_ids": inputs["input_ids"][:, -1:].clone(), "past_key_values": cache}
    lists = []

    def backend(module, _):
        find_sites(module, Options.parse({}))
        lower(module, "auto", platform="cuda")
        planned = (precompile.noted_launches(node) for node in module.graph.nodes)
        lists.extend([described(launch) for launch in each] for each in planned if each)
        return module.forward

    torch.compiler.reset()
    with mock.patch("fusedk.lowering.passes.op_nodes.description_of", lambda _: H100):
        torch.compile(model, backend=backend)(**inputs)
    return lists


def described(launch):
    return f"{launch.kernel}: {' '.join(step.op.name for step in launch.steps)}"


@pytest.mark.skipif(
    not (transformers.__version__.startswith("5.17.") and torch.__version__.startswith("2.13.")),
    reason="other versions than those of constraints.txt give other graphs",
)
@pytest.mark.parametrize("case", CASES)
def test_the_launches_are_those_on_record(case):
    launches = launches_of(case)
    assert launches and launches == json.loads(RECORD.read_text())[case]


if __name__ == "__main__":
    RECORD.write_text(json.dumps({case: launches_of(case) for case in CASES}, indent=1) + "\n")
