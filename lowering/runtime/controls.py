"""Settings of the whole process, which change how kernels run."""

import os
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch

from fusedk.lowering.checks import expect
from fusedk.lowering.runtime.disk_cache import package_folder
from fusedk.lowering.runtime.platform import Device, Forced, Unsupported, runtime_for
from fusedk.lowering.runtime.targets import default_device

_FORBIDS_TF32 = os.environ.get("NVIDIA_TF32_OVERRIDE") == "0"  # As it does to cuBLAS.


def allows_tf32() -> bool:
    return torch.backends.cuda.matmul.fp32_precision == "tf32" and not _FORBIDS_TF32


class Planning(NamedTuple):
    """The settings that a plan depends on."""

    num_sms: int = 0
    compiled_dims: str = ""
    forced: Forced = ()
    revision: int = 0  # Of the tuning results.
    allows_tf32: bool = False

    def applied_to(self, device: Device) -> Device:
        usable = min(self.num_sms or device.multiprocessors, device.multiprocessors)
        return replace(
            device,
            multiprocessors=usable,
            compiled_dims=self.compiled_dims,
            forced=self.forced,
            allows_tf32=self.allows_tf32,
        )


@dataclass
class _Controls:
    planning: Planning
    tc_util: int = 0

    def now(self) -> Planning:
        """With torch's precision flag as it stands."""
        return self.planning._replace(allows_tf32=True) if allows_tf32() else self.planning

    def forget_plans(self) -> None:
        self.planning = self.planning._replace(revision=self.planning.revision + 1)


CONTROLS = _Controls(Planning())


def _current_device() -> Device:
    try:
        return runtime_for(default_device()).device
    except Unsupported as reason:
        raise RuntimeError(f"fusedk cannot run its kernels: {reason}") from None


def initialise() -> None:
    """Find the current device's driver, compiler and headers now, and raise if one is missing.

    Without this call they are found on first use, and stock ops stand in for what is missing.
    """
    _current_device()
    if not (header := package_folder("fusedk.csrc") / "portable" / "common.h").is_file():
        raise RuntimeError(f"fusedk cannot run its kernels: {header} is missing")


def _expect_count(name: str, value: int, most: int) -> None:
    valid = type(value) is int and 0 <= value <= most
    expect(valid, f"{name} is {value!r}, expected an integer from 0 to {most}")


def set_num_sms(num_sms: int) -> None:
    """From the next call on, persistent kernels use so many multiprocessors; 0 means all."""
    _expect_count("num_sms", num_sms, _current_device().multiprocessors)
    CONTROLS.planning = CONTROLS.planning._replace(num_sms=num_sms)


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def get_num_sms() -> int:
    """How many of the current device's multiprocessors are used."""
    return CONTROLS.planning.applied_to(_current_device()).multiprocessors


def set_tc_util(percent: int) -> None:
    """A hint of how busy tensor cores may be; 0 means 100. No kernel is slowed down for it."""
    _expect_count("tc_util", percent, 100)
    CONTROLS.tc_util = percent


def get_tc_util() -> int:
    return CONTROLS.tc_util or 100


def set_compiled_dims(dims: str) -> None:
    """From the next call on, a tiled GEMM is compiled for each value of these of its sizes."""
    letters = isinstance(dims, str) and set(dims) <= set("mnk")
    expect(letters, f"compiled_dims is {dims!r}, expected some of the letters 'mnk'")
    ordered = "".join(letter for letter in "mnk" if letter in dims)
    CONTROLS.planning = CONTROLS.planning._replace(compiled_dims=ordered)


def get_compiled_dims() -> str:
    return CONTROLS.planning.compiled_dims
