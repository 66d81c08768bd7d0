"""What the rest of fusedk knows of a device, and how it finds the device's runtime."""

import re
import warnings
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Protocol

import torch
from torch import Tensor

from fusedk.lowering.architectures.architecture import Architecture
from fusedk.lowering.architectures.sm80 import SM80
from fusedk.lowering.codegen.source import Kind

# Parameters, for a family of kernels by its name or for one problem by its key.
Forced = tuple[tuple[Hashable, tuple[tuple[str, Any], ...]], ...]
_STANDS_IN = " as an A100"


@dataclass(frozen=True)
class Device:
    """All that a plan may depend on, so that plans can be made for a device that is absent."""

    architecture: Architecture
    multiprocessors: int
    compiled_dims: str = ""  # Which of a GEMM's M, N and K its kernel has as constants.
    tokens_vary: bool = False  # From call to call, so a kernel should serve many lengths.
    name: str = ""  # Under which its tuning results are kept. An absent device has none.
    forced: Forced = ()
    allows_tf32: bool = False

    def under(self, policy: str) -> "Device":
        """The device as the policy has it planned."""
        if policy == "portable":
            return replace(self, architecture=self.architecture.portable())
        if policy == "ampere" and self.platform == "cuda" and self.architecture != SM80:
            room = min(SM80.most_shared_bytes, self.architecture.most_shared_bytes)
            name = self.name and self.name.removesuffix(_STANDS_IN) + _STANDS_IN
            return replace(self, architecture=replace(SM80, most_shared_bytes=room), name=name)
        return self

    @property
    def platform(self) -> str:
        return self.architecture.platform


@dataclass(frozen=True)
class KernelCall:
    """A launch as a runtime sees it, with its parameters as 64-bit words."""

    kernel: str
    source: str
    fields: Mapping[str, Kind]
    blocks: int
    block_groups: int
    threads: int
    cluster: int
    shared_bytes: int
    dependent: bool  # A programmatic dependent launch.
    words: Sequence[int]  # A pointer's word is an offset in bytes from its buffer's address.
    pointers: Sequence[tuple[int, int]]  # (word, buffer)
    tensor_maps: Sequence[int]  # The words at which they start.

    @property
    def entry(self) -> str:
        return self.kernel.rpartition("/")[2]


# Takes the buffers and their addresses.
Run = Callable[[Sequence[Tensor], Sequence[int]], None]


class Runtime(Protocol):
    device: Device
    # Whether fusedk is tested on such hardware. If not, each kernel's first use is checked.
    proven: bool

    def prepare(self, calls: Sequence[KernelCall]) -> Run:
        """Compile the kernels, or find them compiled. Raises KernelError if one is refused."""


class Unsupported(Exception):
    """fusedk has no kernel for this call on this device, or a slower one. The message says why."""


class KernelError(RuntimeError):
    """A kernel does not compile or load, or gives a wrong result."""


class FallbackWarning(RuntimeWarning):
    """Stock ops run in place of kernels that should have worked."""


_WARNED: set[str] = set()
_NO_MEMORY = re.compile("out of memory|allocate memory|ALLOC_FAILED|Invalid buffer size")


def is_out_of_memory(error: RuntimeError) -> bool:
    """Only the CUDA allocator has a class for it. MPS, the drivers and cuBLAS use words."""
    return isinstance(error, torch.OutOfMemoryError) or bool(_NO_MEMORY.search(str(error)))


def warn_once(platform: str, reason: object) -> None:
    """A broken toolchain breaks every kernel, so only a platform's first failure is told."""
    if platform not in _WARNED:
        _WARNED.add(platform)
        message = f"fusedk falls back to stock PyTorch (`fusedk selftest` says for what): {reason}"
        warnings.warn(message, FallbackWarning, stacklevel=1)


# By device type. Each raises Unsupported for a device that it cannot drive.
RUNTIMES: dict[str, Callable[[torch.device], Runtime]] = {}


def runtime_for(device: torch.device) -> Runtime:
    if device.type not in RUNTIMES:
        raise Unsupported(f"fusedk has no {device.type} kernels")
    return RUNTIMES[device.type](device)
