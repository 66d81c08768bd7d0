"""Steps that share their launches."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from torch import Tensor

from fusedk.lowering.kernels.records import Launch, Step, supported
from fusedk.lowering.torch_internals import storage_of


@dataclass(frozen=True)
class Fusion:
    steps: Sequence[Step]
    launches: Sequence[Launch]


Attempts = Iterator[Callable[[], Fusion]]


def fused(steps: Sequence[Step], inputs: Sequence[Tensor], launches: Sequence[Launch]) -> Fusion:
    """A kernel's blocks run in no order, so only its own pipeline may link the steps."""
    written = {storage for step in steps for storage in step.writes}
    piped = ("x", "y", "values", "cache", "incoming")
    others = [x for step in steps for name, x in step.operands.items() if name not in piped]
    read = map(storage_of, [*inputs, *others])
    supported(written.isdisjoint(read), "one step reads what another writes")
    return Fusion(steps, launches)
