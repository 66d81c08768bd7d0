"""Example results of fusedk's ops. A model repeats its layers, so each layout is worked out once.

Torch remembers those of its own ops, and of no others.
"""

from typing import Any

import torch

from fusedk.lowering.memo import Memo
from fusedk.lowering.ops.definition import OPS
from fusedk.lowering.torch_internals import FakeTensor, no_dispatch

_CONSTANTS = (int, float, str, torch.dtype, type(None))
_LAYOUTS: Memo[Any, tuple[Any, ...]] = Memo(1024)


def example_result(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """What the op gives for these fake tensors."""
    items: list[Any] = []
    key = (op, _key(args, items)) if op in OPS and not OPS[op].writes and not kwargs else None
    if not key or not all(map(_is_static, items)):
        return op(*args, **kwargs)
    if layout := _LAYOUTS.get(key):
        shape, strides, dtype, device = layout
        with no_dispatch():
            empty = torch.empty_strided(shape, strides, dtype=dtype, device="meta")
            return FakeTensor(items[0].fake_mode, empty, device)
    result = op(*args)
    if isinstance(result, FakeTensor) and isinstance(items[0], FakeTensor):
        _LAYOUTS.keep(key, _layout(result))
    return result


def _layout(x: FakeTensor) -> tuple[Any, ...]:
    return x.shape, x.stride(), x.dtype, x.fake_device


def _is_static(item: Any) -> bool:
    if type(item) is FakeTensor:
        return not item._has_symbolic_sizes_strides
    return isinstance(item, _CONSTANTS)


def _key(item: Any, items: list[Any]) -> Any:
    if isinstance(item, list | tuple):
        return tuple(_key(member, items) for member in item)
    items.append(item)
    return (
        (_layout(item), item.storage_offset()) if type(item) is FakeTensor else (type(item), item)
    )
