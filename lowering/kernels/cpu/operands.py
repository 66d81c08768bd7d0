"""Describing tensors to the CPU kernels: the structs of cpu/elements.h and cpu/rows.h."""

from typing import Any

import torch
from torch import Tensor

from fusedk.lowering.kernels.layouts import as_rows
from fusedk.lowering.kernels.records import Launch, supported
from fusedk.lowering.shapes import ceil_div

_DTYPES = (
    torch.float32,
    torch.float16,
    torch.bfloat16,
    torch.bool,
    torch.int32,
    torch.int64,
    torch.uint8,
    torch.int8,
)
_RANK = 4
_UNIT_ELEMENTS = 8192  # A few microseconds of work. Less is not worth another thread's while.


def launch(kernel: str, params: dict[str, Any], units: int) -> Launch:
    """A CPU launch. Its blocks are units of work, which the threads share out as they go."""
    return Launch(f"cpu/{kernel}", {}, params, units, threads=1)


def dtype_code(dtype: torch.dtype) -> int:
    supported(dtype in _DTYPES, f"the CPU kernels do not take {dtype}")
    return _DTYPES.index(dtype)


def row_of(x: Tensor | None) -> dict[str, Any]:
    """Describe the first row of `x` to a kernel."""
    if x is None:
        return {"data": None, "dtype": 0, "step": 0}
    step = x.stride(-1) if x.shape[-1] > 1 else 1
    return {"data": x, "dtype": dtype_code(x.dtype), "step": step}


def rows_of(**tensors: Tensor | None) -> dict[str, Any]:
    """Describe tensors with equal leading axes as one `Shape`, and the `Rows` of each."""
    rank, params = as_rows(_RANK, **tensors)
    supported(rank == _RANK, f"the rows lie along more than {_RANK} separate axes")
    return {"shape": params["shape"]} | {
        name: {"first": row_of(x), "strides": params[name]["strides"]}
        for name, x in tensors.items()
    }


def launch_over_rows(
    kernel: str, rows: dict[str, Any], row_elements: int, params: dict[str, Any]
) -> Launch:
    unit_rows = ceil_div(_UNIT_ELEMENTS, row_elements)
    units = ceil_div(rows["shape"]["rows"], unit_rows)
    return launch(kernel, rows | {"unit_rows": unit_rows} | params, units)
