"""Running planned steps aside: they read the caller's tensors, and write only scratch copies."""

from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress
from threading import Event

import torch
from torch import Tensor

from fusedk.lowering.kernels.records import Launch, Step, StockCall
from fusedk.lowering.oracle.reference import byte_offset, view_in
from fusedk.lowering.regions.executable import Executable
from fusedk.lowering.runtime.platform import KernelError, Runtime
from fusedk.lowering.torch_internals import storage_of

# For each planning storage: its bytes as a planning tensor, and the same bytes in real memory.
Memory = dict[int, tuple[Tensor, Tensor]]
_NAN_BYTE = 0xFF  # In every floating-point format.


def _bytes_of(x: Tensor, start: int, end: int) -> Tensor:
    return x.new_empty(0, dtype=torch.uint8).set_(x.untyped_storage(), start, [end - start], [1])


def memory_of(stand_ins: Sequence[Tensor], tensors: Sequence[Tensor]) -> Memory:
    memory: Memory = {}
    for like, x in zip(stand_ins, tensors, strict=True):
        start = byte_offset(like)
        span = _bytes_of(like, start, like.untyped_storage().nbytes() if x.numel() else start)
        memory[storage_of(like)] = span, view_in(x, -start, span)
    return memory


def compile_together(plans: Iterable[Sequence[Launch]], runtime: Runtime) -> None:
    """In parallel. A kernel that fails is noticed when its own plan is made ready."""
    kernels = (x for launches in plans for x in launches if not isinstance(x, StockCall))
    distinct = {launch.source: launch for launch in kernels}
    with suppress(KernelError):
        Executable(list(distinct.values()), [], runtime, trusted=True)


class Scratch:
    """Memory for some steps. It holds what they write of `given`, and the results in `kept`."""

    def __init__(
        self, steps: Sequence[Step], given: Memory, kept: Iterable[Tensor], runtime: Runtime
    ) -> None:
        self._given, self._runtime = given, runtime
        self.device = next(iter(given.values()))[1].device
        read = {storage for step in steps for storage in step.reads}
        written = {storage for step in steps for storage in step.writes}
        operands = (step[name] for step in steps for name in step.op.writes)
        self._updated = {
            storage_of(x): x for x in operands if x is not None and storage_of(x) in given
        }
        spans = {storage_of(x): _bytes_of(x, 0, x.untyped_storage().nbytes()) for x in kept}
        spans |= {storage: span for storage, (span, _) in given.items()}
        self._copies = {
            storage: (span, self._room_for(span))
            for storage, span in spans.items()
            if storage in written
        }
        self.memory = {storage: given[storage] for storage in read & given.keys()} | self._copies
        self.reset()

    def _room_for(self, span: Tensor) -> Tensor:
        """Scratch memory of the span's size and alignment."""
        start = byte_offset(span)
        return torch.empty(start + len(span), dtype=torch.uint8, device=self.device)[start:]

    def live(self, x: Tensor) -> Tensor:
        span, real = self.memory[storage_of(x)]
        return view_in(real, -byte_offset(span), x)

    def reset(self) -> None:
        """What is updated in place is the caller's again, and what is not stored will be NaN."""
        for storage, (_, copy) in self._copies.items():
            if storage in self._updated:
                copy.copy_(self._given[storage][1])
            else:
                copy.fill_(_NAN_BYTE)

    def rewind(self) -> None:
        """Counters go back, or repeated runs would fill a cache up."""
        for storage, x in self._updated.items():
            if not x.is_floating_point():
                self._copies[storage][1].copy_(self._given[storage][1])

    def prepare(self, launches: Sequence[Launch]) -> "Run":
        spans, buffers = zip(*self.memory.values(), strict=True)
        return Run(self, Executable(launches, spans, self._runtime, trusted=True), buffers)


class Run:
    def __init__(self, scratch: Scratch, executable: Executable, buffers: Sequence[Tensor]) -> None:
        self.rewind, self.executable = scratch.rewind, executable
        self.launch_count = len(executable.launches)
        self._buffers, self._addresses = buffers, [x.data_ptr() for x in buffers]

    def __call__(self) -> None:
        self.executable.run(self._buffers, self._addresses)


def aside(work: Callable[[Callable[[], bool]], None], device: torch.device) -> None:
    """Another thread is free of the caller's modes, and of the memory pool of its CUDA graphs.

    The work is told of an interruption, so that it can store what it has found.
    """
    interrupted = Event()

    def in_thread() -> None:
        with torch.accelerator.device_index(device.index), torch.no_grad():
            synchronize = torch.get_device_module(device).synchronize
            synchronize()
            try:
                work(interrupted.is_set)
            finally:
                synchronize()

    with ThreadPoolExecutor(1) as pool:
        try:
            future = pool.submit(in_thread)
            while wait([future], timeout=0.05).not_done:
                pass  # A wait without end can miss an interruption.
            future.result()
        finally:
            interrupted.set()
