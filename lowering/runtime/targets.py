"""Platforms by name, so that a report can be made for a device that is absent."""

from typing import Literal, get_args

import torch

from fusedk.lowering.runtime import cuda, hip, metal
from fusedk.lowering.runtime.platform import Device, runtime_for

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
    present = find_device(target)
    if present is None and (gpu := _TYPICAL.get(target, target)) in GPUS:
        return GPUS[gpu]
    return runtime_for(present or torch.device(target)).device
