"""Who makes and who reads each buffer in a list of steps, and which steps may share a launch."""

from collections import Counter
from collections.abc import Collection, Sequence
from itertools import groupby

from torch import Tensor

from fusedk.lowering.kernels.records import Step
from fusedk.lowering.torch_internals import storage_of


class Dataflow:
    def __init__(self, steps: Sequence[Step], outputs: Collection[Tensor]) -> None:
        self.steps, self.outputs = list(steps), outputs
        self.index = {step: index for index, step in enumerate(steps)}
        self.kernels: dict[Step, object] = {}  # The table's choice, for the steps that have one.
        self._leaders: dict[Step, Step] = {}
        self._outputs = set(map(storage_of, outputs))
        self._makers: dict[int, Step] = {}
        made = Counter(storage_of(result) for step in steps for result in step.results)
        for step in steps:
            for storage in map(storage_of, step.results):
                if made[storage] == 1:
                    self._makers[storage] = step
                else:  # Steps store slices of it, which must stay where they are.
                    self._outputs.add(storage)
        self._written = {storage for step in steps for storage in step.writes}
        self._uses: dict[int, list[tuple[Step, Tensor]]] = {}
        for step in steps:
            for operand in step.operands.values():
                self._uses.setdefault(storage_of(operand), []).append((step, operand))

    def maker(self, x: Tensor) -> Step | None:
        """The one step that gives the whole buffer."""
        return self._makers.get(storage_of(x))

    def is_constant(self, x: Tensor) -> bool:
        """Whether no step makes or writes it."""
        return storage_of(x) not in self._written

    def readers(self, x: Tensor) -> list[tuple[Step, Tensor]]:
        """The steps that are given a view of the same buffer, each with its view."""
        return self._uses.get(storage_of(x), [])

    def uses(self, result: Tensor) -> list[tuple[Step, Tensor]] | None:
        """The readers of a result, or None if it is also wanted outside the list."""
        return None if storage_of(result) in self._outputs else self.readers(result)

    def sole_reader(self, result: Tensor) -> Step | None:
        uses = self.uses(result) or []
        return uses[0][0] if len(uses) == 1 else None

    def is_read_only_by(self, result: Tensor, step: Step) -> bool:
        uses = self.uses(result)
        return uses is not None and all(reader is step for reader, _ in uses)

    def with_merged(self, merged: Sequence[Step]) -> "Dataflow":
        """The dataflow with each of these steps in place of those that it has `merged`."""
        places = {part: step for step in merged for part in step.merged}
        steps = dict.fromkeys(places.get(step, step) for step in self.steps)
        return Dataflow(list(steps), self.outputs) if merged else self

    def gather(self, group: Collection[Step]) -> bool:
        """Make the steps of `group` consecutive, if those between them can go before or after."""
        places = [self.index[step] for step in group]
        first, last = min(places), max(places)
        before: list[Step] = []
        gathered: list[Step] = []
        after: list[Step] = []
        for _, run in groupby(
            self.steps[first : last + 1], lambda step: self._leaders.get(step, step)
        ):
            unit = list(run)  # An earlier group moves as a whole.
            if unit[0] in group:
                if _conflict(unit, after):
                    return False
                gathered += unit
            else:
                (after if _conflict(unit, [*after[::-1], *gathered]) else before).extend(unit)
        self.steps[first : last + 1] = before + gathered + after
        self.index.update((self.steps[i], i) for i in range(first, last + 1))
        self._leaders |= dict.fromkeys(group, gathered[0])
        return True


def _conflict(steps: Sequence[Step], others: Sequence[Step]) -> bool:
    return any(step.conflicts_with(other) for other in others for step in steps)
