"""The tuner: it searches each problem in a call's plan, and stores the winners."""

import logging
import math
import os
import time
import warnings
from collections.abc import Callable, Sequence
from dataclasses import asdict
from functools import partial
from typing import Any

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn
from torch import Tensor

from fusedk.lowering.configs.results import Result
from fusedk.lowering.kernels.records import Step
from fusedk.lowering.regions.first_use import is_capturing
from fusedk.lowering.runtime.controls import CONTROLS
from fusedk.lowering.runtime.platform import KernelError, Unsupported, is_out_of_memory, runtime_for
from fusedk.lowering.tuning import fitting, search
from fusedk.lowering.tuning.scratch import aside, compile_together, memory_of
from fusedk.lowering.tuning.sessions import Finding, Session
from fusedk.lowering.tuning.trials import Job, Planner, Trials

log = logging.getLogger("fusedk")
_AT_ONCE = min(max(os.cpu_count() or 1, 4), 32)  # Candidates between two looks at the clock.
_FINALISTS = 3
_GAIN_ALONE, _GAIN_IN_CALL = 1.01, 1.002  # That a winner must show.
_MOST_DRIFT = 1.15
_TIMINGS_STORED = 24


def tune(
    session: Session,
    planner: Planner,
    steps: Sequence[Step],
    outputs: Sequence[Tensor],
    stand_ins: Sequence[Tensor],
    tensors: Sequence[Tensor],
) -> None:
    """Tune a call whose `tensors` were planned as `stand_ins`. None of them is written."""
    device = tensors[0].device
    try:
        runtime = runtime_for(device)
        usable = CONTROLS.now().applied_to(runtime.device)
        if not usable.name or is_capturing(device):
            return
        job = Job(steps, outputs, planner, usable, memory_of(stand_ins, tensors), runtime)
        if problems := _problems(job, session):
            aside(partial(_tune_all, job, problems, session), device)
    except (KernelError, Unsupported):
        pass  # The call itself will meet this, and fall back.


def _problems(job: Job, session: Session) -> list[Trials]:
    settled = ("forced", "measured") if session.keeps_measured else ("forced",)
    problems = []
    for launch in job.launches:
        choice = launch.choice
        if choice and choice.key not in session.met and choice.decision[1] not in settled:
            session.met.add(choice.key)
            problems.append(Trials(job, launch, choice.key))
    return problems


def _tune_all(
    job: Job, problems: list[Trials], session: Session, is_interrupted: Callable[[], bool]
) -> None:
    console, choices = Console(stderr=True), [trials.choice for trials in problems]
    columns = TextColumn("{task.description}", markup=False), BarColumn(), TimeElapsedColumn()
    with Progress(
        *columns, console=console, transient=True, disable=not console.is_terminal
    ) as bar:
        count, start = len(problems), time.monotonic()
        task = bar.add_task("fusedk compiles candidates", total=count)
        # Compiling is most of the work, and all problems together keep more cores busy.
        first = (x.plans(search.first_generation(x.choice)[:_AT_ONCE]) for x in problems)
        compile_together((plan for plans in first for plan in plans.values()), job.runtime)
        spent = (time.monotonic() - start) / count
        while problems and not is_interrupted():
            done, start = count - len(problems), time.monotonic() - spent
            trials = problems.pop(0)  # Its scratch memory goes with it.
            bar.update(task, description=f"fusedk tunes {trials.choice.family}", completed=done)

            def has_time(done: int = done, start: float = start) -> bool:
                share = (time.monotonic() - start) / (session.seconds or 1e-9)
                bar.update(task, completed=done + min(share, 1))
                return share < 1 and not is_interrupted()

            try:
                _tune_one(trials, session, has_time)
            except RuntimeError as error:
                if not is_out_of_memory(error):
                    raise
                warnings.warn(f"fusedk has no memory to tune {trials.choice.key}", stacklevel=1)
        if session.stores and not is_interrupted():
            bar.update(task, description="fusedk fits its predictor", completed=count)
            fitting.refit(choices, only_if_outgrown=session.keeps_measured)


def _tune_one(trials: Trials, session: Session, has_time: Callable[[], bool]) -> None:
    choice, before = trials.choice, trials.choice.config
    times = _searched(trials, session.probes, has_time)
    winner = _winner(trials, times) if times[before] < math.inf else before
    if math.inf in (times[before], times[winner]):
        log.info("%s is not tuned: its results cannot be checked", choice.key)
        return
    # What was faster alone, but not in the call, would mislead the predictor.
    slower = (x for x in times if x != winner and times[winner] <= times[x] < math.inf)
    rest = sorted(slower, key=times.__getitem__)
    # The runners-up, and a sample of the others.
    near, far = rest[: _TIMINGS_STORED // 2], rest[_TIMINGS_STORED // 2 :]
    stored = winner, *near, *far[:: math.ceil(2 * len(far) / _TIMINGS_STORED) or 1]
    timings = [(vars(config), times[config]) for config in stored]
    if session.stores:
        choice.results.store(Result(choice.key, timings))
        if winner != before:
            CONTROLS.forget_plans()
    problem = choice.family, choice.key.kind, dict(choice.sizes), choice.decision[1]
    change = asdict(before), asdict(winner), times[before], times[winner]
    session.findings.append(Finding(*problem, *change, len(times)))
    log.info("tuned %s from %s to %s: %.1f us, now %.1f us", choice.key, *change)


def _searched(trials: Trials, probes: bool, has_time: Callable[[], bool]) -> dict[Any, float]:
    times: dict[Any, float] = {}
    for generation in search.generations(trials.choice, times, probes):
        for start in range(0, len(generation), _AT_ONCE):
            _measure(trials, generation[start : start + _AT_ONCE], times)
            if times[trials.choice.config] == math.inf or not has_time():
                return times
    return times


def _measure(trials: Trials, configs: list[Any], times: dict[Any, float]) -> None:
    """Clocks drift, so the best so far runs beside each batch and sets its scale."""
    best = [min(times, key=times.__getitem__)] if times else []
    measured = trials.times_alone([*configs, *best])
    scale = _drift(times[best[0]], measured[-1]) if best else 1
    times.update(zip(configs, (time * scale for time in measured), strict=False))


def _drift(before: float, now: float) -> float:
    """More than a little is not the clocks: something disturbed one of the two timings."""
    return before / now if before / _MOST_DRIFT < now < before * _MOST_DRIFT else 1


def _winner(trials: Trials, times: dict[Any, float]) -> Any:
    """The fastest few are timed again, since the least of many noisy times is too small."""
    before = trials.choice.config

    def better() -> list[Any]:
        ranked = sorted(times, key=times.__getitem__)
        return [x for x in ranked if times[x] * _GAIN_ALONE < times[before]][:_FINALISTS]

    if not (finalists := better()):
        return before
    again = dict(zip([before, *finalists], trials.times_alone([before, *finalists]), strict=True))
    scale = _drift(times[before], again[before])
    times.update({config: time * scale for config, time in again.items()})
    finalists = [x for x in better() if x in again]
    if not finalists or trials.is_whole_call:
        return next(iter(finalists), before)
    own, *others = trials.times_in_call([before, *finalists])
    return finalists[others.index(min(others))] if min(others) * _GAIN_IN_CALL < own else before
