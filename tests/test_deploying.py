"""A fresh process starts from what another has saved."""

import os
import subprocess
import sys

import pytest
import torch

from fusedk.lowering import ops
from fusedk.lowering.configs import results
from fusedk.lowering.configs.results import Key, Result, results_for
from fusedk.lowering.regions.program import Instruction, Program, Value
from fusedk.lowering.runtime import disk_cache
from fusedk.lowering.runtime.targets import GPUS
from fusedk.lowering.torch_internals import CacheArtifactManager

SCRIPT = """
import pathlib, sys, torch, fusedk
import torch.nn.functional as F
from fusedk.lowering.runtime import disk_cache

def f(x, w):
    return F.linear(F.rms_norm(x, (64,)), w)

torch._dynamo.config.enable_aot_compile = True
way, device = sys.argv[1:]
args = torch.randn(2, 64, device=device), torch.randn(64, 64, device=device)
if way == "save":
    saved = torch.compile(f, backend="fusedk", fullgraph=True).aot_compile((args, {}))
    saved(*args)
    saved.save_compiled_function("function")
    pathlib.Path("caches").write_bytes((torch.compiler.save_cache_artifacts() or [b""])[0])
else:
    if caches := pathlib.Path("caches").read_bytes():
        torch.compiler.load_cache_artifacts(caches)
    kernels = set(disk_cache.stored_kernels())
    got = torch.compiler.load_compiled_function(open("function", "rb"))(*args)
    torch.testing.assert_close(got, f(*args), atol=1e-4, rtol=1e-4)
    assert set(disk_cache.stored_kernels()) == kernels and bool(kernels) == (device == "cuda")
"""


@pytest.mark.skipif(torch.__version__ < "2.13", reason="it saves only its own backends' functions")
def test_a_saved_function_runs_with_empty_caches(tmp_path, device):
    (tmp_path / "script.py").write_text(SCRIPT)
    for way in ("save", "load"):
        caches = dict.fromkeys(["FUSEDK_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR"], str(tmp_path / way))
        command = [sys.executable, "script.py", way, device]
        subprocess.run(command, cwd=tmp_path, env=os.environ | caches, check=True)


@pytest.mark.parametrize("was_warm", [False, True])
def test_kernels_and_tuning_results_travel(tmp_path, monkeypatch, was_warm):
    result = Result(Key("family", "kind", (("rows", 3),)), [({"warps": 4}, 1.5)])
    monkeypatch.setenv("FUSEDK_CACHE_DIR", str(tmp_path / "first"))
    with CacheArtifactManager.with_fresh_cache():
        disk_cache.cached(["source"], lambda: b"code")
        results_for(GPUS["h100"], "family").store(result)
        if was_warm:
            CacheArtifactManager.clear()
            results._loaded.cache_clear()
            disk_cache.cached(["source"], pytest.fail)
            results_for(GPUS["h100"], "family")
        saved, _ = torch.compiler.save_cache_artifacts()
        monkeypatch.setenv("FUSEDK_CACHE_DIR", str(tmp_path / "second"))
        torch.compiler.load_cache_artifacts(saved)
    assert disk_cache.cached(["source"], pytest.fail) == b"code"
    assert disk_cache.cached(["other source"], lambda: b"new") == b"new"
    assert results_for(GPUS["h100"], "family").all() == [result]
    assert results_for(GPUS["a100"], "family").all() == []


def test_a_bundle_cannot_write_outside_the_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("FUSEDK_CACHE_DIR", str(tmp_path / "cache"))
    with CacheArtifactManager.with_fresh_cache():
        CacheArtifactManager.record_artifact("fusedk", "kernels/../../outside", b"x")
        with pytest.raises(ValueError, match="no file of fusedk's cache"):
            torch.compiler.load_cache_artifacts(torch.compiler.save_cache_artifacts()[0])
    assert not list(tmp_path.iterdir())


def test_a_launch_list_of_another_version_is_refused(monkeypatch):
    program = Program([Instruction(ops.rms_norm.opaque, [Value(0)], {})], [(1, 0)], "auto")
    with monkeypatch.context() as earlier:
        earlier.setattr("fusedk.lowering.regions.program.sources_digest", lambda _: "0" * 64)
        text = program.text()
    with pytest.raises(ValueError, match="another version of fusedk"):
        Program.parse(text)
