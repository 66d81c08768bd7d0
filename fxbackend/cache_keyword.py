"""The keyword by which a Hugging Face model takes its cache, which transformers has renamed."""

import inspect

from torch import nn

# The older comes first, since beside it `cache` would mean something else.
_KEYWORDS = ("past_key_values", "cache")


def cache_keyword(model: nn.Module) -> str:
    """Give it the model itself: the signature of a compiled one names no parameter."""
    accepted = inspect.signature(model.forward).parameters
    for keyword in _KEYWORDS:
        if keyword in accepted:
            return keyword
    raise TypeError(f"{type(model).__name__} takes no cache")


def takes_cache(model: nn.Module) -> bool:
    return not inspect.signature(model.forward).parameters.keys().isdisjoint(_KEYWORDS)
