"""On hardware that fusedk is not tested on, each kernel's first run is compared with stock ops."""

import logging
import math
from collections.abc import Callable, Sequence
from functools import partial
from itertools import groupby
from typing import TypeVar
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from fusedk.lowering.checks import FLOATS
from fusedk.lowering.kernels.records import Launch, Step, StockCall
from fusedk.lowering.oracle.agreement import Expected, agrees
from fusedk.lowering.oracle.reference import Places, expected, live_view, needed_from
from fusedk.lowering.runtime.platform import Run, Runtime, is_out_of_memory, warn_once
from fusedk.lowering.torch_internals import storage_of, without_modes

log = logging.getLogger("fusedk")
T = TypeVar("T")

_VERDICTS: WeakKeyDictionary[Runtime, dict[str, bool]] = WeakKeyDictionary()  # By source.


def is_capturing(device: torch.device) -> bool:
    if device.type != "cuda":
        return False
    with torch.cuda.device(device):  # Torch only tells of the current device's stream.
        return bool(torch.cuda.is_current_stream_capturing())


class FirstUse:
    """Runs a list a fusion at a time. Each is judged on its own inputs: errors do not add up."""

    def __init__(
        self,
        launches: Sequence[Launch],
        prepare: Callable[[Sequence[Launch]], Run],
        places: Places,
        given: set[int],
        runtime: Runtime,
    ) -> None:
        """`given` are the storages among `places` that lie outside the workspace."""
        by_fusion = groupby(launches, lambda launch: launch.steps)
        self._fusions = [(steps, list(own)) for steps, own in by_fusion]
        self._sources = {x.source for x in launches if not isinstance(x, StockCall)}
        self._prepare, self._places, self._given, self._runtime = prepare, places, given, runtime
        self._verdicts = _VERDICTS.setdefault(runtime, {})
        self._unchecked: set[str] = set()  # The sources that there was no memory to check.

    def has_passed(self) -> bool:
        return all(map(self._verdicts.get, self._sources))

    def may_be_skipped(self) -> bool:
        return all(map(self._may_run, self._sources))

    def _may_run(self, source: str) -> bool:
        return self._verdicts.get(source, source in self._unchecked)

    def run(self, buffers: Sequence[Tensor], addresses: Sequence[int]) -> bool:
        """Run and check the launches, leaving the right results; or return False and do nothing."""
        failed = not all(self._verdicts.get(source, True) for source in self._sources)
        # Comparing waits for the GPU, which the capture of a CUDA graph forbids.
        if failed or is_capturing(buffers[0].device):
            return False

        live = partial(live_view, self._places, buffers)
        with without_modes(), torch.no_grad():
            for index, (steps, launches) in enumerate(self._fusions):
                passed = all(isinstance(x, StockCall) or self._may_run(x.source) for x in launches)
                seen = [] if passed else self._seen(index)
                run = partial(self._prepare(launches), buffers, addresses)
                if seen:
                    # Reused memory may hold the right values, and hide a tile that is not stored.
                    for x in _fresh_outputs(steps, self._given):
                        live(x).fill_(math.nan)
                    find_expected = partial(expected, steps, seen, live, buffers[0].device)
                    self._check(launches, run, list(map(live, seen)), find_expected)
                else:
                    run()
        return True

    def _seen(self, index: int) -> list[Tensor]:
        later = [step for steps, _ in self._fusions[index + 1 :] for step in steps]
        needed = needed_from(self._fusions[index][0], later, self._given)
        return [x for x in needed if storage_of(x) in self._places]

    def _check(
        self,
        launches: Sequence[Launch],
        run: Callable[[], None],
        got: list[Tensor],
        find_expected: Callable[[], list[Expected]],
    ) -> None:
        wanted = self._if_memory_allows(launches, find_expected)
        if wanted is None:
            return run()
        try:
            run()
        except RuntimeError as error:
            if not is_out_of_memory(error):
                self._judge(launches, f"cannot be launched: {error}")
        else:
            is_right = self._if_memory_allows(launches, lambda: all(map(agrees, got, wanted)))
            if is_right is not None:
                self._judge(launches, None if is_right else "gives a wrong result here")
            if is_right:
                return
        for x, right in zip(got, wanted, strict=True):
            distinct = tuple(slice(None if stride else 1) for stride in x.stride())
            x[distinct] = right.values[distinct]

    def _if_memory_allows(self, launches: Sequence[Launch], work: Callable[[], T]) -> T | None:
        """A lack of memory says nothing of the kernels. Their next plan checks them again."""
        try:
            return work()
        except RuntimeError as error:
            if not is_out_of_memory(error):
                raise
        log.info("%s runs unchecked: there is no memory for the check", _names(launches))
        self._unchecked.update(launch.source for launch in launches)
        return None

    def _judge(self, launches: Sequence[Launch], fault: str | None) -> None:
        for launch in launches:
            self._verdicts[launch.source] = not fault and self._verdicts.get(launch.source, True)
        if fault:
            warn_once(self._runtime.device.platform, f"{_names(launches)} {fault}")


def _fresh_outputs(steps: Sequence[Step], given: set[int]) -> list[Tensor]:
    """The fresh float results in `given` storages. The workspace may still hold an operand."""
    updating = (step for step in steps if step.op.writes or step.reads & step.writes)
    fresh = given - {storage for step in updating for storage in step.reads}
    results = (x for step in steps for x in step.results)
    return [x for x in results if x.dtype in FLOATS and storage_of(x) in fresh]


def _names(launches: Sequence[Launch]) -> str:
    return " or ".join(dict.fromkeys(launch.kernel for launch in launches))
