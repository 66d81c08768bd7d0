"""An NVIDIA GPU. platform.h, ampere/ and hopper/ stand in for the headers that hold assembly."""

import ctypes
from functools import cache

from fusedk import _C
from fusedk.lowering.runtime.cuda import compile_kernel
from fusedk.lowering.runtime.driven import DrivenRuntime
from fusedk.lowering.runtime.targets import GPUS
from support.emulator.building import KERNEL_GCC, build, drivers


@cache
def load(source, entry):
    compile_kernel(source, "compute_90a", "--fdevice-syntax-only")  # It must also be valid CUDA.
    library = ctypes.CDLL(build(source, KERNEL_GCC, "-includeplatform.h"))
    return ctypes.cast(library[entry], ctypes.c_void_p).value


class EmulatedCuda(DrivenRuntime):
    def __init__(self, gpu="h100"):
        driver = _C.CudaDriver(drivers()._name, 0)
        super().__init__(GPUS[gpu], driver, proven=True)

    def load(self, call):
        return load(call.source, call.entry)

    def stream(self):
        return 0
