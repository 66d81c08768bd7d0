"""A quantised config's model as it would be loaded and run, though its checkpoint is not read.

Each method's `quantise` takes the plain model, on `meta` or with random weights, changes it in
place and says how it then runs. It raises `UnplannedError` if it cannot.
"""

from collections.abc import Callable
from copy import deepcopy
from dataclasses import dataclass
from importlib import import_module
from importlib.util import find_spec
from typing import Any

from torch import nn

from fusedk.cli.errors import gist
from fusedk.loading import load_packed
from fusedk.lowering.runtime.targets import description_of, platform_named

# For each method, the module here and the package that it needs.
_METHODS = {
    "gptq": ("packed", "transformers"),
    "awq": ("packed", "transformers"),
    "compressed-tensors": ("compressed", "compressed_tensors"),
    "bitsandbytes": ("four_bit", "bitsandbytes"),
    "torchao": ("subclasses", "torchao"),
}
_DEQUANTISED = "transformers dequantises it on loading"


class UnplannedError(Exception):
    """The message says why the model cannot be reported as it would run."""


@dataclass(frozen=True)
class Quantisation:
    method: str
    planned: bool  # If not, the report is that of the plain model.
    detail: str


def settings_of(config: Any) -> dict[str, Any] | None:
    """Where transformers looks for them."""
    for part in (config, config.get_text_config(decoder=True)):
        if settings := getattr(part, "quantization_config", None):
            return dict(settings)
    return None


def method_of(settings: dict[str, Any]) -> str:
    is_bitsandbytes = settings.get("load_in_4bit") or settings.get("load_in_8bit")
    return "bitsandbytes" if is_bitsandbytes else str(settings.get("quant_method", "unnamed"))


def quantised_model(
    build: Callable[[], nn.Module], settings: dict[str, Any], target: str
) -> tuple[nn.Module, Quantisation]:
    """`target` is the platform or the card that is reported."""
    model, method = build(), method_of(settings)
    try:
        return model, Quantisation(method, True, _quantise(model, deepcopy(settings), target))
    except UnplannedError as reason:
        detail = str(reason)
    except Exception as error:  # The libraries check a config, and some ask for a GPU.
        detail = f"its layers cannot be made here: {gist(error)}"
    del model  # It may be half converted.
    return build(), Quantisation(method, False, detail)


def loaded_model(
    name: str, kind: Any, settings: dict[str, Any], config: Any, **options: Any
) -> tuple[nn.Module, Quantisation]:
    """From the checkpoint itself."""
    method, detail = method_of(settings), "it is reported as transformers loads it on this machine"
    if method in ("gptq", "awq"):
        from fusedk.cli.quantised.packed import PACKED

        return load_packed(name, kind, **options), Quantisation(method, True, PACKED)
    model = kind.from_pretrained(name, config=config, **options)
    if method == "compressed-tensors":
        from fusedk.cli.quantised.compressed import settle

        detail = settle(model, model.hf_quantizer.compressor)
    return model, Quantisation(method, True, detail)


def _quantise(model: nn.Module, settings: dict[str, Any], target: str) -> str:
    method = method_of(settings)
    if method in ("fp8", "mxfp4"):
        return _dequantised(settings, target)
    if method not in _METHODS:
        raise UnplannedError("fusedk does not read this method's layers")
    module, package = _METHODS[method]
    if not find_spec(package):
        raise UnplannedError(f"that needs the package {package}")
    detail: str = import_module(f"{__name__}.{module}").quantise(model, settings, target)
    return detail


def _dequantised(settings: dict[str, Any], target: str) -> str:
    """Where it can, transformers runs these methods on kernels that it fetches from the Hub."""
    if settings.get("dequantize"):
        return f"{_DEQUANTISED}, as its config asks"
    platform, is_fp8 = platform_named(target), settings["quant_method"] == "fp8"
    lacks_fp8 = is_fp8 and platform == "cuda" and not description_of(target).architecture.fp8_mma
    if platform in ("cpu", "mps") or lacks_fp8:
        return f"{_DEQUANTISED} for this device"
    if not is_fp8 and not find_spec("kernels"):
        return f"{_DEQUANTISED}, since the package kernels is not installed"
    raise UnplannedError(
        "transformers runs its layers on kernels from the Hub, which fusedk does not replace. "
        "Loaded with dequantize=True, it is that model"
    )
