"""Platforms by name, so that a report can be made for a device that is absent."""

import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Literal, get_args
from unittest.mock import patch

import torch

from fusedk.lowering.runtime import cuda, hip, metal
from fusedk.lowering.runtime.platform import (
    RUNTIMES,
    Device,
    KernelCall,
    KernelError,
    Run,
    Runtime,
    Unsupported,
    runtime_for,
)

Platform = Literal["cuda", "hip", "mps", "cpu"]
PLATFORMS: tuple[Platform, ...] = get_args(Platform)
Gpu = Literal["h100", "a100", "l4", "rtx4090", "rtx5090", "b200", "mi300x", "m3-max"]
GPUS: dict[str, Device] = {
    "h100": cuda.describe((9, 0), multiprocessors=132),
    "a100": cuda.describe((8, 0), multiprocessors=108),
    "l4": cuda.describe((8, 9), multiprocessors=58),
    "rtx4090": cuda.describe((8, 9), multiprocessors=128),
    "rtx5090": cuda.describe((12, 0), multiprocessors=170),
    "b200": cuda.describe((10, 0), multiprocessors=148),
    "mi300x": hip.describe(multiprocessors=304),
    "m3-max": metal.describe(cores=40),
}
# As their drivers name them. A plan for a card then uses the tuning results that are kept for it.
_NAMES = {
    "h100": "NVIDIA H100 80GB HBM3",
    "a100": "NVIDIA A100-SXM4-80GB",
    "l4": "NVIDIA L4",
    "rtx4090": "NVIDIA GeForce RTX 4090",
    "rtx5090": "NVIDIA GeForce RTX 5090",
    "b200": "NVIDIA B200",
    "mi300x": "gfx942:sramecc+:xnack-",
    "m3-max": "Apple M3 Max",
}
_TYPICAL = {"cuda": "h100", "hip": "mi300x", "mps": "m3-max"}  # For a device that is absent.


def platform_named(target: str) -> str:
    """A target is a platform, or one of `GPUS`."""
    return GPUS[target].platform if target in GPUS else target


def platform_of(device: torch.device) -> str:
    """Torch's ROCm build calls AMD's GPUs `cuda`."""
    return "hip" if device.type == "cuda" and torch.version.hip else device.type


def default_device() -> torch.device:
    """This machine's accelerator, or else its CPU."""
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    if accelerator is None:
        return torch.device("cpu")
    return torch.device(accelerator.type, torch.accelerator.current_device_index())


def find_device(platform: str) -> torch.device | None:
    devices = (default_device(), torch.device("cpu"))
    return next((device for device in devices if platform_of(device) == platform), None)


def description_of(target: str) -> Device:
    """That GPU; or this machine's device of that platform, or a typical one if it has none."""
    if target in GPUS:
        return replace(GPUS[target], name=_NAMES[target])
    present = find_device(target)
    if present is None and target in _TYPICAL:
        return GPUS[_TYPICAL[target]]
    return runtime_for(present or torch.device(target)).device


@dataclass
class _Described:
    device: Device
    proven: bool = True

    def prepare(self, calls: Sequence[KernelCall]) -> Run:
        raise KernelError("this device is only planned for")


@contextmanager
def planning_for(device: Device) -> Iterator[None]:
    """In this thread, take every tensor to be on that device, and load nothing."""
    thread, real = threading.get_ident(), dict(RUNTIMES)

    def runtime(place: torch.device) -> Runtime:
        if threading.get_ident() == thread:
            return _Described(device)
        if place.type not in real:
            raise Unsupported(f"fusedk has no {place.type} kernels")
        return real[place.type](place)

    with patch.dict(RUNTIMES, dict.fromkeys([*real, "meta"], runtime)):
        yield
