"""Argument checks that the ops share. Each message names the argument."""

from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch import Tensor

from fusedk.lowering.shapes import same

FLOATS = (torch.float32, torch.float16, torch.bfloat16)
FP8 = (torch.float8_e4m3fn, torch.float8_e5m2, torch.float8_e4m3fnuz, torch.float8_e5m2fnuz)
INDICES = (torch.int64, torch.int32)


class ArgumentError(ValueError):
    """An op was given an argument outside its contract."""


def expect(condition: Any, message: str) -> None:
    if not condition:
        raise ArgumentError(message)


def expect_dtype(name: str, dtype: torch.dtype, allowed: Collection[torch.dtype] = FLOATS) -> None:
    if dtype not in allowed:
        names = " or ".join(map(str, allowed))
        raise ArgumentError(f"{name} is {dtype}, expected {names}".replace("torch.", ""))


def expect_choice(name: str, value: Any, allowed: Collection[Any]) -> None:
    if value not in allowed:
        raise ArgumentError(f"{name} is {value!r}, expected one of {list(allowed)}")


def expect_tensor(
    name: str,
    tensor: Tensor | None,
    shape: Sequence[Any],
    dtypes: Collection[torch.dtype] = FLOATS,
) -> None:
    """Check a tensor, if there is one. A str in `shape` names a size that may be anything."""
    if tensor is None:
        return
    expect_dtype(name, tensor.dtype, dtypes)
    sizes = zip(tensor.shape, shape, strict=False)
    if tensor.ndim != len(shape) or not all(isinstance(m, str) or n == m for n, m in sizes):
        raise ArgumentError(f"{name} has shape {_text(tensor.shape)}, expected {_text(shape)}")


def expect_broadcasts(name: str, tensor: Tensor, shape: Sequence[Any]) -> None:
    sizes = zip(reversed(tensor.shape), reversed(shape), strict=False)
    if tensor.ndim > len(shape) or not all(same(n, m) or n == 1 or n == m for n, m in sizes):
        raise ArgumentError(
            f"{name} has shape {_text(tensor.shape)}, which does not broadcast to {_text(shape)}"
        )


def expect_rows(name: str, tensor: Tensor) -> None:
    expect_dtype(name, tensor.dtype)
    expect(tensor.ndim > 0, f"{name} has no axes, expected at least one")


def expect_writable(name: str, tensor: Tensor) -> None:
    repeats = any(s == 0 and n > 1 for n, s in zip(tensor.shape, tensor.stride(), strict=True))
    expect(not repeats, f"{name} is expanded, so several of its elements share an address")


def _text(shape: Sequence[Any]) -> str:
    return f"[{', '.join(map(str, shape))}]"
