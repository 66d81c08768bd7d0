"""Whether fusedk's loop computes what the stock loop does, for one model."""

from dataclasses import dataclass
from typing import Any

import torch
import transformers
from torch import Tensor

from fusedk.compiled_methods import running_forward
from fusedk.generation.cache import Cache
from fusedk.libraries.transformers.step import Keywords, advance
from fusedk.lowering.torch_internals import without_dispatch_modes

# A model that has its own may do something at a length that no short trial reaches.
_LOOP_METHODS = (
    "prepare_inputs_for_generation",
    "_update_model_kwargs_for_generation",
    "_prefill",
    "_sample",
)
_PROMPT, _STEPS, _PADDING, _SLOTS = 6, 3, 2, 16
# Both sides are eager, but sum their attention in different orders.
TOLERANCE_BY_BYTES = {2: 0.1, 4: 5e-3}
_PLAIN_SEARCH = {"do_sample": False, "num_beams": 1, "num_return_sequences": 1}
_UNSET = dict.fromkeys(["cache_implementation", "stop_strings", "max_length", "eos_token_id"])


class UnsuitedError(Exception):
    """The stock loop must run. The message says why."""


def require(condition: object, reason: str) -> None:
    if not condition:
        raise UnsuitedError(reason)


@dataclass(frozen=True)
class Traits:
    keywords: Keywords
    states: list[Tensor]  # Empty tensors like each layer's keys and values.
    vocabulary: int
    window: int | None  # The shortest.


def setting_of(model: Any) -> tuple[Any, ...]:
    """What the outcome of `examine` depends on, and a user may change between calls."""
    kind = model.device.type
    autocast = torch.is_autocast_enabled(kind) and torch.get_autocast_dtype(kind)
    vocabulary = model.config.get_text_config().vocab_size
    return model.device, model.dtype, autocast, model.config._attn_implementation, vocabulary


def examine(model: Any) -> Traits:
    """Raises `UnsuitedError` unless a short trial gives the stock loop's logits."""
    require(not model.config.is_encoder_decoder, "it has an encoder")
    attention = model.config._attn_implementation
    require(attention in ("sdpa", "eager"), f"its attention is {attention}")
    require(len({x.device for x in model.parameters()}) == 1, "it lies on several devices")
    for name in _LOOP_METHODS:
        ours = getattr(getattr(model, name, None), "__func__", None)
        require(ours is getattr(transformers.GenerationMixin, name, None), f"it has its own {name}")
    try:
        with torch.no_grad(), running_forward("eager"), without_dispatch_modes():
            return _try_out(model)
    except (UnsuitedError, torch.OutOfMemoryError):
        raise
    except Exception as error:
        raise UnsuitedError(f"a trial raised {type(error).__name__}: {error}") from error


def _try_out(model: Any) -> Traits:
    keywords = Keywords.of(model)
    places = torch.arange(_PROMPT, device=model.device)
    mask = torch.stack((places >= 0, places >= _PADDING)).long()
    prompt = (7 + 11 * places + 5 * mask.cumsum(0)) % model.config.get_text_config().vocab_size
    stock = transformers.GenerationMixin.generate(
        model,
        prompt,
        attention_mask=mask,
        max_new_tokens=_STEPS,
        use_cache=True,
        output_logits=True,
        return_dict_in_generate=True,
        **_PLAIN_SEARCH | _UNSET,
    )
    layers = stock[keywords.cache].layers
    require(all(map(is_plain_layer, layers)), "its cache holds more than keys and values")
    states = [x[:0, :, :0].clone() for layer in layers for x in (layer.keys, layer.values)]
    cache = Cache(states, len(prompt), _SLOTS)
    cache.mask[:, :_PROMPT] = mask
    logits = [advance(model, keywords, cache, prompt, (mask.cumsum(1) - 1).clamp(min=0))]
    for token in stock.sequences[:, _PROMPT:-1].T:
        logits.append(advance(model, keywords, cache, token[:, None], None))
    got, wanted = torch.stack(logits).float(), torch.stack(stock.logits)
    errors = (got - wanted).norm(dim=-1) / wanted.norm(dim=-1)
    tolerance = TOLERANCE_BY_BYTES[min(4, logits[0].itemsize, states[0].itemsize)]
    require(errors.max() <= tolerance, "its logits differ with a static cache")
    windows = [layer.sliding_window for layer in layers if layer.is_sliding]
    return Traits(keywords, states, got.shape[-1], min(windows, default=None))


def is_plain_layer(layer: object) -> bool:
    known = (transformers.DynamicLayer, transformers.cache_utils.DynamicSlidingWindowLayer)
    return type(layer) in known
