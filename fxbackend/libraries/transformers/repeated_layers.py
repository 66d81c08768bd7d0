"""Having Dynamo trace only the first of a model's equal layers, in inference.

Dynamo then has no guards on the other layers. So before each call they are checked here, and once
any has changed, they are all traced in the usual way.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from threading import Lock
from typing import Any
from weakref import WeakKeyDictionary

import torch
import transformers as hf
from torch import Tensor, nn

from fusedk.compiled_methods import compiles_itself, replace_method
from fusedk.libraries.transformers.equal_layers import Place, places_in, stack_of
from fusedk.libraries.transformers.step import SlotLayer
from fusedk.lowering.torch_internals import hooks_of, tables_of, tensor_at, versions_of
from fusedk.repeats import begin_layer, end_layer, is_repeat, repeat_layer


class _Watch:
    """Whether a stack is as it was when it was examined."""

    def __init__(self, model: nn.Module) -> None:
        self.places: dict[nn.Module, Place] = {}
        stack = stack_of(model)
        if not stack or not (places := places_in(model, stack)):
            return
        self.places = dict(zip(stack, places, strict=True))
        for layer in stack:
            replace_method(layer, "forward", _forward)
        modules = [x for layer in stack for x in layer.modules()]
        self._hooks = [table for x in modules for table in hooks_of(x)]
        self._tables = [table for x in modules for table in tables_of(x)]
        self._versions = versions_of(self._tables)

    def check(self) -> None:
        if self.places and (any(self._hooks) or versions_of(self._tables) != self._versions):
            for layer in self.places:  # Dynamo does guard this.
                if compiles_itself(vars(layer).get("forward")):
                    del layer.forward
            self.places = {}


_WATCHES: WeakKeyDictionary[nn.Module, _Watch] = WeakKeyDictionary()
_WATCHED: ContextVar[_Watch | None] = ContextVar("fusedk_watched_layers", default=None)
_EXAMINING = Lock()


@contextmanager
def layers_traced_once(model: nn.Module) -> Iterator[None]:
    """Enter this before each call of compiled code that runs the model."""
    if model not in _WATCHES and not (torch.is_grad_enabled() or model.training):
        with _EXAMINING:
            _WATCHES[model] = _WATCHES.get(model) or _Watch(model)
    if watch := _WATCHES.get(model):
        watch.check()
    token = _WATCHED.set(watch)
    try:
        yield
    finally:
        _WATCHED.reset(token)


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _place_of(identity: int) -> Any:
    places = watch.places if (watch := _WATCHED.get()) else {}
    place = next((place for layer, place in places.items() if id(layer) == identity), None)
    return (place.kind, place.index, place.tensors) if place else None


def _forward(layer: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    plain = type(layer).forward
    if not torch.compiler.is_dynamo_compiling() or (place := _place_of(id(layer))) is None:
        return plain(layer, *args, **kwargs)
    kind, index, paths = place
    operands: list[Any] = [*kwargs]
    caches: list[Any] = []
    if not _gather([*args, *kwargs.values()], operands, caches) or len(caches) > 1:
        return plain(layer, *args, **kwargs)
    own = caches[0].layers[index] if caches and index < len(caches[0].layers) else None
    states = _states_of(own) if caches else []
    if states is None:
        return plain(layer, *args, **kwargs)

    grows = type(own) is hf.DynamicLayer
    begin_layer(kind, grows, *operands, *states, *[tensor_at(layer, path) for path in paths])
    if not is_repeat():
        result = plain(layer, *args, **kwargs)
        if isinstance(result, Tensor) and not (grows and own.keys is None):  # type: ignore[union-attr]
            end_layer(result, *([own.keys, own.values] if grows else []))  # type: ignore[union-attr]
        return result
    result, *grown = repeat_layer()
    if grows:
        _store(own, *grown)
    return result


def _gather(items: Any, operands: list[Any], caches: list[Any]) -> bool:
    """False if an argument is of a kind that a layer could change."""
    for item in items:
        if type(item) is tuple:
            operands.append(len(item))
            if not _gather(item, operands, caches):
                return False
        elif type(item) in (hf.Cache, hf.DynamicCache, hf.StaticCache) and not item.offloading:
            operands.append("cache")
            caches.append(item)
        elif item is None or isinstance(item, (Tensor, int, str)):
            operands.append(item)
        else:
            return False
    return True


def _states_of(own: Any) -> list[Tensor] | None:
    """The tensors of a layer's own cache, or None if it may do more than keep keys and values."""
    if type(own) is hf.DynamicLayer:
        return [own.keys, own.values] if own.is_initialized else []
    if type(own) is SlotLayer:
        return [own.keys, own.values, own.slots]
    if type(own) is hf.StaticLayer and own.is_initialized:
        return [own.keys, own.values, own.cumulative_length]
    return None


def _store(own: Any, keys: Tensor, values: Tensor) -> None:
    if not own.is_initialized:
        own.lazy_initialization(keys, values)
    own.keys, own.values = keys, values
