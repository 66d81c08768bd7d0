"""What every template offers: its parameter space, a default, its needs, and its launches."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Generic, TypeVar

from fusedk.lowering.kernels.records import Launch, supported
from fusedk.lowering.kernels.templates.configs import Config
from fusedk.lowering.runtime.platform import Device

FLOAT_BYTES = 4
MOST_GROUP_THREADS = 1024
Space = Mapping[str, Sequence[Any]]  # The values worth trying for each field of a config.
Rules = Iterator[tuple[bool, str]]  # Conditions, each with what to say if it does not hold.
C = TypeVar("C", bound=Config)


@dataclass(frozen=True)
class Description:
    """A template in one configuration, for one problem on one device."""

    template: str
    config: Config
    space: Space
    sizes: Mapping[str, int]
    threads: tuple[int, ...]  # Of a group, along each axis.
    groups: tuple[int, ...]
    registers: int  # The values that a thread holds at once, without addresses.
    shared_bytes: int = 0
    workspace_bytes: int = 0
    reason: str | None = None  # Why it cannot run.

    @property
    def valid(self) -> bool:
        return self.reason is None


class Template(ABC, Generic[C]):
    """A template for one problem, whose tensors are on the `meta` device."""

    name: str
    config_type: type[C]
    space: Space
    sizes: Mapping[str, int]

    @abstractmethod
    def default(self, device: Device) -> C:
        """A configuration chosen by rules of thumb."""

    @abstractmethod
    def needs(self, config: C) -> Description:
        """The description, but for its validity."""

    @abstractmethod
    def rules(self, config: C) -> Rules:
        """Those of this template alone."""

    @abstractmethod
    def launches(self, config: C, device: Device) -> list[Launch]:
        """For a valid configuration."""

    def plan(self, device: Device) -> list[Launch]:
        description = self.describe(self.default(device), device)
        supported(description.valid, str(description.reason))
        return self.launches(description.config, device)  # type: ignore[arg-type]

    def describe(self, config: C, device: Device) -> Description:
        needs = self.needs(config)
        rules = [*self.rules(config), *_device_rules(needs, device)]
        return replace(needs, reason=next((reason for holds, reason in rules if not holds), None))


def _device_rules(needs: Description, device: Device) -> Rules:
    threads, shared = math.prod(needs.threads), needs.shared_bytes
    yield threads <= MOST_GROUP_THREADS, f"a group has {threads} threads, over {MOST_GROUP_THREADS}"
    yield threads % 32 == 0, f"a group has {threads} threads, which is not a multiple of 32"
    yield (
        shared <= device.shared_bytes,
        f"it needs {shared} bytes of shared memory, and the device has {device.shared_bytes}",
    )
    groups = math.prod(needs.groups)
    fits = groups < 2**31 and groups * threads <= device.most_threads
    yield fits, f"{groups} groups are more than the device can launch"


def vector_rule(vector: int) -> tuple[bool, str]:
    return vector <= 4, f"vector is {vector}, expected 1 to 4"


def powers_of_two(least: int, most: int) -> tuple[int, ...]:
    return tuple(least << shift for shift in range((most // least).bit_length()))
