"""Timing fusedk's kernels against the vendor's, on the operands of a call that is about to run."""

import logging
import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from fusedk.lowering.configs.results import Key, Result, results_for
from fusedk.lowering.kernels.records import Launch, Step, StockCall
from fusedk.lowering.regions.contests import FAMILY, REFEREES, Contender, open_keys
from fusedk.lowering.regions.first_use import is_capturing
from fusedk.lowering.runtime.platform import Device, Unsupported, runtime_for
from fusedk.lowering.tuning.scratch import aside, compile_together, memory_of
from fusedk.lowering.tuning.trials import Job, Planner, Trials

log = logging.getLogger("fusedk")
_CONTENDERS = OURS, VENDORS = Contender(vendor=False), Contender(vendor=True)
_HOST_MICROSECONDS = 25  # For each stock call, which a timing on the GPU does not see.


def _giving_all(winner: Contender, device: Device) -> Device:
    return replace(device, forced=(*device.forced, (FAMILY, tuple(vars(winner).items()))))


class _Contest(Trials):
    """All steps that share fusedk's launch are timed together, so its fusions count."""

    def _plans(
        self, configs: Sequence[Any], steps: Sequence[Step], outputs: Collection[Tensor]
    ) -> dict[Any, list[Launch]]:
        job = self._job
        return {x: job.planner(steps, outputs, _giving_all(x, job.device)) for x in configs}

    def ranking(self) -> list[tuple[Contender, float]]:
        ours, vendors = self.times_alone(_CONTENDERS)
        calls = sum(isinstance(x, StockCall) for x in self.plans([VENDORS])[VENDORS])
        times = {OURS: ours, VENDORS: max(vendors, calls * _HOST_MICROSECONDS)}
        return sorted((x for x in times.items() if x[1] < math.inf), key=lambda x: x[1])


def settle(
    planner: Planner,
    steps: Sequence[Step],
    outputs: Sequence[Tensor],
    stand_ins: Sequence[Tensor],
    tensors: Sequence[Tensor],
    device: Device,
) -> None:
    """Store a verdict for each open contest. None of the `tensors` is written."""
    place = tensors[0].device
    if not (torch.are_deterministic_algorithms_enabled() or is_capturing(place)):
        memory, ours = memory_of(stand_ins, tensors), _giving_all(OURS, device)
        job = Job(steps, outputs, planner, ours, memory, runtime_for(place))
        aside(partial(_settle_all, job, device), place)


def _settle_all(job: Job, device: Device, is_interrupted: Callable[[], bool]) -> None:
    compile_together([job.launches], job.runtime)
    tried: set[Key] = set()
    for launch in job.launches:
        if is_interrupted() or tried.issuperset(keys := open_keys(launch.steps, device)):
            continue
        tried.update(keys)
        try:
            ranking = _Contest(job, launch, keys[0]).ranking()
        except (RuntimeError, Unsupported) as error:  # Such as a lack of memory.
            log.info("%s is not timed: %s", keys[0], error)
            continue
        for key in keys if ranking else ():
            results_for(device, FAMILY).store(Result(key, [(vars(x), t) for x, t in ranking]))
            log.info("%s, in microseconds: %s", key, ranking)


REFEREES.append(settle)
