"""A plan made ready to run: its kernels loaded, and its buffers given places."""

import ctypes
from collections.abc import Collection, Sequence
from concurrent.futures import ThreadPoolExecutor

import torch
from torch import Tensor

from fusedk import _C
from fusedk.lowering.graph.nodes import storage_of
from fusedk.lowering.kernels.layouts import VECTOR_BYTES, ceil_div
from fusedk.lowering.kernels.records import Launch, TensorMap
from fusedk.lowering.runtime.platform import Runtime

_WORKSPACE_ALIGNMENT = 256


class Executable:
    def __init__(
        self, launches: Sequence[Launch], buffers: Sequence[Tensor], runtime: Runtime
    ) -> None:
        """`buffers` are the planning tensors for those that each run is given."""
        self.launches, self._runtime = launches, runtime
        places = {storage_of(x): (index, -_byte_offset(x)) for index, x in enumerate(buffers)}
        offsets, self._workspace_bytes = _workspace(launches, places.keys())
        places |= {storage: (len(buffers), offset) for storage, offset in offsets.items()}
        kernels = {(launch.source, launch.entry, launch.shared_bytes) for launch in launches}
        with ThreadPoolExecutor() as pool:
            functions = {kernel[0]: pool.submit(runtime.load, *kernel) for kernel in kernels}
        self._list = _C.LaunchList(
            runtime.driver,
            [_bound(launch, functions[launch.source].result(), places) for launch in launches],
        )

    def run(self, addresses: list[int], device: torch.device) -> None:
        # Torch keeps freed memory for its stream, so this may go before the kernels end.
        workspace = torch.empty(self._workspace_bytes, dtype=torch.uint8, device=device)
        self._list.run([*addresses, workspace.data_ptr()], self._runtime.stream())


def _byte_offset(x: Tensor) -> int:
    return int(x.storage_offset()) * x.element_size()


def _workspace(launches: Sequence[Launch], given: Collection[int]) -> tuple[dict[int, int], int]:
    """An offset for each of the other buffers, and the bytes they need. Dead ones are reused."""
    used = [
        {
            storage_of(x): ceil_div(x.untyped_storage().nbytes(), _WORKSPACE_ALIGNMENT)
            for x in launch.tensors
            if storage_of(x) not in given
        }
        for launch in launches
    ]
    last_use = {storage: index for index, buffers in enumerate(used) for storage in buffers}
    offsets: dict[int, int] = {}
    free: dict[int, list[int]] = {}  # By size.
    end = 0
    for index, buffers in enumerate(used):
        for storage, size in buffers.items():
            if storage not in offsets and free.get(size):
                offsets[storage] = free[size].pop()
            elif storage not in offsets:
                offsets[storage], end = end, end + size * _WORKSPACE_ALIGNMENT
        for storage, size in buffers.items():
            if last_use[storage] == index:
                free.setdefault(size, []).append(offsets[storage])
    return offsets, end


def _bound(launch: Launch, function: int, places: dict[int, tuple[int, int]]) -> _C.Launch:
    words: list[int] = []
    pointers, tensor_maps = [], []

    def add_pointer(x: Tensor) -> None:
        buffer, offset = places[storage_of(x)]
        pointers.append((len(words), buffer))
        words.append(offset + _byte_offset(x))

    for field in launch.fields.values():
        if isinstance(field, TensorMap):
            tensor_maps.append(len(words))
            add_pointer(field.tensor)
            words += _description(field)
        elif isinstance(field, Tensor):
            add_pointer(field)
        elif isinstance(field, float):
            words.append(ctypes.c_uint32.from_buffer(ctypes.c_float(field)).value)
        else:
            words.append(field or 0)
    words += [0] * (-len(words) % 8)  # Tensor maps align `Params`, and so pad it, to 64 bytes.
    grid = (launch.blocks, launch.block_groups, launch.threads, launch.cluster)
    return _C.Launch(
        function, *grid, launch.shared_bytes, launch.chained, words, pointers, tensor_maps
    )


def _description(tensor_map: TensorMap) -> list[int]:
    """What follows the address in the words that the launcher encodes."""
    x = tensor_map.tensor
    sizes = [*reversed(x.shape), *[1] * (5 - x.ndim)]
    strides = [2 * x.stride(-1 - i) if sizes[i] > 1 else VECTOR_BYTES for i in range(1, 5)]
    return [*sizes, *strides, tensor_map.box_columns, tensor_map.box_rows, 0, 0, 0, 0]
