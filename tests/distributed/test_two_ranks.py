"""Two processes over gloo. They start once, so one test judges all that ranks.py finds."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch.distributed as dist

pytestmark = pytest.mark.skipif(
    not dist.is_available() or not dist.is_gloo_available(), reason="torch is built without gloo"
)


def test_two_ranks_keep_their_fusions_and_match_eager(tmp_path):
    settings = {
        "CUDA_VISIBLE_DEVICES": "",
        "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
        "OMP_NUM_THREADS": "1",
    }
    command = [sys.executable, Path(__file__).with_name("ranks.py"), tmp_path]
    subprocess.run(command, env=os.environ | settings, check=True)
    for rank in range(2):
        found = json.loads((tmp_path / f"{rank}.json").read_text())
        check_layers(found)
        check_llamas(found)
        assert found["two collectives"]["collectives"] == ["sum", "max"]
        assert found["two collectives"]["launches"] == [["linear", "linear"]]
        assert "verify needs plain tensors, and one is a DTensor" in found["verifying"]


def check_layers(found):
    for name in ("replicated", "columns", "rows", "tokens"):
        assert found[name]["fused"] == {"linear": 2}, name
        assert found[name]["launches"] == [["linear"]], name
        assert found[name]["error"] < 1e-5, name
    for name, reason in (("gathered", "must first redistribute"), ("uneven", "not equal slices")):
        assert not found[name]["fused"] and reason in found[name]["missed"][0]
        assert found[name]["error"] == 0
    for name, collectives in (("siblings", 1), ("parted siblings", 2)):
        assert found[name]["summed"] == collectives and found[name]["error"] < 1e-5, name
    assert found["overwritten"]["fused"] == {"linear": 5}
    assert found["overwritten"]["results"] == [[8], [16], [32], [64], [128]]


def check_llamas(found):
    for way in ("ddp", "fsdp", "tensor"):
        assert found[way]["fused"] == found["alone"]["fused"], way
        assert not found[way]["missed"] and found[way]["error"] < 1e-5, way
    assert found["ddp"]["handed_over"] > 1  # Gradients are still reduced a bucket at a time.
    assert ["gated_linear"] in found["fsdp"]["launches"]  # On weights that were just gathered.
    assert found["tensor"]["launches"] == found["fsdp"]["launches"]
    assert found["tensor"]["summed"] == 2  # Once for attention's three layers, once for the pair.
    ours, alone = found["tensor inference"], found["alone inference"]
    assert ours["fused"] == alone["fused"] and ours["error"] < 1e-5
    # A residual is added after the collective, and so not by the product.
    assert [steps for steps in ours["launches"] if steps != ["map_expression"]] == alone["launches"]
