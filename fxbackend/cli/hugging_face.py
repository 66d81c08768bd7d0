"""Targets that are Hugging Face models. Unless weights are asked for, only the config is read."""

import json
import os
import re
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
import transformers
from huggingface_hub.errors import GatedRepoError

from fusedk.cli.errors import NeedsValues, Refusal, failing_as, refuse_unless
from fusedk.cli.example_inputs import add_example_inputs
from fusedk.cli.quantised import loaded_model, quantised_model, settings_of
from fusedk.cli.workload import Request, Workload
from fusedk.lowering.runtime.targets import platform_of

_MOST_LAYERS = 512
_LAYER_COUNT = r"(n|num|num_hidden|(num_)?(en|de)coder)_layers?"
_CHEAP_BYTES = 2**30


def load_hugging_face(name: str, request: Request) -> Workload:
    weights = request.weights or ("random" if request.needs_values else "none")
    refuse_unless(
        weights != "none" or not request.needs_values,
        "--verify and --bench run the model, so they need --weights random or pretrained",
    )
    config = _config(name, request.trust_remote_code)
    kind = _model_class(config, request.trust_remote_code)
    # Left to the config, these two could name a kernel to be fetched from the Hub and run.
    config._experts_implementation = None
    has_sdpa = getattr(kind, "_supports_sdpa", False)
    settings: dict[str, Any] = {
        "attn_implementation": request.attention or ("sdpa" if has_sdpa else "eager")
    }
    quantised = settings_of(config)

    def build(device: str) -> Any:
        torch.manual_seed(0)
        with torch.device(device):
            return kind._from_config(config, **settings)

    with failing_as(f"cannot build a model from the config of {name}"):
        settings["dtype"] = request.dtype or config.dtype or torch.float32
        model, quantisation = build("meta"), None
    device, plain_bytes = request.device or torch.device("cpu"), _weight_bytes(model)
    if weights == "random" or (weights == "pretrained" and not quantised):
        _require_memory(plain_bytes)
    with failing_as(f"cannot make the {weights} weights of {name}"):
        if weights == "pretrained" and quantised:
            model, quantisation = loaded_model(name, kind, quantised, config, **settings)
        elif weights == "pretrained":
            model = kind.from_pretrained(name, config=config, **settings)
        elif quantised:
            plain = partial(build, "meta" if weights == "none" else "cpu")
            target = request.target or platform_of(device)
            model, quantisation = quantised_model(plain, quantised, target)
        elif weights == "random":
            model = build("cpu")
        if weights != "none":
            model.to(device)
    workload = Workload(model.train(request.train), train=request.train)
    workload.quantisation = asdict(quantisation) if quantisation else None
    if weights == "none":
        workload.fake_meta_tensors()
        workload.is_cheap_to_fill = plain_bytes < _CHEAP_BYTES
    try:
        with failing_as(f"cannot make inputs for {name}"), workload.running(), device:
            add_example_inputs(workload, request)  # To decode, it runs the model on a prompt.
    except NeedsValues:
        if request.weights or not workload.is_cheap_to_fill:
            raise
        return load_hugging_face(name, replace(request, weights="random"))
    return workload


def _config(name: str, trusted: bool) -> Any:
    folder = Path(name)
    refuse_unless(
        not folder.is_dir() or (folder / "config.json").exists(), f"{name} has no config.json"
    )
    with failing_as(f"cannot read the config of {name}"):
        fields = _fields(name)
        kind = fields.get("model_type")
        if kind not in transformers.CONFIG_MAPPING and not (trusted and "auto_map" in fields):
            refuse_unless(
                "auto_map" not in fields,
                f"{name} comes with its own code; read it, then pass --trust-remote-code to run it",
            )
            refuse_unless(kind, f"the config of {name} has no model_type")
            raise Refusal(f"transformers {transformers.__version__} has no model type {kind!r}")
        _check_depth(name, fields)
        if not folder.exists() or (trusted and "auto_map" in fields):
            return transformers.AutoConfig.from_pretrained(name, trust_remote_code=trusted)
        with TemporaryDirectory() as copy:  # transformers reads only plain UTF-8.
            Path(copy, "config.json").write_text(json.dumps(fields))
            config = transformers.AutoConfig.from_pretrained(copy, trust_remote_code=False)
        config.name_or_path = name
        return config


def _fields(name: str) -> dict[str, Any]:
    no_object, path = f"the config of {name} is not a JSON object", Path(name)
    if path.exists():
        fields = json.loads((path / "config.json" if path.is_dir() else path).read_bytes())
    else:
        fields = _fields_on_the_hub(name, no_object)
    refuse_unless(isinstance(fields, dict), no_object)
    return dict(fields)


def _fields_on_the_hub(name: str, no_object: str) -> Any:
    try:
        return transformers.PreTrainedConfig.get_config_dict(name)[0]
    except TypeError as error:
        raise Refusal(no_object) from error
    except OSError as error:
        if isinstance(error.__cause__, GatedRepoError):
            raise Refusal(f"{name} is gated; accept its terms and run `hf auth login`") from error
        raise Refusal(
            f"{name} is no file or folder here, and the Hugging Face Hub has no such model "
            "or cannot be reached"
        ) from error


def _check_depth(name: str, fields: dict[str, Any]) -> None:
    """Before the config is built, since that alone takes a step for each layer."""
    for key, value in fields.items():
        if isinstance(value, dict):
            _check_depth(name, value)
        elif re.fullmatch(_LAYER_COUNT, key) and isinstance(value, int):
            refuse_unless(
                0 <= value <= _MOST_LAYERS,
                f"{key} is {value} in the config of {name}; a report takes 0 to {_MOST_LAYERS}",
            )


def _model_class(config: Any, trusted: bool) -> Any:
    """The class that the checkpoint was saved from, or else the model without a head."""
    own_code = getattr(config, "auto_map", None) or {}
    references = [path for auto, path in own_code.items() if auto.startswith("AutoModel")]
    saved_as = config.architectures or []
    if trusted and references:
        path = next((p for p in references if p.rpartition(".")[2] in saved_as), references[0])
        with failing_as(f"cannot import {path}"):
            return transformers.dynamic_module_utils.get_class_from_dynamic_module(
                path, config.name_or_path
            )
    with failing_as(f"transformers has no model class for the type {config.model_type!r}"):
        for kind in (getattr(transformers, name, None) for name in saved_as):
            if getattr(kind, "config_class", None) is type(config):
                return kind
        base = transformers.MODEL_MAPPING[type(config)]
    return base[0] if isinstance(base, tuple) else base


def _weight_bytes(model: torch.nn.Module) -> int:
    return sum(weight.nbytes for weight in model.parameters())


def _require_memory(needed: int) -> None:
    """The system would kill the process, with no word of why."""
    present = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    refuse_unless(
        needed < present,
        f"the weights take {needed / 2**30:.0f} GiB, and this machine has {present / 2**30:.0f}",
    )
