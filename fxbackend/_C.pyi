from collections.abc import Sequence

from torch import Tensor

class Driver: ...

class CudaDriver(Driver):
    def __init__(self, path: str, context: int, /) -> None: ...
    def clear(self, address: int, count: int, stream: int, /) -> None: ...

class HipDriver(Driver):
    def __init__(self, path: str, device: int, /) -> None: ...
    def load(self, code: bytes, entry: str, /) -> int: ...

class Launch:
    def __init__(
        self,
        function: int,
        blocks: int,
        block_groups: int,
        threads: int,
        cluster: int,
        shared_bytes: int,
        dependent: bool,
        words: Sequence[int],
        pointers: Sequence[tuple[int, int]],
        tensor_maps: Sequence[int],
        /,
    ) -> None: ...

class LaunchList:
    def __init__(self, driver: Driver, launches: Sequence[Launch], /) -> None: ...
    def run(self, buffers: Sequence[int], stream: int, /) -> None: ...
    def graph_runs(self) -> int: ...

class LayoutKey:
    def __init__(self, tensor_type: type[Tensor], alignment: int, /) -> None: ...
    def __call__(self, tensors: list[Tensor], /) -> tuple[bytes, list[int]]: ...

def instruction_sets() -> list[str]: ...
def is_amd() -> bool: ...

class CpuLaunchList:
    def __init__(
        self,
        instruction_set: str,
        parallel: int,
        launches: Sequence[tuple[str, int, Sequence[int], Sequence[tuple[int, int]]]],
        /,
    ) -> None: ...
    def run(self, buffers: Sequence[int], threads: int, /) -> None: ...
