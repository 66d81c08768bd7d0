"""What every template offers: its parameter space, a default, its needs, and its launches."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Generic, TypeVar

from fusedk.lowering.configs.choice import (
    MOST_WORKSPACE_BYTES,
    Choice,
    Family,
    Origin,
    Rules,
    Space,
)
from fusedk.lowering.kernels.records import Launch, check_runs
from fusedk.lowering.kernels.templates.configs import Config
from fusedk.lowering.runtime.platform import Device

FLOAT_BYTES = 4
MOST_GROUP_THREADS = 1024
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
    origin: Origin = "forced"  # Of the configuration.

    @property
    def valid(self) -> bool:
        return self.reason is None


class Template(ABC, Generic[C]):
    """A template for one problem, whose tensors are on the `meta` device."""

    name: str
    family: Family
    kind: Mapping[str, Any]  # What decides the speed, besides the sizes.
    related: Sequence[Mapping[str, Any]] = ({},)
    config_type: type[C]
    space: Space
    sizes: Mapping[str, int]

    @abstractmethod
    def default(self, device: Device) -> C:
        """A configuration chosen by rules of thumb."""

    @abstractmethod
    def needs(self, config: C) -> Description:
        """Describe what a configuration needs, without judging whether it is valid."""

    @abstractmethod
    def rules(self, config: C) -> Rules:
        """The rules that a configuration must meet for this template alone."""

    @abstractmethod
    def launches(self, config: C, device: Device) -> list[Launch]:
        """The launches of a valid configuration."""

    @abstractmethod
    def is_sensible(self, config: C) -> bool:
        """Whether a search should try it."""

    @abstractmethod
    def traits(self, sizes: Mapping[str, Any], config: C, device: Device) -> Iterable[float]:
        """Positive numbers that describe a configuration at these sizes to the predictor."""

    def hints(self, device: Device) -> Iterable[C]:
        return ()

    def choice(self, device: Device) -> Choice[C]:
        def is_sensible(config: C) -> bool:
            fits = self.needs(config).workspace_bytes <= MOST_WORKSPACE_BYTES
            return fits and self.is_sensible(config)

        return Choice(
            *(self.family, self.kind, self.sizes, device, self.default(device), self.space),
            rules=lambda config: self._all_rules(config, device),
            is_sensible=is_sensible,
            hints=lambda: self.hints(device),
            traits=lambda sizes, config: self.traits(sizes, config, device),
            related=self.related,
        )

    def plan(self, device: Device) -> list[Launch]:
        choice = self.choice(device)
        check_runs(choice)
        launches = self.launches(choice.config, device)
        launches[0].choice = choice
        return launches

    def describe(self, config: C, device: Device) -> Description:
        broken = (reason for holds, reason in self._all_rules(config, device) if not holds)
        return replace(self.needs(config), reason=next(broken, None))

    def _all_rules(self, config: C, device: Device) -> Rules:
        yield from self.rules(config)
        yield from _device_rules(self.needs(config), device)


def _device_rules(needs: Description, device: Device) -> Rules:
    threads, shared = math.prod(needs.threads), needs.shared_bytes
    most = device.architecture.shared_bytes
    yield threads <= MOST_GROUP_THREADS, f"a group has {threads} threads, over {MOST_GROUP_THREADS}"
    yield threads % 32 == 0, f"a group has {threads} threads, which is not a multiple of 32"
    yield (
        shared <= most,
        f"it needs {shared} bytes of shared memory, and the device has {most}",
    )
    groups = math.prod(needs.groups)
    fits = groups < 2**31 and groups * threads <= device.architecture.most_threads
    yield fits, f"{groups} groups are more than the device can launch"


def vector_rule(vector: int) -> tuple[bool, str]:
    return vector <= 4, f"vector is {vector}, expected 1 to 4"
