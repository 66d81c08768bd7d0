"""Inputs for a Hugging Face model, made from its config and the signature of its `forward`."""

import inspect
from typing import Any

import torch
from torch import Tensor
from transformers import EncoderDecoderCache, StaticCache

from fusedk.cache_keyword import cache_keyword, takes_cache
from fusedk.cli.errors import Refusal, refuse_unless
from fusedk.cli.workload import Request, Workload

_USUAL_LENGTH, _USUAL_IMAGE_SIZE = 128, 224
_AUDIO_SAMPLES, _AUDIO_FRAMES = 16000, 100  # A second of speech.


def add_example_inputs(workload: Workload, request: Request) -> None:
    model: Any = workload.model
    config, batch, main = model.config, request.batch or 1, model.main_input_name
    accepted = inspect.signature(model.forward).parameters
    inputs = workload.kwargs
    if main == "input_ids":
        inputs[main] = _tokens(config.get_text_config(), batch, request.length)
        if "attention_mask" in accepted:
            inputs["attention_mask"] = torch.ones_like(inputs[main])
    else:
        inputs[main] = _signal(main, config, batch).to(model.dtype)
    # A model of two towers, such as CLIP, needs both. One that generates can do with text.
    if main == "input_ids" and "pixel_values" in accepted and not model.can_generate():
        inputs["pixel_values"] = _signal("pixel_values", config, batch).to(model.dtype)
    if "decoder_input_ids" in accepted:
        decoder = config.get_text_config(decoder=True)
        inputs["decoder_input_ids"] = _tokens(decoder, batch, request.length)
    elif main != "input_ids":
        request.refuse("length", "decode", because=f"{type(model).__name__} takes no tokens")
    if request.train and "use_cache" in accepted:
        inputs["use_cache"] = False
    if request.decode:
        _advance_to_last_token(workload)


def _tokens(config: Any, batch: int, length: int | None) -> Tensor:
    limits = (getattr(config, n, None) for n in ("max_position_embeddings", "max_target_positions"))
    most = next((limit for limit in limits if limit and limit > 0), None)
    if length and most:
        refuse_unless(length <= most, f"--length is {length}, but the model has {most} positions")
    # Some models reserve their first positions.
    length = length or min(_USUAL_LENGTH, max(most - 2, 1) if most else _USUAL_LENGTH)
    return torch.randint(config.vocab_size, (batch, length))


def _signal(name: str, config: Any, batch: int) -> Tensor:
    """An image, a video, a waveform or a spectrogram."""
    parts = (getattr(config, part, None) for part in ("vision_config", "audio_config", "encoder"))
    config = next(filter(None, parts), config)
    if name == "pixel_values":
        size = getattr(config, "image_size", None) or _USUAL_IMAGE_SIZE
        frames = [config.num_frames] if hasattr(config, "num_frames") else []
        plane = (size, size) if isinstance(size, int) else size
        return torch.randn(batch, *frames, getattr(config, "num_channels", 3), *plane)
    if name == "input_values" and hasattr(config, "num_mel_bins"):
        return torch.randn(batch, config.max_length, config.num_mel_bins)
    if name == "input_values":
        return torch.randn(batch, _AUDIO_SAMPLES)
    if name == "input_features" and hasattr(config, "num_mel_bins"):
        return torch.randn(batch, config.num_mel_bins, 2 * config.max_source_positions)
    for width in ("input_feat_per_channel", "feature_projection_input_dim"):
        if name == "input_features" and hasattr(config, width):
            return torch.randn(batch, _AUDIO_FRAMES, getattr(config, width))
    raise Refusal(f"fusedk cannot make this model's {name}; build its inputs in a file.py:function")


def _advance_to_last_token(workload: Workload) -> None:
    """Fill a static cache with all tokens but the last, as `generate` would have."""
    model: Any = workload.model
    inputs, name = workload.kwargs, type(model).__name__
    key = "decoder_input_ids" if "decoder_input_ids" in inputs else "input_ids"
    tokens = inputs[key]
    slots = tokens.shape[1]
    refuse_unless(slots > 1, "--decode needs a --length of 2 or more")
    is_decoder = key != "input_ids" or getattr(model.config, "is_decoder", True)
    refuse_unless(
        (model.can_generate() or is_decoder) and takes_cache(model),
        f"--decode does not apply: {name} is not a decoder with a cache of keys and values",
    )
    own: Any = StaticCache(model.config, slots)
    cache = own
    if key == "input_ids":
        inputs.pop("attention_mask", None)
    else:
        source = inputs.pop(model.main_input_name)
        inputs["encoder_outputs"] = encoded = model.get_encoder()(source, return_dict=True)
        cache = EncoderDecoderCache(own, StaticCache(model.config, encoded[0].shape[1]))
    inputs |= {cache_keyword(model): cache, "use_cache": True}
    experts = model.config._experts_implementation
    if workload.fake_mode:  # Torch's grouped GEMM refuses fake tensors other than bfloat16.
        model.config._experts_implementation = "batched_mm"
    model(**inputs | {key: tokens[:, :-1]})
    model.config._experts_implementation = experts
    inputs[key] = tokens[:, -1:].clone()
    workload.remark = f"one decode step with a cache of {slots} slots"
    counters = [
        (layer, attribute, count.clone() if isinstance(count, Tensor) else count)
        for layer in own.layers
        for attribute, count in vars(layer).items()
        if attribute.startswith("cumulative_length")
    ]

    def rewind() -> None:
        for layer, attribute, count in counters:
            if isinstance(count, Tensor):
                getattr(layer, attribute).copy_(count)  # A CUDA graph holds its address.
            else:
                setattr(layer, attribute, count)

    workload.rewind = rewind
