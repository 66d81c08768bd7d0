"""`fusedk.optimize`: the backend, and what no graph pass can reach."""

import sys
from collections.abc import Mapping
from typing import Any, TypeVar

from torch import nn

from fusedk.compiled_methods import Compiler, compile_forward
from fusedk.lowering.checks import expect
from fusedk.lowering.torch_internals import is_compiled
from fusedk.options import Mode, Options

M = TypeVar("M", bound=nn.Module)


def optimize(model: M, mode: Mode | None = None, options: Mapping[str, Any] | None = None) -> M:
    """Compile the model in place with the fusedk backend, and return it.

    A transformers model also gets a `generate` that does not wait for the device, linear attention
    that is not unrolled, and quantised layers that stay packed.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"optimize needs a torch.nn.Module, not {type(model).__name__}")
    expect(not is_compiled(model), "optimize needs the model itself, and this one is compiled")
    given = {"mode": mode or "default", **(options or {})}
    chosen = Options.parse(given)  # An error here is clearer than one from the first call.
    remarks: list[str] = []
    if "compressed_tensors" in sys.modules and "dequantise" not in chosen.disable:
        from fusedk.libraries.compressed_tensors import keep_packed

        remarks += filter(None, [keep_packed(model)])  # First, since it may refuse the model.
    compiler = Compiler(given, remarks)
    if "transformers" in sys.modules:
        from fusedk.libraries.transformers import adapt

        adapt(model, compiler, chosen.disable)
    else:
        compile_forward(model, compiler)
    return model
