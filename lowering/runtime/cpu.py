"""The CPU: its kernels are in the extension, and run on torch's own threads."""

import ctypes
from collections.abc import Sequence
from dataclasses import replace
from functools import cache

import torch

from fusedk import _C
from fusedk.lowering.architectures.cpu import CPU, CPU_WITH_AMX
from fusedk.lowering.runtime.platform import RUNTIMES, Device, KernelCall, Run
from fusedk.lowering.torch_internals import EXTENSION_PATH, dtypes_without_onednn


@cache
def _parallel_entry() -> int:
    """The address of torch's parallel loop.

    A pool of our own would compete for cores with torch's workers, which spin after each op.
    """
    entry = ctypes.CDLL(EXTENSION_PATH).torch_parallel_for
    return ctypes.cast(entry, ctypes.c_void_p).value or 0


class CpuRuntime:
    proven = True

    def __init__(self, instruction_set: str) -> None:
        self.instruction_set = instruction_set
        # Plans do not depend on the number of threads, so neither do results.
        architecture = CPU_WITH_AMX if torch.cpu._is_amx_tile_supported() else CPU
        self.device = Device(replace(architecture, slow_dtypes=dtypes_without_onednn()), 1)

    def prepare(self, calls: Sequence[KernelCall]) -> Run:
        described = [(c.entry, c.blocks, c.words[: len(c.fields)], c.pointers) for c in calls]
        launches = _C.CpuLaunchList(self.instruction_set, _parallel_entry(), described)
        return lambda _, addresses: launches.run(addresses, torch.get_num_threads())


@cache
def _runtime(device: torch.device) -> CpuRuntime:
    return CpuRuntime(_C.instruction_sets()[0])


RUNTIMES["cpu"] = _runtime
