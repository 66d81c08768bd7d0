"""The elementwise templates, on portable/map_expression.cu."""

from dataclasses import replace
from typing import Any

from fusedk.lowering.configs.choice import Rules
from fusedk.lowering.kernels.layouts import distinct_elements, power_of_two_above
from fusedk.lowering.kernels.records import Launch
from fusedk.lowering.kernels.templates.configs import Config2D
from fusedk.lowering.kernels.templates.operands import Axes, TemplateProblem, describe_operands
from fusedk.lowering.kernels.templates.template import Template
from fusedk.lowering.kernels.templates.thread_mapping import (
    MOST_THREADS,
    THREADS,
    Flat,
    ThreadMapping,
)
from fusedk.lowering.runtime.platform import Device
from fusedk.lowering.shapes import ceil_div

_MOST_GROUPS = MOST_THREADS // THREADS
_GROUPS_TO_FILL = 4  # So many groups fill a multiprocessor.
_TILE_WIDTH = 16
_BYTES_AT_ONCE = 64  # If a thread moves more at once, the last groups end late.
_TILED_LOADS = 4


def elementwise_templates(problem: TemplateProblem) -> list[Template[Any]]:
    """The 1-D and 2-D templates, default first: 2-D if an input is transposed, to read tiles."""
    result = problem.result
    axes = Axes.of(problem.tensors, range(result.ndim), result)
    flat = Flat("elementwise 1-D", _Map(problem, axes, Axes.of(problem.tensors, (), result)))
    tiled = _Tiled(problem, *axes.split())
    transposed = any(s[-1] > 1 and s[-2:-1] == [1] for s in map(list, axes.strides))
    return [tiled, flat] if transposed else [flat, tiled]


class _Map(ThreadMapping):
    name = family = "elementwise 2-D"
    axes = ("n", "m")

    def default(self, device: Device) -> Config2D:
        vector = self.widest()
        one_each = ceil_div(self.items(vector)[0], THREADS)
        filling = min(one_each, _GROUPS_TO_FILL * device.multiprocessors)
        moved = sum(x.itemsize * distinct_elements(x) for x in self.problem.tensors)
        vector_bytes = vector * moved // self.xs.count
        loads = min(self.most_loads(vector), power_of_two_above(_BYTES_AT_ONCE // vector_bytes))
        groups = max(ceil_div(one_each, loads), filling)
        return Config2D(vector, THREADS, 1, min(groups, _MOST_GROUPS), 1)

    def _batch(self, config: Config2D) -> tuple[int, int]:
        x, y = map(power_of_two_above, self.trips(config))
        most = self.most_loads(config.vector)
        return min(x, most), min(y, most // min(x, most))

    def loads_at_once(self, config: Config2D) -> int:
        x, y = self._batch(config)
        return x * y

    def launches(self, config: Config2D, device: Device) -> list[Launch]:
        vector = self.usable(config.vector)
        constants, operands = describe_operands(self.problem, self.xs, self.ys, vector)
        constants["X_AT_ONCE"], constants["Y_AT_ONCE"] = self._batch(config)
        launch = self.launch("portable/map_expression", config, constants, operands)
        return [replace(launch, auxiliary=True)]


class _Tiled(_Map):
    vectors = (1,)  # type: ignore[assignment]

    def default(self, device: Device) -> Config2D:
        x, y = self.items(1)
        threads_y = min(THREADS // min(_TILE_WIDTH, power_of_two_above(x)), power_of_two_above(y))
        threads_x = THREADS // threads_y
        across, down = ceil_div(x, threads_x), ceil_div(y, threads_y)
        spare = across * down // (_GROUPS_TO_FILL * device.multiprocessors)
        loads = min(self.most_loads(1), _TILED_LOADS, power_of_two_above(spare))
        along_x = min(max(loads // 2, 1), power_of_two_above(across))
        groups_x = min(ceil_div(across, along_x), _MOST_GROUPS)
        groups_y = min(ceil_div(down, loads // along_x), _MOST_GROUPS // groups_x)
        return Config2D(1, threads_x, threads_y, groups_x, groups_y)

    def rules(self, config: Config2D) -> Rules:
        yield config.vector == 1, f"vector is {config.vector}, and this template needs 1"
        yield from super().rules(config)
