"""Inductor's code calls a launch list past torch's dispatcher, which takes as long as the list."""

from collections.abc import Iterator
from contextlib import contextmanager
from unittest.mock import patch

from torch._inductor import config, ir
from torch._inductor.virtualized import V

from fusedk.lowering.regions.dispatch import RUN

_kernel_name = ir.ExternKernel.get_kernel_name


def _name_of(kernel: ir.ExternKernel) -> str:
    in_python = not (V.graph.cpp_wrapper or config.fx_wrapper)
    is_list = in_python and kernel.op_overload is RUN
    return "torch.ops.fusedk.run.directly" if is_list else _kernel_name(kernel)


@contextmanager
def direct_calls() -> Iterator[None]:
    with patch.object(ir.ExternKernel, "get_kernel_name", _name_of):
        yield
