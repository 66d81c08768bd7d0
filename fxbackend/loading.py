"""`fusedk.load_packed`."""

from os import PathLike
from typing import Any


def load_packed(checkpoint: str | PathLike[str], model_class: Any = None, **options: Any) -> Any:
    """A transformers model from a GPTQ or an AWQ checkpoint, with no further kernel package.

    `model_class` is `AutoModelForCausalLM` by default, and `options` go to its `from_pretrained`.
    """
    from fusedk.libraries.transformers.packed_checkpoints import load

    return load(checkpoint, model_class, options)
