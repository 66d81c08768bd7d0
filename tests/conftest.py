import gc
import logging
from dataclasses import replace
from importlib import import_module

import pytest
import torch

from fusedk.lowering.regions import dispatch
from fusedk.lowering.regions.executable import Executable
from fusedk.lowering.regions.program import Program
from fusedk.lowering.runtime import cpu, platform
from fusedk.lowering.runtime.platform import RUNTIMES
from support.emulator import EMULATORS
from support.lists import Lists
from support.trial import Trial

DEVICES = ["cpu", "cuda"] if torch.cuda.is_available() else ["cpu"]
END_TO_END = ("cases", "faults", "models")  # The folders whose tests run as users' programs do.
# Pytest gives a handler to each logger that does not propagate, and with one here torch writes out
# every graph and guard.
logging.getLogger("torch.__trace").propagate = True
# After each compilation Dynamo would collect garbage, and flush the CPU's caches to time guards.
torch._dynamo.config.run_gc_after_compile = False
torch._dynamo.guards.profile_guard_manager = lambda *_: 0.0
cpu.dtypes_without_onednn = tuple  # What is planned for a CPU is then the same on every machine.


def pytest_addoption(parser):
    parser.addoption("--emulate", choices=EMULATORS, help="the GPU that kernel tests run on")
    parser.addoption("--portable", action="store_true", help="hide what only CUDA has from them")
    parser.addoption("--ampere", action="store_true", help="plan an NVIDIA GPU as an A100")
    parser.addoption("--inductor", action="store_true", help="end every trial in it")
    parser.addoption("--programs", type=int, default=20, help="how many random programs to try")
    parser.addoption("--seed", type=int, default=0, help="that of the first random case")
    parser.addoption("--expressions", type=int, default=6, help="how many random ones to try")


def pytest_generate_tests(metafunc):
    if "expression_seed" in metafunc.fixturenames:
        first, count = map(metafunc.config.getoption, ("seed", "expressions"))
        metafunc.parametrize("expression_seed", range(first, first + count))


@pytest.fixture(autouse=True)
def fresh_state():
    torch.manual_seed(0)
    torch.compiler.reset()
    platform._WARNED.clear()  # Or one test's warning would hide another's.


@pytest.fixture(autouse=True)
def as_ampere(request, monkeypatch):
    if request.config.getoption("ampere"):
        runtime = platform.runtime_for(torch.device("cuda", 0))
        monkeypatch.setattr(runtime, "device", runtime.device.under("ampere"))


@pytest.fixture(params=DEVICES)
def device(request):
    return request.param


@pytest.fixture
def t(device, request):
    """A `Trial`. Inductor is slow, so in the tests of single rules it needs a mark."""
    marked = request.node.get_closest_marker("inductor") or request.config.getoption("inductor")
    wanted = marked or request.path.parent.name in END_TO_END
    return Trial(device, "inductor" if wanted else "aten")


def forget_plans():
    dispatch._single_call.cache_clear()
    Program.parse.cache_clear()


@pytest.fixture
def gpu(request):
    """The GPU to emulate, or None for this machine's. A test may take it as a parameter."""
    return request.config.getoption("emulate") or ("h100" if DEVICES[-1] == "cpu" else None)


@pytest.fixture
def recorded(monkeypatch):
    """The launches of fusedk's kernels, in the order that they run."""
    seen, run = [], Executable.run

    def recording(executable, *args):
        seen.extend(executable.launches)
        return run(executable, *args)

    monkeypatch.setattr(Executable, "run", recording)
    forget_plans()
    yield seen
    forget_plans()


@pytest.fixture
def launches(recorded, monkeypatch, request, gpu):
    """The same, with GPU kernels on the default device: the GPU, or the CPU and the emulator."""
    if gpu:
        emulator = EMULATORS[gpu]()
        emulator.proven = True  # Tests judge results themselves.
        monkeypatch.setitem(RUNTIMES, "cpu", lambda _: emulator)
    with torch.device("cpu" if gpu else DEVICES[-1]):
        if request.config.getoption("portable"):
            runtime = platform.runtime_for(torch.empty(0).device)
            monkeypatch.setattr(runtime, "device", runtime.device.under("portable"))
            monkeypatch.setenv("FUSEDK_KERNELS", "portable")
        yield recorded


@pytest.fixture
def runtime(launches):
    return platform.runtime_for(torch.empty(0).device)


@pytest.fixture
def hopper(runtime):
    if not runtime.device.architecture.wgmma:
        pytest.skip("only Hopper's kernels do this")


@pytest.fixture
def ampere(runtime, monkeypatch):
    """The GPU is planned as one with mma.sync alone, which here also multiplies fp8."""
    if runtime.device.platform != "cuda":
        pytest.skip("only NVIDIA's GPUs have mma.sync")
    device, has_fp8 = runtime.device.under("ampere"), runtime.device.architecture.fp8_mma
    architecture = replace(device.architecture, fp8_mma=has_fp8)
    monkeypatch.setattr(runtime, "device", replace(device, architecture=architecture))


@pytest.fixture
def tf32():
    torch.set_float32_matmul_precision("high")
    yield
    torch.set_float32_matmul_precision("highest")


@pytest.fixture
def lists(launches, monkeypatch):
    return Lists(launches, monkeypatch)


@pytest.fixture(params=["own", "portable"])
def policy(request, monkeypatch):
    monkeypatch.setenv("FUSEDK_KERNELS", request.param)
    return request.param


@pytest.fixture
def own(monkeypatch):
    monkeypatch.setenv("FUSEDK_KERNELS", "own")


@pytest.fixture
def many_rows(monkeypatch):
    """A GEMM is planned as one of many rows, though the emulator has time for only a few."""
    monkeypatch.setattr(import_module("fusedk.lowering.kernels.gemm.problem"), "FEW_ROWS", 0)


@pytest.fixture
def always_chunks(monkeypatch):
    """A loss takes its logits in chunks, however few they are."""
    monkeypatch.setattr(import_module("fusedk.lowering.passes.losses"), "_FEW_LOGITS", 0)


def pytest_collection_finish():
    """Tracing makes many objects, and each full collection would walk all of torch's."""
    gc.freeze()
    gc.set_threshold(50_000, 20, 100)
