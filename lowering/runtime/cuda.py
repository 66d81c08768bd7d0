"""CUDA: NVRTC compiles, and the driver loads. Both come with torch's CUDA build."""

import importlib.util
from typing import Any

import torch

from fusedk import _C
from fusedk.lowering.architectures.sm80 import SM80, SM86, SM89, SM100, SM120
from fusedk.lowering.architectures.sm90 import SM90
from fusedk.lowering.runtime.disk_cache import cached, package_folder, sources_digest
from fusedk.lowering.runtime.driven import DrivenRuntime
from fusedk.lowering.runtime.platform import Device, KernelCall, Unsupported
from fusedk.lowering.torch_internals import raw_stream

# Each serves the compute capabilities from its own up to the next.
_ARCHITECTURES = {
    (8, 0): SM80,
    (8, 6): SM86,
    (8, 9): SM89,
    (9, 0): SM90,
    (10, 0): SM100,
    (11, 0): SM120,
}


def describe(capability: tuple[int, int], multiprocessors: int, name: str = "") -> Device:
    architecture = _ARCHITECTURES[max(least for least in _ARCHITECTURES if least <= capability)]
    return Device(architecture, multiprocessors, name=name)


def architecture_for(capability: tuple[int, int]) -> str:
    """A GPU that is newer than NVRTC runs the code for the first of its major version."""
    from cuda.bindings import nvrtc

    (known,) = _checked(nvrtc.nvrtcGetSupportedArchs())
    major, minor = capability
    for number in (10 * major + minor, 10 * major):
        if number in known:
            return "sm_90a" if capability == (9, 0) else f"sm_{number}"
    version = "{}.{}".format(*_checked(nvrtc.nvrtcVersion()))
    raise Unsupported(f"NVRTC {version} does not know compute capability {major}.{minor}")


def compile_kernel(source: str, architecture: str, *more_flags: str) -> bytes:
    """The cubin for a target such as `sm_90a`. Needs no GPU."""
    from cuda.bindings import nvrtc

    flags = [f"--gpu-architecture={architecture}", "--std=c++17", "--pre-include=platform/cuda.h"]
    flags += ["--device-as-default-execution-space", *more_flags]

    def build() -> bytes:
        options = [flag.encode() for flag in (*flags, f"-I{package_folder('fusedk.csrc')}")]
        (program,) = _checked(nvrtc.nvrtcCreateProgram(source.encode(), b"kernel.cu", 0, [], []))
        try:
            (status,) = nvrtc.nvrtcCompileProgram(program, len(options), options)
            if status:
                log = bytearray(*_checked(nvrtc.nvrtcGetProgramLogSize(program)))
                _checked(nvrtc.nvrtcGetProgramLog(program, log))
                raise RuntimeError(f"it does not compile:\n{log[:-1].decode()}")
            cubin = bytearray(*_checked(nvrtc.nvrtcGetCUBINSize(program)))
            _checked(nvrtc.nvrtcGetCUBIN(program, cubin))
            return bytes(cubin)
        finally:
            nvrtc.nvrtcDestroyProgram(program)

    version = str(_checked(nvrtc.nvrtcVersion()))
    return cached([source, sources_digest("fusedk.csrc"), version, *flags], build)


class CudaRuntime(DrivenRuntime):
    def __init__(self, index: int) -> None:
        from cuda.bindings import driver

        self._index = index
        properties = torch.cuda.get_device_properties(index)
        capability = (properties.major, properties.minor)
        self._architecture = architecture_for(capability)
        handle = _checked(driver.cuDeviceGet(index))[0]
        (self._context,) = _checked(driver.cuDevicePrimaryCtxRetain(handle))
        super().__init__(
            describe(capability, properties.multi_processor_count, properties.name),
            _C.CudaDriver("libcuda.so.1", int(self._context)),
            proven=capability == (9, 0),
        )

    def load(self, call: KernelCall) -> int:
        from cuda.bindings import driver

        cubin = compile_kernel(call.source, self._architecture)
        _checked(driver.cuCtxPushCurrent(self._context))
        try:
            (module,) = _checked(driver.cuModuleLoadData(cubin))
            (function,) = _checked(driver.cuModuleGetFunction(module, call.entry.encode()))
            limit = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
            _checked(driver.cuFuncSetAttribute(function, limit, call.shared_bytes))
        finally:
            driver.cuCtxPopCurrent()
        return int(function)

    def stream(self) -> int:
        return raw_stream(self._index)


def open_runtime(device: torch.device) -> CudaRuntime:
    if torch.cuda.get_device_capability(device) < (8, 0):
        raise Unsupported("fusedk's CUDA kernels need compute capability 8.0 or later")
    if not (importlib.util.find_spec("cuda") and importlib.util.find_spec("cuda.bindings")):
        raise Unsupported("fusedk's CUDA kernels need the package cuda-bindings")
    return CudaRuntime(device.index)


def _checked(returned: tuple[Any, ...]) -> tuple[Any, ...]:
    """The results of a call that returns its status first."""
    if returned[0]:
        raise RuntimeError(f"CUDA reported {returned[0].name} to fusedk")
    return returned[1:]
