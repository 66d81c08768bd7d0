"""What the rest of fusedk knows of a device, and how it finds the device's runtime."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

import torch

from fusedk import _C


@dataclass(frozen=True)
class Device:
    """All that a plan may depend on, so that plans can be made for a device that is absent."""

    multiprocessors: int
    tensor_cores: bool
    clusters: bool
    dependent_launch: bool
    warpgroups: bool  # With wgmma and TMA.

    def portable(self) -> "Device":
        """The device as the portable kernels see it."""
        return Device(self.multiprocessors, False, False, False, False)


class Runtime(Protocol):
    device: Device
    driver: _C.Driver

    def load(self, source: str, entry: str, shared_bytes: int) -> int:
        """Compile a kernel, or find it compiled, and return its handle."""

    def stream(self) -> int:
        """The handle of torch's current stream."""


class Unsupported(Exception):
    """fusedk has no kernel for this call on this device, or a slower one. The message says why."""


# By device type. Each raises Unsupported for a device that it cannot drive.
RUNTIMES: dict[str, Callable[[torch.device], Runtime]] = {}


def runtime_for(device: torch.device) -> Runtime:
    if device.type not in RUNTIMES:
        raise Unsupported(f"fusedk has no {device.type} kernels")
    return RUNTIMES[device.type](device)
