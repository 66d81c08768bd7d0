"""Who makes and who reads each buffer in a list of steps, and which steps may share a launch."""

from collections.abc import Collection, Sequence

from torch import Tensor

from fusedk.lowering.graph.nodes import storage_of
from fusedk.lowering.kernels.records import Step


class Dataflow:
    def __init__(self, steps: Sequence[Step], outputs: Collection[Tensor]) -> None:
        self.steps = list(steps)
        self.index = {step: index for index, step in enumerate(steps)}
        self._groups: list[set[Step]] = []
        self._outputs = set(map(storage_of, outputs))
        self._makers = {storage_of(s.result): s for s in steps if s.result is not None}
        self._uses: dict[int, list[tuple[Step, Tensor]]] = {}
        for step in steps:
            for operand in step.operands.values():
                self._uses.setdefault(storage_of(operand), []).append((step, operand))

    def maker(self, x: Tensor) -> Step | None:
        return self._makers.get(storage_of(x))

    def readers(self, x: Tensor) -> list[tuple[Step, Tensor]]:
        """The steps that are given a view of the same buffer, each with its view."""
        return self._uses.get(storage_of(x), [])

    def uses(self, result: Tensor) -> list[tuple[Step, Tensor]] | None:
        """The readers of a result, or None if it is also wanted outside the list."""
        return None if storage_of(result) in self._outputs else self.readers(result)

    def sole_reader(self, result: Tensor) -> Step | None:
        uses = self.uses(result) or []
        return uses[0][0] if len(uses) == 1 else None

    def gather(self, group: Collection[Step]) -> bool:
        """Make the steps of `group` consecutive, if those between them can go before or after."""
        places = [self.index[step] for step in group]
        first, last = min(places), max(places)
        before: list[Step] = []
        gathered: list[Step] = []
        after: list[Step] = []
        for step in self.steps[first : last + 1]:
            if step in group:
                if any(map(step.conflicts_with, after)):
                    return False
                gathered.append(step)
            else:
                waits = any(map(step.conflicts_with, (*gathered, *after)))
                (after if waits else before).append(step)
        # An earlier group may not be torn apart.
        if any(
            not other.isdisjoint(before) and not other.isdisjoint(after) for other in self._groups
        ):
            return False
        self.steps[first : last + 1] = before + gathered + after
        self.index.update((self.steps[i], i) for i in range(first, last + 1))
        self._groups.append(set(group))
        return True
