"""Before torch 2.13, a bounds check in Inductor's C++ may name an index that is declared later."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any
from unittest.mock import patch

import torch
from torch._inductor.codegen.cpp import CppKernel
from torch._inductor.codegen.cpp_utils import cexpr

_check_bounds = CppKernel.check_bounds


def _check_where_declared(kernel: CppKernel, index: Any, *args: Any, **kwargs: Any) -> None:
    """A kernel's loads come before its arithmetic, which may have the index already."""
    is_computed = kernel.cse.try_get(cexpr(kernel.rename_indexing(index))) is not None
    with patch.object(kernel, "loads", kernel.compute) if is_computed else nullcontext():
        _check_bounds(kernel, index, *args, **kwargs)


@contextmanager
def indices_declared_before_checks() -> Iterator[None]:
    check = _check_where_declared if torch.__version__ < "2.13" else _check_bounds
    with patch.object(CppKernel, "check_bounds", check):
        yield
