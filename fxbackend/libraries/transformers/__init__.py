"""What `optimize` does for the models of transformers."""

from collections.abc import Collection
from dataclasses import replace

from torch import nn

from fusedk.compiled_methods import Compiler, compile_forward
from fusedk.libraries.transformers.batching import speed_up_batching
from fusedk.libraries.transformers.generate import speed_up_generation
from fusedk.libraries.transformers.recurrences import replace_recurrences
from fusedk.libraries.transformers.repeated_layers import layers_traced_once
from fusedk.patterns.direct_calls import LINEAR_ATTENTION


def adapt(model: nn.Module, compiler: Compiler, disabled: Collection[str]) -> None:
    """This compiles its `forward` too."""
    if LINEAR_ATTENTION not in disabled:
        replace_recurrences(model)
    compiler = replace(compiler, around=layers_traced_once)
    speed_up_generation(model, compiler)
    compile_forward(model, compiler)
    speed_up_batching(model, compiler)
