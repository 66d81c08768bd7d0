"""What `optimize` does for the models of transformers."""

from collections.abc import Collection

from torch import nn

from fusedk.compiled_methods import Compiler
from fusedk.libraries.transformers.generate import speed_up_generation
from fusedk.libraries.transformers.recurrences import replace_recurrences
from fusedk.patterns.direct_calls import LINEAR_ATTENTION


def adapt(model: nn.Module, compiler: Compiler, disabled: Collection[str]) -> None:
    if LINEAR_ATTENTION not in disabled:
        replace_recurrences(model)
    speed_up_generation(model, compiler)
