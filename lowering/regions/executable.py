"""A plan made ready to run: its kernels loaded, and its buffers given places."""

import ctypes
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from functools import partial
from itertools import groupby

import torch
from torch import Tensor

from fusedk.lowering import ops
from fusedk.lowering.codegen.source import InBuffer, Kind
from fusedk.lowering.kernels.gemm import vendor
from fusedk.lowering.kernels.layouts import VECTOR_BYTES
from fusedk.lowering.kernels.records import Launch, Step, StockCall, TensorMap
from fusedk.lowering.ops.definition import results_in
from fusedk.lowering.oracle.reference import Places, byte_offset, live_view
from fusedk.lowering.regions.first_use import FirstUse
from fusedk.lowering.runtime.driven import DrivenRuntime
from fusedk.lowering.runtime.platform import KernelCall, Run, Runtime
from fusedk.lowering.shapes import ceil_div
from fusedk.lowering.torch_internals import storage_of, tree_map_only

_WORKSPACE_ALIGNMENT = 256


class Executable:
    def __init__(
        self,
        launches: Sequence[Launch],
        buffers: Sequence[Tensor],
        runtime: Runtime,
        trusted: bool = False,
    ) -> None:
        """Bind the launches to `buffers`, the planning tensors for those that each run is given."""
        self.launches = [launch for launch in launches if not isinstance(launch, StockCall)]
        places = {storage_of(x): (index, -byte_offset(x)) for index, x in enumerate(buffers)}
        offsets, self._zeroed_bytes, self._workspace_bytes = _workspace(launches, places.keys())
        self._has_temporaries = bool(offsets)
        places |= {storage: (len(buffers), offset) for storage, offset in offsets.items()}
        calls = {launch: _call(launch, places) for launch in self.launches}

        def prepare(part: Iterable[Launch]) -> Run:
            first, *others = part
            if isinstance(first, StockCall):
                return partial(_run_on_stock_ops, [x.steps[0] for x in (first, *others)], places)
            return runtime.prepare([calls[launch] for launch in (first, *others)])

        self._runs = [prepare(part) for _, part in groupby(launches, type)]
        if self._zeroed_bytes:
            assert isinstance(runtime, DrivenRuntime)
            self._clear = runtime.clear
        given = places.keys() - offsets.keys()
        trusted |= runtime.proven
        self._first_use = None if trusted else FirstUse(launches, prepare, places, given, runtime)

    def run(self, buffers: Sequence[Tensor], addresses: Sequence[int]) -> bool:
        """Run, or return False and do nothing if a kernel is not to be trusted."""
        if self._has_temporaries:
            # Torch keeps freed memory for its stream, so this may go before the kernels end.
            device = buffers[0].device
            workspace = torch.empty(self._workspace_bytes, dtype=torch.uint8, device=device)
            buffers, addresses = [*buffers, workspace], [*addresses, workspace.data_ptr()]
            if self._zeroed_bytes:
                self._clear(addresses[-1], self._zeroed_bytes)
        if first_use := self._first_use:
            if first_use.has_passed():
                self._first_use = None
            elif not first_use.may_be_skipped():
                return first_use.run(buffers, addresses)
        for run in self._runs:
            run(buffers, addresses)
        return True


def _run_on_stock_ops(
    steps: Sequence[Step], places: Places, buffers: Sequence[Tensor], addresses: Sequence[int]
) -> None:
    live = partial(live_view, places, buffers)
    for step in steps:
        if step.is_stock and step.op is ops.linear and step.result.is_contiguous():
            bias = None if step["bias"] is None else live(step["bias"])
            vendor.multiply_into(live(step.result), live(step["x"]), live(step["weight"]), bias)
            continue
        results = step.op.fallback(tree_map_only(Tensor, live, step.arguments))
        for place, result in zip(step.results, results_in(results), strict=True):
            live(place).copy_(result)


def start_loading(launches: Iterable[Launch], runtime: Runtime) -> None:
    """Start compiling the launches' kernels, where a runtime can do so in the background."""
    if isinstance(runtime, DrivenRuntime):
        distinct = {x.source: x for x in launches if not isinstance(x, StockCall)}.values()
        nowhere: Places = defaultdict(lambda: (0, 0))
        runtime.start_loading(_call(launch, nowhere) for launch in distinct)


def _workspace(
    launches: Sequence[Launch], given: Collection[int]
) -> tuple[dict[int, int], int, int]:
    """An offset for each of the other buffers, the bytes of counters at the start, and all bytes.

    Dead buffers are reused.
    """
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
    for launch, buffers in zip(launches, used, strict=True):
        for storage in map(storage_of, launch.zeroed):
            offsets[storage], end = end, end + buffers.pop(storage) * _WORKSPACE_ALIGNMENT
    zeroed = end
    for index, buffers in enumerate(used):
        for storage, size in buffers.items():
            if storage not in offsets and free.get(size):
                offsets[storage] = free[size].pop()
            elif storage not in offsets:
                offsets[storage], end = end, end + size * _WORKSPACE_ALIGNMENT
        for storage, size in buffers.items():
            if last_use[storage] == index:
                free.setdefault(size, []).append(offsets[storage])
    return offsets, zeroed, end


def _call(launch: Launch, places: Places) -> KernelCall:
    words: list[int] = []
    kinds: dict[str, Kind] = {}
    storages: dict[int, int] = {}
    pointers, tensor_maps = [], []

    def add_pointer(x: Tensor) -> InBuffer:
        buffer, offset = places[storage := storage_of(x)]
        pointers.append((len(words), buffer))
        words.append(offset + byte_offset(x))
        return InBuffer(storages.setdefault(storage, len(storages)))

    for name, field in launch.fields.items():
        if field is None or isinstance(field, int):
            kinds[name] = "null" if field is None else "integer"
            words.append(field or 0)
        elif isinstance(field, float):
            kinds[name] = "real"
            words.append(ctypes.c_uint32.from_buffer(ctypes.c_float(field)).value)
        elif isinstance(field, TensorMap):
            tensor_maps.append(len(words))
            kinds[name] = add_pointer(field.tensor)
            words += _description(field)
        else:
            kinds[name] = add_pointer(field)
    words += [0] * (-len(words) % 8)  # Tensor maps align `Params`, and so pad it, to 64 bytes.
    code = (launch.kernel, launch.source, kinds)
    grid = (launch.blocks, launch.block_groups, launch.threads, launch.cluster, launch.shared_bytes)
    return KernelCall(*code, *grid, launch.dependent, words, pointers, tensor_maps)


def _description(tensor_map: TensorMap) -> list[int]:
    """The words that describe a TMA tensor map to the launcher, after its address."""
    x = tensor_map.tensor
    sizes = [*reversed(x.shape), *[1] * (5 - x.ndim)]
    strides = [x.itemsize * x.stride(-1 - i) if sizes[i] > 1 else VECTOR_BYTES for i in range(1, 5)]
    return [*sizes, *strides, tensor_map.box_columns, tensor_map.box_rows, x.itemsize, 0, 0, 0]
