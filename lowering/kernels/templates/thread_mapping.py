"""What the elementwise and reduction templates share: the mapping of threads to x and y."""

import math
from abc import abstractmethod
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

from fusedk.lowering.codegen.source import Constant
from fusedk.lowering.configs.choice import Family, Rules, Space, powers_of_two
from fusedk.lowering.kernels.layouts import power_of_two_above
from fusedk.lowering.kernels.records import Launch
from fusedk.lowering.kernels.templates.configs import Config1D, Config2D
from fusedk.lowering.kernels.templates.operands import Axes, TemplateProblem
from fusedk.lowering.kernels.templates.template import (
    MOST_GROUP_THREADS,
    Description,
    Template,
    vector_rule,
)
from fusedk.lowering.runtime.platform import Device
from fusedk.lowering.shapes import ceil_div

THREADS = 256
# A thread mapping counts in 32 bits, and looks several steps of all its threads ahead.
MOST_THREADS = 2**28
_MOST_ITEMS = 2**31
_LOADS_AT_ONCE, _VALUES_AT_ONCE = 8, 32


class ThreadMapping(Template[Config2D]):
    config_type = Config2D
    vectors = (1, 2, 4)
    axes: tuple[str, str]  # What `sizes` calls x and y.

    def __init__(self, problem: TemplateProblem, xs: Axes, ys: Axes, along_y: bool = False) -> None:
        """Map threads to `xs` and `ys`, with vectors along x, or `along_y`."""
        self.problem, self.xs, self.ys, self.along_y = problem, xs, ys, along_y
        self.sizes = {self.axes[1]: ys.count, self.axes[0]: xs.count}
        inputs = " and ".join(map(self._how_read, range(len(problem.inputs))))
        self.kind = {"reads": inputs, "writes": problem.result.dtype}
        threads = powers_of_two(1, MOST_GROUP_THREADS)
        self.space = {
            "vector": self.vectors,
            "threads_x": threads,
            "threads_y": threads,
            "groups_x": _group_counts(xs),
            "groups_y": _group_counts(ys),
            "fetch": ("strided", "contiguous"),
        }

    def _how_read(self, index: int) -> str:
        along, across = (self.ys, self.xs) if self.along_y else (self.xs, self.ys)
        step = along.strides[index][-1]
        repeats = across.count > 1 and not any(across.taken_strides(index))
        way = "strided" if step > 1 else "dense" if step else "constant"
        return f"{'repeated ' * repeats}{way} {8 * self.problem.inputs[index].itemsize}-bit"

    @abstractmethod
    def loads_at_once(self, config: Config2D) -> int:
        """How many vectors of each input a thread has in flight."""

    def usable(self, vector: int) -> int:
        return (self.ys if self.along_y else self.xs).usable(vector)

    def widest(self) -> int:
        return max(map(self.usable, self.vectors))

    def items(self, vector: int) -> tuple[int, int]:
        """How many vectors or elements there are along x and along y."""
        x, y, vector = self.xs.count, self.ys.count, self.usable(vector)
        return (x, y // vector) if self.along_y else (x // vector, y)

    def trips(self, config: Config2D) -> tuple[int, int]:
        """The most items that a thread has along x and y."""
        x, y = self.items(config.vector)
        threads = config.threads_x * config.groups_x, config.threads_y * config.groups_y
        return ceil_div(x, threads[0]), ceil_div(y, threads[1])

    def most_loads(self, vector: int) -> int:
        """The power of two that keeps memory busy without too many registers."""
        room = _VALUES_AT_ONCE // (len(self.problem.inputs) * self.usable(vector))
        return min(_LOADS_AT_ONCE, power_of_two_above(max(room, 1) + 1) // 2)

    def needs(self, config: Config2D) -> Description:
        values = self.loads_at_once(config) * len(self.problem.inputs) + 1
        return Description(
            self.name,
            config,
            self.space,
            self.sizes,
            threads=(config.threads_x, config.threads_y),
            groups=(config.groups_x, config.groups_y),
            registers=values * self.usable(config.vector),
        )

    def rules(self, config: Config2D) -> Rules:
        yield vector_rule(config.vector)
        yield config.fetch != "staged", "only the product is staged through shared memory"
        yield max(self.xs.count, self.ys.count) < _MOST_ITEMS, "the tensors are too large"
        threads = config.threads_x * config.groups_x * config.threads_y * config.groups_y
        yield threads <= MOST_THREADS, f"the groups have {threads} threads, over {MOST_THREADS}"

    def is_sensible(self, config: Config2D) -> bool:
        (x, y), trips = self.items(config.vector), self.trips(config)
        return (
            config.vector == self.usable(config.vector)
            and (config.groups_x - 1) * config.threads_x < x
            and (config.groups_y - 1) * config.threads_y < y
            and (config.fetch == "strided" or max(trips) > 1)
        )

    def traits(self, sizes: Mapping[str, int], config: Config2D, device: Device) -> Iterable[float]:
        x, y = (sizes[axis] for axis in self.axes)
        alignment = math.gcd(y if self.along_y else x, 4)
        threads, groups = config.threads_x * config.threads_y, config.groups_x * config.groups_y
        trips_x = x / (config.threads_x * config.groups_x * (1 if self.along_y else config.vector))
        trips_y = y / (config.threads_y * config.groups_y * (config.vector if self.along_y else 1))
        trips = math.ceil(trips_x) * math.ceil(trips_y)
        filling = threads * groups / device.multiprocessors
        return x * y, alignment / config.vector, threads, groups, filling, trips_x, trips_y, trips

    def launch(
        self, kernel: str, config: Config2D, constants: dict[str, Constant], operands: Any
    ) -> Launch:
        of_threads = {
            "THREADS_X": config.threads_x,
            "THREADS_Y": config.threads_y,
            "CONTIGUOUS": config.fetch == "contiguous",
        }
        shares = zip("xy", (config.groups_x, config.groups_y), self.trips(config), strict=True)
        params = {"operands": operands}
        params |= {axis: {"groups": groups, "longest": trips} for axis, groups, trips in shares}
        grid = config.groups_x * config.groups_y, config.threads_x * config.threads_y
        return Launch(kernel, constants | of_threads, params, *grid)


class Flat(Template[Config1D]):
    """A 1-D template: a thread mapping whose axes are all in x."""

    config_type = Config1D

    def __init__(self, family: Family, mapping: ThreadMapping) -> None:
        self.name = self.family = family
        self.kind, self.sizes, self._mapping = mapping.kind, {"n": mapping.xs.count}, mapping
        self.space: Space = {
            "vector": mapping.vectors,
            "threads": powers_of_two(32, MOST_GROUP_THREADS),
            "groups": mapping.space["groups_x"],
            "fetch": mapping.space["fetch"],
        }

    def default(self, device: Device) -> Config1D:
        config = self._mapping.default(device)
        return Config1D(config.vector, THREADS, config.groups_x)

    def needs(self, config: Config1D) -> Description:
        return replace(
            self._mapping.needs(config.in_2d()),
            template=self.name,
            config=config,
            space=self.space,
            sizes=self.sizes,
            threads=(config.threads,),
            groups=(config.groups,),
        )

    def rules(self, config: Config1D) -> Rules:
        return self._mapping.rules(config.in_2d())

    def is_sensible(self, config: Config1D) -> bool:
        return self._mapping.is_sensible(config.in_2d())

    def traits(self, sizes: Mapping[str, int], config: Config1D, device: Device) -> Iterable[float]:
        x, y = self._mapping.axes
        return self._mapping.traits({x: sizes["n"], y: 1}, config.in_2d(), device)

    def launches(self, config: Config1D, device: Device) -> list[Launch]:
        return self._mapping.launches(config.in_2d(), device)


def _group_counts(axes: Axes) -> tuple[int, ...]:
    return powers_of_two(1, min(power_of_two_above(axes.count), MOST_THREADS // THREADS))
