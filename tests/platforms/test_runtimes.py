"""What the runtimes ask of their platforms."""

import ctypes
from types import SimpleNamespace

import pytest
import torch

from fusedk.lowering import ops
from fusedk.lowering.kernels.records import Step
from fusedk.lowering.regions.planner import plan
from fusedk.lowering.runtime import cuda, metal
from fusedk.lowering.runtime.hip import HipRuntime
from fusedk.lowering.runtime.platform import Unsupported
from fusedk.selftest import layers
from support.emulator import EMULATORS
from support.emulator.building import drivers
from support.emulator.hip import EmulatedHip
from support.emulator.metal import BUFFERS, Pipeline
from support.planning import meta, planner_of
from support.toolchains import need_nvrtc


def test_hip_launches_on_torchs_stream_and_leaves_the_current_device(outcome_on, monkeypatch):
    streams = {1: 0x7F00_0000_1234}
    monkeypatch.setattr(torch._C, "_cuda_getCurrentRawStream", streams.get, raising=False)
    monkeypatch.setattr(EmulatedHip, "stream", HipRuntime.stream)
    assert outcome_on(EmulatedHip("gfx942", index=1), layers.fill_and_multiply).failure is None
    stream, device = (ctypes.c_size_t * 2).in_dll(drivers(), "last_hip_launch")
    drivers().hipGetDevice(ctypes.byref(current := ctypes.c_int()))
    assert (stream, device, current.value) == (0x7F00_0000_1234, 1, 0)


@pytest.mark.parametrize("gpu", ["apple"])
def test_metal_binds_the_callers_tensors_and_compiles_once(launches, install, monkeypatch):
    runtime, bound, call = EMULATORS["apple"](), [], Pipeline.__call__
    install(runtime)
    monkeypatch.setattr(Pipeline, "__call__", lambda *a, **k: bound.append(a) or call(*a, **k))
    for size in (8, 800):
        _, x, y = torch.randn(3, size)
        product = ops.multiply(x, y)
        assert torch.equal(product, x * y)
        assert [t.data_ptr() for t in bound[-1][2:]] == [t.data_ptr() for t in (product, x, y)]
    assert bound[0][0] is bound[1][0] and len(runtime._pipelines) == 1


@pytest.mark.parametrize(
    ("attribute", "message"),
    [("thread_execution_width", "are 16 wide"), ("max_threads_per_threadgroup", "cannot run 256")],
)
def test_metal_refuses_a_pipeline_that_is_too_narrow(outcome_on, attribute, message):
    sound = {"thread_execution_width": 32, "max_threads_per_threadgroup": 1024}
    library = SimpleNamespace(elementwise=SimpleNamespace(**sound | {attribute: 16}))
    runtime = metal.MetalRuntime(40, lambda _: library)
    assert message in outcome_on(runtime, layers.fill_and_multiply).failure


def test_a_deep_models_claims_are_split_to_fit_metals_buffers():
    calls = [ops.claim_slots.bind(torch.tensor(0, device="meta"), 1) for _ in range(40)]
    steps = [Step(ops.claim_slots, given, ops.claim_slots.layout(given)) for given in calls]
    launches = plan(steps, [step.result for step in steps], metal.describe(40), "own")
    assert [len(launch.steps) for launch in launches] == [14, 14, 12]
    assert all(len(launch.tensors) + 2 <= BUFFERS for launch in launches)


def test_metal_plans_in_a_virtual_machine_that_reports_no_cores(monkeypatch):
    monkeypatch.setattr(torch.backends.mps, "get_name", lambda: "Apple Paravirtual device")
    monkeypatch.setattr(torch.backends.mps, "is_macos_or_newer", lambda *_: True)
    monkeypatch.setattr(torch.backends.mps, "get_core_count", lambda: 0)
    device = metal.open_runtime(torch.device("mps")).device
    (launch,) = planner_of(ops.linear, meta(1, 64), meta(64, 64))(device)
    assert launch.entry == "few_rows" and launch.blocks > 0


def test_a_gpu_that_is_newer_than_nvrtc_gets_the_code_of_its_major_version(monkeypatch):
    need_nvrtc()
    from cuda.bindings import nvrtc

    of_12_8 = [75, 80, 86, 87, 89, 90, 100, 101, 120]
    monkeypatch.setattr(nvrtc, "nvrtcGetSupportedArchs", lambda: (0, of_12_8))
    found = map(cuda.architecture_for, [(8, 9), (9, 0), (10, 0), (10, 3), (12, 1)])
    assert list(found) == ["sm_89", "sm_90a", "sm_100", "sm_100", "sm_120"]
    with pytest.raises(Unsupported, match=r"NVRTC .* does not know compute capability 11\.0"):
        cuda.architecture_for((11, 0))
