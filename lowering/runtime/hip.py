"""HIP: hiprtc compiles, and the launcher's driver loads. Both come with torch's ROCm build."""

import ctypes
import os
import re
from ctypes import byref, c_char_p, c_size_t, c_void_p
from functools import cache
from pathlib import Path

import torch

from fusedk import _C
from fusedk.lowering.architectures.amd import AMD
from fusedk.lowering.codegen.includes import flattened
from fusedk.lowering.runtime.disk_cache import cached
from fusedk.lowering.runtime.driven import DrivenRuntime
from fusedk.lowering.runtime.platform import Device, KernelCall, Unsupported
from fusedk.lowering.torch_internals import raw_stream

# CDNA 2 to 4 have waves of 64, and RDNA 2 to 4 of 32, as platform/hip.h assumes.
_KNOWN = re.compile(r"gfx(90a|942|950|103\d|11[05]\d|120\d)")


def describe(multiprocessors: int, name: str = "") -> Device:
    return Device(AMD, multiprocessors, name=name)


def hip_source(program: str) -> str:
    return flattened(f'#include "platform/hip.h"\n{program}')


def _library_with(function: str, name: str) -> str:
    """Torch's libraries lead to the copy that they use. Another would not know torch's streams."""
    of_torch = Path(torch.__file__).parent / "lib"
    of_system = Path(os.environ.get("ROCM_PATH", "/opt/rocm"), "lib", name)
    reason = f"{name} is neither with torch nor in {of_system.parent}"
    for path in (of_torch / "libtorch_hip.so", of_torch / "libcaffe2_nvrtc.so", of_system, name):
        try:
            if hasattr(ctypes.CDLL(str(path)), function):
                return str(path)
        except OSError as error:
            if path == of_system and of_system.exists():
                reason = f"{name} cannot be loaded: {error}"
    raise Unsupported(reason)


@cache
def hiprtc() -> ctypes.CDLL:
    library = ctypes.CDLL(_library_with("hiprtcCompileProgram", "libhiprtc.so"))
    library.hiprtcGetErrorString.restype = c_char_p
    return library


def compile_kernel(source: str, architecture: str) -> bytes:
    """The code object for a target such as `gfx942:sramecc+:xnack-`. Needs no GPU."""
    library, program = hiprtc(), c_void_p()
    flags = [f"--offload-arch={architecture}", "-O3", "-std=c++17"]

    def check(status: int) -> None:
        if status:
            raise RuntimeError(f"hiprtc reported {library.hiprtcGetErrorString(status).decode()}")

    def fetch(what: str) -> bytes:
        size = c_size_t()
        check(library[f"hiprtcGet{what}Size"](program, byref(size)))
        room = ctypes.create_string_buffer(size.value)
        check(library[f"hiprtcGet{what}"](program, room))
        return room.raw

    def build() -> bytes:
        options = (c_char_p * len(flags))(*(flag.encode() for flag in flags))
        check(
            library.hiprtcCreateProgram(byref(program), source.encode(), b"kernel", 0, None, None)
        )
        try:
            if library.hiprtcCompileProgram(program, len(options), options):
                log = fetch("ProgramLog").rstrip(b"\0").decode(errors="replace")
                raise RuntimeError(f"it does not compile:\n{log}")
            return fetch("Code")
        finally:
            library.hiprtcDestroyProgram(byref(program))

    # hiprtcVersion() is the same in every release.
    return cached([source, str(torch.version.hip), os.path.realpath(library._name), *flags], build)


class HipRuntime(DrivenRuntime):
    def __init__(self, index: int, architecture: str, multiprocessors: int, library: str) -> None:
        self._index, self._architecture = index, architecture
        self._loader = _C.HipDriver(library, index)
        super().__init__(describe(multiprocessors, architecture), self._loader, proven=False)

    def compile(self, source: str) -> bytes:
        return compile_kernel(source, self._architecture)

    def load(self, call: KernelCall) -> int:
        return self._loader.load(self.compile(hip_source(call.source)), call.entry)

    def stream(self) -> int:
        return raw_stream(self._index)


def open_runtime(device: torch.device) -> HipRuntime:
    properties = torch.cuda.get_device_properties(device)
    architecture = properties.gcnArchName
    if not _KNOWN.fullmatch(architecture.partition(":")[0]):
        raise Unsupported(f"fusedk does not know the GPU {architecture}")
    hiprtc()
    library = _library_with("hipModuleLaunchKernel", "libamdhip64.so")
    return HipRuntime(device.index, architecture, properties.multi_processor_count, library)
