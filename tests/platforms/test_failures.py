"""Whatever is wrong with a GPU, its driver or a kernel costs one warning, and no wrong result."""

import subprocess
import sys
import warnings
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from torch import nn

from fusedk import ops
from fusedk.lowering.regions import first_use
from fusedk.lowering.runtime import gpus, hip
from fusedk.lowering.runtime.platform import RUNTIMES, FallbackWarning
from support.accuracy import assert_accurate
from support.emulator import EMULATORS
from support.emulator.faults import spoilt
from support.toolchains import need_hiprtc

pytestmark = pytest.mark.usefixtures("own", "launches")


@pytest.fixture
def gpu():
    return "gfx942"


@contextmanager
def one_warning(message):
    with warnings.catch_warnings(record=True, action="always") as caught:
        yield
    (warning,) = (x for x in caught if x.category is FallbackWarning)
    assert message in str(warning.message)


@torch.inference_mode()
def run_a_model():
    """Twice, since a first use differs from the next."""
    model = nn.Sequential(nn.RMSNorm(32), nn.Linear(32, 48), nn.GELU(), nn.Linear(48, 32))
    compiled = torch.compile(model, backend="fusedk", options={"remainder": "aten"})
    for x in torch.randn(2, 20, 32):
        assert_accurate(compiled(x), model(x).double())


@pytest.fixture
def pretend(monkeypatch):
    """Has the real runtime of a platform opened for the CPU's tensors."""
    if torch.cuda.is_available():
        pytest.skip("torch would use the pretended properties for its real GPU")

    def install(platform, **properties):
        monkeypatch.setattr(gpus, "platform_of", lambda _: platform)
        monkeypatch.setitem(RUNTIMES, "cpu", lambda _: gpus._runtime(torch.device("cuda", 0)))
        described = SimpleNamespace(multi_processor_count=8, **properties)
        monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: described)

    gpus._opened.cache_clear()
    yield install
    gpus._opened.cache_clear()


def test_cuda_without_its_driver(pretend):
    pretend("cuda", major=9, minor=0)
    with one_warning("cuda"):
        run_a_model()


@pytest.mark.skipif(torch.cuda.is_available(), reason="the driver may work")
def test_hips_own_library_has_the_launchers_functions_and_reports_a_missing_driver():
    need_hiprtc()
    path = str(Path(hip.hiprtc()._name).with_name("libamdhip64.so"))
    # It comes before torch, since it may need a newer C++ library than the one that torch loads.
    program = (
        f"import ctypes; ctypes.CDLL({path!r}); import fusedk; fusedk._C.HipDriver({path!r}, 0)"
    )
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert "RuntimeError" in done.stderr and "no ROCm-capable device" in done.stderr


def test_hip_without_its_libraries(pretend, monkeypatch):
    def absent(path):
        raise OSError(path)

    pretend("hip", gcnArchName="gfx1100")
    monkeypatch.setenv("ROCM_PATH", "absent")
    monkeypatch.setattr(hip, "ctypes", SimpleNamespace(CDLL=absent))
    monkeypatch.setattr(hip, "hiprtc", hip.hiprtc.__wrapped__)
    with one_warning("libhiprtc.so is neither with torch nor in absent/lib"):
        run_a_model()


@pytest.mark.parametrize(
    ("platform", "message"),
    [("cuda", "capability 8.0"), ("hip", "the GPU gfx803"), ("mps", "the GPU Radeon Pro")],
)
def test_an_unknown_gpu(pretend, monkeypatch, platform, message):
    pretend(platform, major=7, minor=5, gcnArchName="gfx803")
    monkeypatch.setattr(torch.backends.mps, "get_name", lambda: "Radeon Pro")
    with one_warning(message):
        run_a_model()


@pytest.mark.parametrize("gpu", ["gfx942", "apple"])
@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (
            ("Accumulators accumulators = ", "Accumulators accumulators = absent + "),
            "portable/gemm cannot be used",
        ),
        (("= settled", "= -settled"), "portable/gemm gives a wrong result"),
        (
            (r"barrier\(\);(?=\s+if \(step)", "if (warp) barrier();"),
            "portable/gemm cannot be launched",
        ),
    ],
    ids=["compiling", "result", "launching"],
)
def test_a_faulty_kernel_leaves_the_others_in_use(install, launches, gpu, fault, message):
    install(spoilt(gpu, *fault))
    with one_warning(message):
        run_a_model()
    assert "portable/norm_rows" in {launch.kernel for launch in launches}


def test_a_wrong_write_to_a_cache_is_put_right(install):
    install(spoilt("gfx942", r"slot \* p.slot_stride", "0"))
    cache, values = torch.randn(64, 8), torch.randn(1, 8)
    wanted = cache.clone()
    with one_warning("portable/copy_rows gives a wrong result"):
        for slot in (5, 9):
            ops.cache_write(cache, 0, torch.tensor([slot]), values)
            wanted[slot] = values
    assert torch.equal(cache, wanted)


def test_a_sound_kernel_is_compared_only_once(install, monkeypatch):
    verdicts, agrees = [], first_use.agrees
    monkeypatch.setattr(first_use, "agrees", lambda *x: verdicts.append(agrees(*x)) or verdicts[-1])
    install(EMULATORS["gfx942"]())
    for size in (8, 8, 16):
        x = torch.randn(size).to(torch.float8_e4m3fnuz)
        assert torch.equal(ops.add(x, x).float(), 2 * x.float())
    assert verdicts == [True]


def test_what_an_op_leaves_open_is_not_taken_for_a_fault(install, launches):
    install(EMULATORS["gfx942"]())
    _, ids = ops.top_k_routing(torch.zeros(3, 40), 4, stable=False)
    assert ids.tolist() == [[0, 1, 2, 3]] * 3
    x, weight = torch.randn(40, 40), torch.randn(2, 40, 40)
    y = ops.expert_linear(x, torch.tensor([3, 3, 30], dtype=torch.int32), weight)
    assert_accurate(y[3:30], x[3:30].double() @ weight[1].double().T)
    assert [launch.entry for launch in launches] == ["top_k", "schedule_groups", "gemm"]
