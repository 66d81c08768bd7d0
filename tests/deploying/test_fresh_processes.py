"""A process with empty caches, which has not imported fusedk, starts from another's files."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from support.machines import caches_in

SCRIPT = """
import pathlib, sys, torch
import torch.nn.functional as F

def block(x, weight):
    return F.linear(F.rms_norm(x, (64,)), weight)

def linear(x, weight):
    return F.linear(x, weight)

def with_a_gpu():
    from fusedk.lowering.runtime.platform import RUNTIMES, runtime_for
    from support.emulator.cuda import EmulatedCuda

    if device == "cpu":
        emulator = EmulatedCuda()
        RUNTIMES["cpu"] = lambda _: emulator
    return runtime_for(weight.device)

def compiled(function, remainder="inductor"):
    options = {"kernels": "own", "remainder": remainder}
    return torch.compile(function, backend="fusedk", fullgraph=True, dynamic=True, options=options)

def check(function):
    # The second size's kernels are compiled only once it is planned.
    for rows in (2, 40):
        x = torch.randn(rows, 64, device=device)
        torch.testing.assert_close(function(x, weight), block(x, weight), atol=1e-3, rtol=1e-3)

def check_gradient(function):
    x = learned.detach().requires_grad_()
    (gradient,) = torch.autograd.grad(function(x, weight), x, x.new_ones(3, 32))
    torch.testing.assert_close(gradient, weight.sum(0).expand_as(x), atol=1e-3, rtol=1e-3)

way, device = sys.argv[1], "cuda" if torch.cuda.is_available() else "cpu"
weight = torch.randn(32, 64, device=device)
learned = torch.randn(3, 64, device=device, requires_grad=True)
if way == "save":
    torch._dynamo.config.enable_aot_compile = True
    with_a_gpu()
    check(function := compiled(block).aot_compile(((weight.new_ones(2, 64), weight), {})))
    function.save_compiled_function("function")
    check_gradient(function := compiled(linear).aot_compile(((learned, weight), {})))
    function.save_compiled_function("training")
    check(function := compiled(block, "aten").aot_compile(((weight.new_ones(2, 64), weight), {})))
    function.save_compiled_function("aten")
    check(compiled(block))
    pathlib.Path("bundle").write_bytes(torch.compiler.save_cache_artifacts()[0])
    sys.exit()

assert "fusedk" not in sys.modules
if way == "bundle":
    assert torch.compiler.load_cache_artifacts(pathlib.Path("bundle").read_bytes())
    function = compiled(block)
else:
    function = torch.compiler.load_compiled_function(open(way, "rb"))
runtime = with_a_gpu()
(check_gradient if way == "training" else check)(function)
assert runtime._loaded and not torch._dynamo.utils.counters["inductor"]["fxgraph_cache_miss"]
assert way != "function" or not {"fusedk.patterns", "fusedk.handover"} & set(sys.modules)
"""


def run(folder, way, caches):
    paths = [str(Path(__file__).parents[1]), *filter(None, [os.environ.get("PYTHONPATH")])]
    env = os.environ | caches | {"PYTHONPATH": os.pathsep.join(paths)}
    subprocess.run([sys.executable, "script.py", way], cwd=folder, env=env, check=True)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """Its kernels may come from the usual cache."""
    folder = tmp_path_factory.mktemp("saved")
    (folder / "script.py").write_text(SCRIPT)
    run(folder, "save", {})
    return folder


@pytest.mark.parametrize("way", ["function", "training", "aten", "bundle"])
def test_it_compiles_no_kernel(saved, tmp_path, way):
    caches = caches_in(tmp_path)
    run(saved, way, caches)
    assert not Path(caches["FUSEDK_CACHE_DIR"]).exists()
