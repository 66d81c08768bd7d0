"""Kernels run on their tensors' GPU and on its current stream, whichever GPU is current."""

import ctypes
from functools import partial
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F

from fusedk import _C, ops
from fusedk.lowering.runtime import cuda
from support.emulator.building import GCC, build

pytestmark = pytest.mark.usefixtures("own", "recorded")
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="it needs a GPU")

# As in CUDA, each thread has a stack of contexts. A kernel's handle is the context that loaded it.
DRIVER = """
#include "host/cuda_interface.h"
thread_local unsigned long contexts[8], depth;
extern "C" {
unsigned long launched[3];
int refusal;
unsigned long current() { return contexts[depth]; }
int cuMemsetD8Async() { return 0; }
int cuCtxPushCurrent_v2(unsigned long context) { return contexts[++depth] = context, 0; }
int cuCtxPopCurrent_v2(void*) { return --depth, 0; }
int cuLaunchKernelEx(const cuda::LaunchConfig* config, unsigned long kernel) {
  return launched[0] = kernel, launched[1] = current(), launched[2] = config->stream, refusal;
}
int cuGetErrorString(int, const char** message) { return *message = "refused", 0; }
void cuTensorMapEncodeTiled() {}
}
"""
CONTEXTS, STREAMS = (100, 101), (200, 201)


@pytest.fixture
def two_gpus(monkeypatch):
    """The library of a CUDA driver with two GPUs, of which the first is current."""
    bindings = pytest.importorskip("cuda.bindings.driver")
    library = ctypes.CDLL(build(DRIVER, GCC))
    library.cuCtxPushCurrent_v2(CONTEXTS[0])
    calls = {
        "cuDeviceGet": lambda index: (0, index),
        "cuDevicePrimaryCtxRetain": lambda index: (0, CONTEXTS[index]),
        "cuCtxPushCurrent": lambda context: (library.cuCtxPushCurrent_v2(context),),
        "cuCtxPopCurrent": partial(library.cuCtxPopCurrent_v2, None),
        "cuModuleLoadData": lambda _: (0, library.current()),
        "cuModuleGetFunction": lambda module, _: (0, module),
        "cuFuncSetAttribute": lambda *_: (0,),
    }
    for name, call in calls.items():
        monkeypatch.setattr(bindings, name, call)
    open_driver, h100 = (
        _C.CudaDriver,
        SimpleNamespace(major=9, minor=0, multi_processor_count=132, name="H100"),
    )
    monkeypatch.setattr(_C, "CudaDriver", lambda _, context: open_driver(library._name, context))
    monkeypatch.setattr(cuda, "compile_kernel", lambda *_: b"")
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: h100)
    library.streams = dict(enumerate(STREAMS))
    monkeypatch.setattr(torch._C, "_cuda_getCurrentRawStream", library.streams.get, raising=False)
    return library


@pytest.mark.parametrize("index", [0, 1])
def test_cuda_loads_and_launches_in_the_tensors_context(two_gpus, install, index):
    install(cuda.CudaRuntime(index))
    for stream in (STREAMS[index], 300):  # The second call finds its plan made.
        two_gpus.streams[index] = stream
        ops.add(*torch.ones(2, 8))
        launched = (ctypes.c_ulong * 3).in_dll(two_gpus, "launched")
        assert list(launched) == [CONTEXTS[index], CONTEXTS[index], stream]
        assert two_gpus.current() == CONTEXTS[0]


def test_a_refused_launch_leaves_the_current_context(two_gpus, install):
    install(cuda.CudaRuntime(1))
    ctypes.c_int.in_dll(two_gpus, "refusal").value = 1
    with pytest.raises(RuntimeError, match="refused"):
        ops.add(*torch.ones(2, 8))
    assert two_gpus.current() == CONTEXTS[0]


def layer(x, weight):
    return F.linear(F.rms_norm(x, x.shape[-1:], eps=1e-5), weight)


def late_copy(x):
    """A kernel on any other stream than the current one would find zeros."""
    copy = torch.zeros_like(x)
    torch.cuda.synchronize(x.device)
    torch.cuda._sleep(50_000_000)
    return copy.copy_(x)


@needs_gpu
@pytest.mark.parametrize("remainder", ["aten", "inductor"])
def test_a_side_stream_on_the_last_gpu(recorded, remainder):
    device = torch.device("cuda", torch.cuda.device_count() - 1)
    x, weight = torch.randn(2, 64, device=device), torch.randn(8, 64, device=device)
    compiled = torch.compile(layer, backend="fusedk", options={"remainder": remainder})
    compiled(x, weight)
    with torch.cuda.stream(torch.cuda.Stream(device)):
        rows = late_copy(x)
        with torch.cuda.device(0):
            y = compiled(rows, weight)
    torch.cuda.synchronize(device)
    torch.testing.assert_close(y, layer(x, weight), atol=1e-4, rtol=1e-4)
    assert [launch.entry for launch in recorded] == ["few_rows"] * 2
