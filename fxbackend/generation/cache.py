"""The static KV cache of a batch that is being generated, and its reuse from call to call."""

import threading
from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor

from fusedk.lowering.torch_internals import mark_static, mark_varying

_LEAST_SLOTS = 128
_SIZES_PER_DOUBLING = 4  # So under a fifth of a large cache is spare.
_HEADROOM = 256  # New tokens that a cache has room for. Many calls end long before their limit.


def capacity_for(filled: int, most: int) -> int:
    """The slots for a cache that holds `filled` tokens, and will hold no more than `most`."""
    needed = min(filled + _HEADROOM, most)
    unit = max(2 ** (needed.bit_length() - 1) // _SIZES_PER_DOUBLING, _LEAST_SLOTS)
    return needed + -needed % unit


class Cache:
    """Tensors that a compiled step updates in place. The batch and the capacity are symbolic."""

    def __init__(self, like: Sequence[Tensor], batch: int, capacity: int) -> None:
        """`like` has each layer's keys and then its values, as `[batch, heads, slots, width]`."""
        self.states = [
            _marked(x.new_zeros(batch, x.shape[1], capacity, x.shape[3]), 0, 2) for x in like
        ]
        ones = like[0].new_ones
        self.mask = _marked(ones(batch, capacity, dtype=torch.bool), 0, 1)  # False at padding.
        self.positions = _marked(ones(batch, 1, dtype=torch.int64), 0)  # Of the next tokens.
        self.length = _marked(like[0].new_zeros((), dtype=torch.int64))

    @property
    def capacity(self) -> int:
        return self.mask.shape[1]

    def clear(self) -> None:
        """A mask would not hide a NaN that an earlier call has left."""
        for x in (*self.states, self.length):
            x.zero_()
        self.mask.fill_(True)

    def grow(self, capacity: int) -> None:
        """One tensor at a time, so that the cache never exists twice."""
        extra = capacity - self.capacity
        for index, x in enumerate(self.states):
            self.states[index] = _marked(torch.nn.functional.pad(x, (0, 0, 0, extra)), 0, 2)
        self.mask = _marked(torch.nn.functional.pad(self.mask, (0, extra), value=True), 0, 1)


def _marked(x: Tensor, *varying: int) -> Tensor:
    mark_static(x)
    return mark_varying(x, *varying)


class Pool:
    """Keeps the cache of the last call. Its addresses are those that CUDA graphs have recorded."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._idle: dict[Hashable, Cache] = {}

    @contextmanager
    def lend(self, like: Sequence[Tensor], batch: int, capacity: int) -> Iterator[Cache]:
        """No other thread gets this cache meanwhile. After an exception it is dropped."""
        device = like[0].device
        stream = None if device.type == "cpu" else torch.accelerator.current_stream(device)
        kind = (id(like), batch, stream, torch.is_inference_mode_enabled())
        with self._lock:
            cache = self._idle.pop((kind, capacity), None)
            self._idle.clear()
        if cache:
            cache.clear()
        yield (cache := cache or Cache(like, batch, capacity))
        with self._lock:
            self._idle = {(kind, cache.capacity): cache}
