"""The spellings of taking unsigned integers out of the bytes or words that hold them."""

from typing import Any

import torch
from torch import fx

from fusedk.lowering.graph.effects import all_writes
from fusedk.lowering.graph.nodes import aten, base_of, is_tensor, storages, value_of
from fusedk.lowering.shapes import same, same_shape
from fusedk.patterns.language import ANYTHING, Pattern, call, one_of, tensor
from fusedk.patterns.spellings import joined_last, reshaped

_SHIFTS = (aten.__rshift__, aten.bitwise_right_shift)


def stored_as(name: str, *dtypes: torch.dtype) -> Pattern:
    return tensor(name).where(lambda node: value_of(node).dtype in dtypes)


def converted(x: Pattern, *dtypes: torch.dtype) -> Pattern:
    return call(aten.to.dtype, x, ANYTHING).where(lambda node: value_of(node).dtype in dtypes)


def low_bits(x: Pattern, bits: int = 4) -> Pattern:
    return one_of(*(call(op.Scalar, x, 2**bits - 1) for op in (aten.__and__, aten.bitwise_and)))


def high_nibble(byte: Pattern) -> Pattern:
    scalars = (aten.__rshift__.Scalar, aten.bitwise_right_shift.Tensor_Scalar)
    shifted = one_of(*(call(op, byte, 4) for op in scalars))
    return shifted | low_bits(shifted)


def _are_shifts(node: Any, element_bits: int, bits: int) -> bool:
    """Only a tensor that is made in the graph is known to hold these on every call."""
    if not is_tensor(node) or not value_of(node).ndim or value_of(node).is_floating_point():
        return False
    source, wanted, seen = base_of(node), range(0, element_bits, bits), value_of(node)
    if source.all_input_nodes or storages([source]) & all_writes(node.graph.nodes):
        return False
    if source.target is torch.arange:
        is_known = source.args == (0, element_bits, bits)
    else:
        is_known = source.target is torch.tensor and source.args[:1] == (list(wanted),)
    return is_known and same_shape([seen.numel(), seen.shape[-1]], [len(wanted)] * 2)


def _has_new_last_axis(node: fx.Node) -> bool:
    return bool(value_of(node).ndim) and same(value_of(node).shape[-1], 1)


def _by_shifts(dtype: torch.dtype, bits: int) -> Pattern:
    column = reshaped(stored_as("stored", dtype)).where(_has_new_last_axis)
    shifts = ANYTHING.where(lambda node: _are_shifts(node, 8 * dtype.itemsize, bits))
    return low_bits(one_of(*(call(op.Tensor, column, shifts) for op in _SHIFTS)), bits)


def unpacked(*exact_dtypes: torch.dtype) -> Pattern:
    """The numbers of `stored`, along a new last axis. `packing` says how they lay."""
    byte = stored_as("stored", torch.uint8)
    byte = byte | converted(byte, torch.int16, torch.int32, torch.int64)
    low, high = (x | converted(x, *exact_dtypes) for x in (low_bits(byte), high_nibble(byte)))
    nibbles = one_of(
        joined_last([low, high], stack=True),
        _by_shifts(torch.uint8, 4),
        _by_shifts(torch.int32, 4),
    )
    return one_of(
        nibbles.meaning("packing", "nibbles"),
        joined_last([high, low], stack=True).meaning("packing", "high_nibbles_first"),
        _by_shifts(torch.int32, 8).meaning("packing", "bytes"),
    )
