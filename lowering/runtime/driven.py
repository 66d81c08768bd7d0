"""What CUDA and HIP share: kernels that a driver loads, and that the C++ launcher runs."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from weakref import WeakSet

from fusedk import _C
from fusedk.lowering.runtime.platform import Device, KernelCall, KernelError, Run

_RUNTIMES: "WeakSet[DrivenRuntime]" = WeakSet()


def finish_loading() -> None:
    """Wait for the kernels that are being compiled in the background."""
    wait([job for runtime in list(_RUNTIMES) for job in list(runtime._loaded.values())])


class DrivenRuntime(ABC):
    def __init__(self, device: Device, driver: _C.Driver, proven: bool) -> None:
        self.device, self.proven, self._driver = device, proven, driver
        self._loaded: dict[str, Future[int]] = {}  # Failures too, so that none is compiled twice.
        _RUNTIMES.add(self)

    @abstractmethod
    def load(self, call: KernelCall) -> int:
        """Compile a kernel, or find it compiled, and return its handle."""

    @abstractmethod
    def stream(self) -> int:
        """The handle of torch's current stream."""

    def start_loading(self, calls: Iterable[KernelCall]) -> None:
        """Compile and load the kernels side by side, in the background."""
        if new := {call.source: call for call in calls if call.source not in self._loaded}:
            pool = ThreadPoolExecutor()
            self._loaded |= {source: pool.submit(self.load, call) for source, call in new.items()}
            pool.shutdown(wait=False)

    def prepare(self, calls: Sequence[KernelCall]) -> Run:
        self.start_loading(calls)
        launches = _C.LaunchList(self._driver, list(map(self._launch, calls)))
        return lambda _, addresses: launches.run(addresses, self.stream())

    def clear(self, address: int, count: int) -> None:
        """Zero so many bytes, in a fifth of torch's time. Only CUDA's kernels have counters."""
        assert isinstance(self._driver, _C.CudaDriver)
        self._driver.clear(address, count, self.stream())

    def _launch(self, call: KernelCall) -> _C.Launch:
        try:
            function = self._loaded[call.source].result()
        except RuntimeError as error:
            raise KernelError(f"{call.kernel} cannot be used: {error}") from error
        grid = (call.blocks, call.block_groups, call.threads, call.cluster, call.shared_bytes)
        return _C.Launch(
            function, *grid, call.dependent, call.words, call.pointers, call.tensor_maps
        )
