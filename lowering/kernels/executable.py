"""A plan made ready to run: its kernels loaded, and its buffers given places."""

import ctypes
from collections.abc import Collection, Sequence
from concurrent.futures import ThreadPoolExecutor

import torch
from torch import Tensor

from fusedk import _C
from fusedk.lowering.graph.nodes import storage_of
from fusedk.lowering.kernels.layouts import ceil_div
from fusedk.lowering.kernels.records import Launch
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
        entries = {launch.source: launch.entry for launch in launches}
        with ThreadPoolExecutor() as pool:
            functions = dict(
                zip(entries, pool.map(runtime.load, entries, entries.values()), strict=True)
            )
        self._list = _C.LaunchList(
            runtime.driver,
            [_bound(launch, functions[launch.source], places) for launch in launches],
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
            for x in launch.fields.values()
            if isinstance(x, Tensor) and storage_of(x) not in given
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
    words, pointers = [], []
    for index, field in enumerate(launch.fields.values()):
        if isinstance(field, Tensor):
            buffer, offset = places[storage_of(field)]
            pointers.append((index, buffer))
            words.append(offset + _byte_offset(field))
        elif isinstance(field, float):
            words.append(ctypes.c_uint32.from_buffer(ctypes.c_float(field)).value)
        else:
            words.append(field or 0)
    grid = (launch.blocks, launch.block_groups, launch.threads, launch.cluster)
    return _C.Launch(function, *grid, launch.chained, words, pointers)
