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

    A transformers model's `generate` also gets a loop that does not wait for the device.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"optimize needs a torch.nn.Module, not {type(model).__name__}")
    expect(not is_compiled(model), "optimize needs the model itself, and this one is compiled")
    given = {"mode": mode or "default", **(options or {})}
    Options.parse(given)  # An error here is clearer than one from the first call.
    compiler = Compiler(given)
    compile_forward(model, compiler)
    if "transformers" in sys.modules:
        from fusedk.libraries.transformers import speed_up_generation

        speed_up_generation(model, compiler)
    return model
