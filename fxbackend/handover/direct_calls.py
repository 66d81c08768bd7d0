"""Inductor's code calls a launch list past torch's dispatcher, which takes as long as the list."""

from collections.abc import Iterator
from contextlib import contextmanager
from unittest.mock import patch

import torch
from torch import Tensor
from torch._inductor import config, ir
from torch._inductor.virtualized import V
from torch.autograd import profiler

from fusedk.lowering.regions.dispatch import RUN, run_list

_kernel_name = ir.ExternKernel.get_kernel_name


def _run_directly(*arguments: str | list[Tensor] | list[int]) -> None:
    """A profile shows only the calls that the dispatcher has seen."""
    (RUN if profiler._is_profiler_enabled else run_list)(*arguments)  # type: ignore[arg-type]


# Generated code, also from torch's caches, finds it here with no import.
torch.ops.fusedk.run.directly = _run_directly  # type: ignore[attr-defined]


def _name_of(kernel: ir.ExternKernel) -> str:
    in_python = not (V.graph.cpp_wrapper or config.fx_wrapper)
    is_list = in_python and kernel.op_overload is RUN
    return "torch.ops.fusedk.run.directly" if is_list else _kernel_name(kernel)


@contextmanager
def direct_calls() -> Iterator[None]:
    with patch.object(ir.ExternKernel, "get_kernel_name", _name_of):
        yield
