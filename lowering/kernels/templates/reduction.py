"""The reduction templates, on portable/reduce_expression.cu."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Literal

import torch

from fusedk.lowering.codegen.source import Enumerator
from fusedk.lowering.expression.ir import IDENTITY
from fusedk.lowering.kernels.layouts import bit_mask, distinct_elements, power_of_two_above
from fusedk.lowering.kernels.records import Launch
from fusedk.lowering.kernels.templates.configs import Config2D
from fusedk.lowering.kernels.templates.operands import (
    Axes,
    TemplateProblem,
    describe_operands,
    template_function,
)
from fusedk.lowering.kernels.templates.template import FLOAT_BYTES, Description, Template
from fusedk.lowering.kernels.templates.thread_mapping import (
    MOST_THREADS,
    THREADS,
    Flat,
    ThreadMapping,
)
from fusedk.lowering.runtime.platform import Device
from fusedk.lowering.shapes import ceil_div

Reduction = Literal["sum", "max", "min"]
_UNCHANGED = template_function(IDENTITY)
_GROUPS_TO_FILL = 4  # So many groups fill a multiprocessor.
_LEAST_TRIPS = 4  # Fewer do not pay for combining the threads' totals.
_LEAST_ROW_THREADS = 4
_LEAST_TRIPS_TO_SPLIT = 16  # Fewer do not pay for a second launch.


def reduction_template(
    problem: TemplateProblem, reduction: Reduction, dims: Sequence[int] | None
) -> Template[Any]:
    """The template that reduces `dims`, or all if None, to a contiguous result without them."""
    if dims is None:
        every = range(problem.inputs[0].ndim)
        return Flat("reduce 1-D", _reducer(problem, reduction, every, padding=0))
    return _reducer(problem, reduction, dims)


def _reducer(
    problem: TemplateProblem, reduction: Reduction, dims: Sequence[int], padding: int = 1
) -> "_Reduce":
    shape = problem.inputs[0].shape
    kept = [dim for dim in range(len(shape)) if dim not in dims]
    spread = problem.result.view([1 if dim in dims else n for dim, n in enumerate(shape)])
    tensors = [*problem.inputs, spread.expand(shape)]
    leader = max(range(len(problem.inputs)), key=lambda i: distinct_elements(tensors[i]))
    xs, ys = (Axes.of(tensors, group, tensors[leader]) for group in (dims, kept))
    steps = [axes.strides[leader][-1] for axes in (xs, ys)]
    columns = ys.count > 1 and (xs.count == 1 or 0 < steps[1] < steps[0])
    return _Reduce(problem, xs, ys, columns, reduction, padding)


class _Reduce(ThreadMapping):
    axes = ("reduced", "kept")

    def __init__(
        self,
        problem: TemplateProblem,
        xs: Axes,
        ys: Axes,
        columns: bool,
        reduction: Reduction,
        padding: int,
    ) -> None:
        super().__init__(problem, xs, ys, along_y=columns)
        self.family = "reduce columns" if columns else "reduce rows"
        self.name = self.family
        self._reduction, self._padding = reduction, padding

    def default(self, device: Device) -> Config2D:
        vector = self.widest()
        x, y = self.items(vector)
        side_by_side = min(32, power_of_two_above(y)) if self.along_y else 1
        wanted = power_of_two_above(ceil_div(x, _LEAST_TRIPS * (2 if self.along_y else 1)))
        # A row's threads read whole cache lines, however short it is.
        least = 1 if self.along_y else min(power_of_two_above(x), _LEAST_ROW_THREADS)
        threads_x = min(THREADS // side_by_side, max(wanted, least))
        threads_y = THREADS // threads_x
        groups_y = min(ceil_div(y, threads_y), MOST_THREADS // THREADS)
        trips = ceil_div(x, threads_x)
        filling = _GROUPS_TO_FILL * device.multiprocessors // groups_y
        groups_x = min(filling, trips // _LEAST_TRIPS) if trips > _LEAST_TRIPS_TO_SPLIT else 1
        return Config2D(vector, threads_x, threads_y, max(groups_x, 1), groups_y)

    def loads_at_once(self, config: Config2D) -> int:
        return min(self.most_loads(config.vector), power_of_two_above(self.trips(config)[0]))

    def needs(self, config: Config2D) -> Description:
        pieces = config.groups_x if config.groups_x > 1 else 0
        return replace(
            super().needs(config),
            shared_bytes=(config.threads_x + self._padding) * config.threads_y * FLOAT_BYTES,
            workspace_bytes=pieces * self.ys.count * FLOAT_BYTES,
        )

    def launches(self, config: Config2D, device: Device) -> list[Launch]:
        if config.groups_x == 1:
            return [self._launch(self.problem, config)]
        result = self.problem.result
        pieces = result.new_empty((config.groups_x, *result.shape), dtype=torch.float32)
        rest = _reducer(TemplateProblem(_UNCHANGED, [pieces], (), result), self._reduction, [0])
        last = rest._launch(rest.problem, replace(rest.default(device), groups_x=1))
        last.dependent = device.architecture.dependent_launch
        return [self._launch(replace(self.problem, result=pieces), config), last]

    def _launch(self, problem: TemplateProblem, config: Config2D) -> Launch:
        vector = self.usable(config.vector)
        constants, operands = describe_operands(
            problem, self.xs, self.ys, vector, self.along_y, piece_stride=self.ys.count
        )
        constants |= {
            "REDUCTION": Enumerator("Reduction", self._reduction),
            "COLUMNS": self.along_y,
            "PADDING": self._padding,
            "AT_ONCE": self.loads_at_once(config),
            "STREAMED_INPUTS": bit_mask(
                config.fetch == "strided" and distinct_elements(x) == x.numel()
                for x in problem.inputs
            ),
        }
        return self.launch("portable/reduce_expression", config, constants, operands)
