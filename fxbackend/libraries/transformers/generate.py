"""A `generate` that runs fusedk's loop where that gives the same result, and else the stock one."""

import copy
import inspect
from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

import torch
import transformers as hf
from torch import nn

from fusedk.compiled_methods import (
    Compiler,
    compile_forward,
    is_replaced_by_another,
    replace_method,
    running_forward,
)
from fusedk.libraries.transformers.call import Call, Engine, Functions
from fusedk.libraries.transformers.checks import UnsuitedError, examine, require, setting_of
from fusedk.libraries.transformers.repeated_layers import layers_traced_once
from fusedk.remarks import remark

# transformers does not pass these on to a loop that is given to it.
_FOR_THE_STOCK_LOOP = ("assistant_model", "custom_generate", "synced_gpus")
_SETTINGS_FOR_THE_STOCK_LOOP = ("cache_implementation", "compile_config", "token_healing")


def speed_up_generation(outer: nn.Module, compiler: Compiler) -> None:
    """`outer` may wrap the model that generates, as peft's models do."""
    model = next((x for x in outer.modules() if isinstance(x, hf.GenerationMixin)), None)
    if model is None or is_replaced_by_another(model, "generate"):
        return
    if model is not outer:
        compile_forward(model, compiler)
    run = torch.compiler.disable(_Generation(compiler).run)  # Its parts compile themselves.
    replace_method(model, "generate", lambda self, /, *args, **kwargs: run(self, args, kwargs))


@dataclass(frozen=True)
class _Examined:
    setting: Any
    outcome: Engine | str  # Or why it has none.


class _Generation:
    """It serves a model and its deep copies, and keeps none of them alive."""

    def __init__(self, compiler: Compiler) -> None:
        self._functions = Functions(compiler)
        self._examined: WeakKeyDictionary[nn.Module, _Examined] = WeakKeyDictionary()

    def run(self, model: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        stock = type(model).generate
        names = list(inspect.signature(stock).parameters)[1 : 1 + len(args)]
        is_standard = stock is hf.GenerationMixin.generate
        if not is_standard or len(names) < len(args) or not kwargs.keys().isdisjoint(names):
            with running_forward("growing"):
                return stock(model, *args, **kwargs)
        given = _Arguments(model, dict(zip(names, args, strict=True)) | kwargs)
        if given.setting("disable_compile"):
            with running_forward("eager"):
                return stock(model, **given.values)
        with running_forward("growing"):
            try:
                return self._run_ours(model, given)
            except UnsuitedError as reason:
                remark(f"generate ran the stock loop: {reason}")
            # With a static cache it would compile the step itself, and with Inductor.
            if given.may_be_static and not given.setting("compile_config"):
                given = given.changed(disable_compile=True)
            return stock(model, **given.values)

    def _run_ours(self, model: Any, given: "_Arguments") -> Any:
        for name in _FOR_THE_STOCK_LOOP:
            require(given.values.get(name) in (None, False), f"{name} is given")
        for name in _SETTINGS_FOR_THE_STOCK_LOOP:
            require(given.setting(name) in (None, False, "dynamic", "hybrid"), f"{name} is set")
        require(not model.training, "the model is in training mode")
        require(not _is_sharded(model), "its ranks may have to step together")
        engine = self._engine(model)
        streamer, cache_is_given = given.values.get("streamer"), given.cache is not None

        def decode(
            model: Any,
            input_ids: torch.Tensor,
            logits_processor: Any,
            stopping_criteria: Any,
            generation_config: Any,
            **model_kwargs: Any,
        ) -> Any:
            prepared = (logits_processor, stopping_criteria, generation_config, model_kwargs)
            call = Call(model, engine, input_ids, *prepared)
            with layers_traced_once(model):
                return call.run(streamer, cache_is_given)

        values = given.with_stop_criterion().values | {"streamer": None, "custom_generate": decode}
        return hf.GenerationMixin.generate(model, **values)

    def _engine(self, model: Any) -> Engine:
        examined = self._examined.get(model)
        if examined is None or examined.setting != setting_of(model):
            try:
                outcome: Engine | str = Engine(self._functions, examine(model))
            except UnsuitedError as reason:
                outcome = str(reason)
            examined = self._examined[model] = _Examined(setting_of(model), outcome)
        if isinstance(examined.outcome, str):
            raise UnsuitedError(examined.outcome)
        return examined.outcome


def _is_sharded(model: Any) -> bool:
    integrations = hf.integrations
    return bool(
        integrations.is_deepspeed_zero3_enabled() or integrations.is_fsdp_managed_module(model)
    )


@dataclass(frozen=True)
class _Arguments:
    """Those of a call of `generate`, all by name."""

    model: Any
    values: dict[str, Any]

    def setting(self, name: str) -> Any:
        if name in self.values:
            return self.values[name]
        value = getattr(self.values.get("generation_config"), name, None)
        return getattr(self.model.generation_config, name, None) if value is None else value

    def changed(self, **settings: Any) -> "_Arguments":
        """transformers warns of settings that stand beside a config, so they go into a copy."""
        values = dict(self.values)
        config = values["generation_config"] = copy.deepcopy(values.get("generation_config"))
        for name, value in settings.items():
            is_default = getattr(self.model.generation_config, name, None) is not None
            if config is None or name in values or is_default:
                values[name] = value
            else:
                setattr(config, name, value)
        return _Arguments(self.model, values)

    @property
    def cache(self) -> Any:
        return next((x for x in self.values.values() if isinstance(x, hf.Cache)), None)

    @property
    def may_be_static(self) -> bool:
        kind = self.setting("cache_implementation")
        return self.cache is not None or kind not in (None, "paged")

    def with_stop_criterion(self) -> "_Arguments":
        """Given a loop, transformers drops the tokenizer before it reads the stop strings."""
        strings, tokenizer = self.setting("stop_strings"), self.values.get("tokenizer")
        if strings is None:
            return self
        others = list(self.values.get("stopping_criteria") or ())
        is_plain = not any(type(x) is hf.StopStringCriteria for x in others)
        require(tokenizer is not None and is_plain, "its stop strings are unusual")
        criteria = hf.StoppingCriteriaList([hf.StopStringCriteria(tokenizer, strings), *others])
        changed = self.changed(stop_strings=None)
        return _Arguments(self.model, changed.values | {"stopping_criteria": criteria})
