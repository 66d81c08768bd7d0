"""The quantiser through which transformers loads GPTQ and AWQ checkpoints for fusedk."""

from typing import Any

from safetensors import safe_open
from torch import nn
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.quantizers import HfQuantizer, register_quantization_config, register_quantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from fusedk.libraries.packed_linear import PackedLinear, Scheme
from fusedk.lowering.checks import expect

_METHOD = "fusedk"
_FINDING = ("cache_dir", "local_files_only", "revision", "subfolder", "token", "trust_remote_code")


@register_quantization_config(_METHOD)
class _Config(QuantizationConfigMixin):  # type: ignore[misc]
    """It is saved as the checkpoint's own."""

    def __init__(self, stored: dict[str, Any], **_: Any) -> None:
        self.quant_method, self.stored = _METHOD, stored

    def to_dict(self) -> dict[str, Any]:
        return dict(self.stored)

    to_diff_dict = to_dict


def _shapes_in(files: list[str]) -> dict[str, tuple[int, ...]]:
    expect(all(x.endswith(".safetensors") for x in files), "the checkpoint is not in safetensors")
    shapes: dict[str, tuple[int, ...]] = {}
    for path in files:
        with safe_open(path, "pt") as file:
            names = file.keys()
            shapes |= {name: tuple(file.get_slice(name).get_shape()) for name in names}
    return shapes


@register_quantizer(_METHOD)
class _Quantiser(HfQuantizer):  # type: ignore[misc]
    requires_calibration = is_compileable = is_trainable = True

    def _process_model_before_weight_loading(self, model: nn.Module, **given: Any) -> None:
        scheme = Scheme.of(self.quantization_config.stored)
        shapes, modules = _shapes_in(given["checkpoint_files"]), dict(model.named_modules())
        for name in (x.removesuffix(".qweight") for x in shapes if x.endswith(".qweight")):
            plain = modules.get(name)
            expect(
                type(plain) is nn.Linear, f"{name}.qweight belongs to no linear layer of the model"
            )
            assert isinstance(plain, nn.Linear)
            for part, shape in scheme.shapes(plain.in_features, plain.out_features).items():
                found = shapes.get(f"{name}.{part}", "nothing")
                expect(found == shape, f"{name}.{part} is {found}, but the config gives it {shape}")
            model.set_submodule(name, PackedLinear(plain, scheme, f"{name}.bias" in shapes))

    def _process_model_after_weight_loading(self, model: nn.Module, **_: Any) -> nn.Module:
        for name, layer in model.named_modules():
            if isinstance(layer, PackedLinear):
                expect(not layer.qweight.is_meta, f"{name} is offloaded")
                layer.arrange(f"{name}.")
        return model

    def is_serializable(self) -> bool:
        return True


def load(checkpoint: Any, model_class: Any, options: dict[str, Any]) -> Any:
    config = AutoConfig.from_pretrained(
        checkpoint, **{n: options[n] for n in _FINDING if n in options}
    )
    stored = dict(getattr(config, "quantization_config", None) or {})
    Scheme.of(stored)
    config.quantization_config = {"quant_method": _METHOD, "stored": stored}
    return (model_class or AutoModelForCausalLM).from_pretrained(
        checkpoint, config=config, **options
    )
