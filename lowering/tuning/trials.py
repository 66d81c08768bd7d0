"""Trying configurations of one problem in a plan: alone, and among the launches around it."""

import logging
import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from torch import Tensor

from fusedk.lowering.configs.choice import Choice
from fusedk.lowering.configs.results import Key
from fusedk.lowering.kernels.records import Launch, Step
from fusedk.lowering.oracle.agreement import Expected, agrees
from fusedk.lowering.oracle.reference import expected, needed_from
from fusedk.lowering.runtime.platform import Device, Runtime, Unsupported
from fusedk.lowering.torch_internals import storage_of
from fusedk.lowering.tuning import timing
from fusedk.lowering.tuning.scratch import Memory, Run, Scratch, compile_together

log = logging.getLogger("fusedk")
# From steps, and the results that they must store.
Planner = Callable[[Sequence[Step], Collection[Tensor], Device], list[Launch]]


@dataclass(frozen=True)
class Job:
    """A call that is about to run."""

    steps: Sequence[Step]
    outputs: Collection[Tensor]
    planner: Planner
    device: Device
    memory: Memory
    runtime: Runtime

    @cached_property
    def launches(self) -> list[Launch]:
        return self.planner(self.steps, self.outputs, self.device)


def _steps_of(launches: Sequence[Launch]) -> list[Step]:
    return list(dict.fromkeys(step for launch in launches for step in launch.steps))


class Trials:
    """Times configurations for the problem of one launch. Its fusion is what runs alone."""

    def __init__(self, job: Job, launch: Launch, key: Key) -> None:
        self._job, self._launch, self._key, self._steps = job, launch, key, launch.steps
        own = [index for index, other in enumerate(job.launches) if other.steps is launch.steps]
        self._before, after = job.launches[: own[0]], job.launches[own[-1] + 1 :]
        self.is_whole_call = not (self._before or after)
        stored = {storage_of(x) for index in own for x in job.launches[index].tensors}
        needed = needed_from(self._steps, _steps_of(after), job.memory)
        self._needed = [x for x in needed if storage_of(x) in stored]

    @property
    def choice(self) -> Choice[Any]:
        assert self._launch.choice
        return self._launch.choice

    def plans(self, configs: Sequence[Any]) -> dict[Any, list[Launch]]:
        return self._plans(configs, self._steps, self._needed)

    def times_alone(self, configs: Sequence[Any]) -> list[float]:
        """Infinite for those that cannot be planned, compiled or launched, or are wrong."""
        plans, wanted = self.plans(configs), self._wanted
        compile_together(plans.values(), self._job.runtime)
        runs = {}
        for config, launches in plans.items():
            self._scratch.reset()
            try:
                run = self._scratch.prepare(launches)
                run()
            except RuntimeError as error:
                log.debug("%s drops %s: %s", self._key, config, error)
                continue
            if all(map(agrees, map(self._scratch.live, self._needed), wanted)):
                runs[config] = run
            else:
                log.info("%s drops %s: its results are wrong", self._key, config)
        return self._times(configs, runs)

    def times_in_call(self, configs: Sequence[Any]) -> list[float]:
        """Time the whole call, where kernels overlap and share the cache and the power."""
        job = self._job
        scratch = Scratch(job.steps, job.memory, (), job.runtime)
        plans = self._plans(configs, job.steps, job.outputs)
        return self._times(configs, {x: scratch.prepare(plan) for x, plan in plans.items()})

    def _times(self, configs: Sequence[Any], runs: dict[Any, Run]) -> list[float]:
        times = timing.microseconds(list(runs.values()), self._scratch.device) if runs else []
        found = dict(zip(runs, times, strict=True))
        return [found.get(config, math.inf) for config in configs]

    def _plans(
        self, configs: Sequence[Any], steps: Sequence[Step], outputs: Collection[Tensor]
    ) -> dict[Any, list[Launch]]:
        job, key, plans = self._job, self._key, {}
        for config in configs:
            forced = (*job.device.forced, (key, tuple(vars(config).items())))
            try:
                launches = job.planner(steps, outputs, replace(job.device, forced=forced))
            except Unsupported:
                continue
            # If its fusion refuses a configuration, other kernels take the steps.
            if any(launch.choice and launch.choice.key == key for launch in launches):
                plans[config] = launches
        return plans

    @cached_property
    def _scratch(self) -> Scratch:
        """Copy the true operands, since masks, positions and routing decide the work."""
        job, memory = self._job, self._job.memory
        if self._before:
            operands = [x for step in self._steps for x in step.operands.values()]
            earlier = Scratch(_steps_of(self._before), memory, operands, job.runtime)
            earlier.prepare(self._before)()
            memory = memory | earlier.memory
        return Scratch(self._steps, memory, self._needed, job.runtime)

    @cached_property
    def _wanted(self) -> list[Expected]:
        return expected(self._steps, self._needed, self._scratch.live, self._scratch.device)
