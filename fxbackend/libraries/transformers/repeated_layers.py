"""Having Dynamo trace only the first of a model's equal layers, in inference.

Dynamo then has no guards on the other layers. So before each call they are checked here, and if any
has changed, they are compared again.
"""

from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from sys import intern
from threading import Lock
from typing import Any
from weakref import WeakKeyDictionary, finalize

import torch
import transformers as hf
from torch import Tensor, nn

from fusedk.compiled_methods import compiles_itself, replace_method
from fusedk.libraries.transformers.equal_layers import kinds_in, settings_of, stack_of
from fusedk.libraries.transformers.step import SlotLayer
from fusedk.lowering.memo import Memo
from fusedk.lowering.torch_internals import own_tensor, tensor_tables_of
from fusedk.module_state import Snapshot
from fusedk.repeats import begin_layer, end_layer, is_repeat, repeat_layer

# A comparison takes as long as the guards of some tens of calls. A model that changes more often
# than that has all its layers traced from then on.
_CALLS_PER_CHANGE, _FREE_CHANGES = 32, 16


@dataclass(frozen=True)
class _Place:
    kind: int  # Equal layers have the same.
    index: int  # In the stack, and in the cache.
    tensors: tuple[tuple[str, bool], ...]  # Each one's name, and whether it is a parameter.


# By a layer's `id`: its place as text, and the module that holds each of its tensors. Dynamo guards
# the text, and reaches a tensor from here with a few guards where its path would take a dozen.
_SHORTCUTS: dict[int, tuple[str, tuple[nn.Module, ...]]] = {}


class _Watch:
    """Keeps the places of a model's equal layers true."""

    def __init__(self) -> None:
        self.places: dict[nn.Module, _Place] = {}
        self._kinds: Memo[Hashable, list[int] | None] = Memo(8)  # By the layers' settings.
        self._modules: list[nn.Module] = []
        self._snapshot: Snapshot | None = None
        self._credit = _FREE_CHANGES * _CALLS_PER_CHANGE
        self._lock = Lock()
        finalize(self, _withdraw, self.places)

    def check(self, model: nn.Module) -> None:
        with self._lock:
            self._credit += 1
            if self._snapshot and self._snapshot.holds():
                return
            _withdraw(self.places)
            self._snapshot = None
            if not (torch.is_grad_enabled() or model.training):
                self._credit -= _CALLS_PER_CHANGE
                self._compare(stack_of(model) if self._credit > 0 else (), model)

    def _compare(self, stack: Sequence[nn.Module], model: nn.Module) -> None:
        settings = tuple(map(settings_of, stack))
        if stack and settings not in self._kinds:
            self._kinds.keep(settings, kinds_in(model, stack, settings))
        kinds = self._kinds.get(settings) or []
        for index, kind in enumerate(kinds):
            if kinds.count(kind) > 1:
                self._place(stack[index], kind, index)
        if kinds or self._credit <= 0:  # Else a hook, say, may be taken off those again.
            self._modules = [x for layer in stack for x in layer.modules()]
        self._snapshot = Snapshot(self._modules)

    def _place(self, layer: nn.Module, kind: int, index: int) -> None:
        owners, tensors = [], []
        for _, module in layer.named_modules(remove_duplicate=False):
            for table, is_parameter in zip(tensor_tables_of(module), (True, False), strict=True):
                names = [name for name, x in table.items() if x is not None]
                owners += [module] * len(names)
                tensors += [(name, is_parameter) for name in names]
        place = self.places[layer] = _Place(kind, index, tuple(tensors))
        _SHORTCUTS[id(layer)] = intern(repr(place)), tuple(owners)
        replace_method(layer, "forward", _forward)


def _withdraw(places: dict[nn.Module, _Place]) -> None:
    for layer in places:
        _SHORTCUTS.pop(id(layer), None)
        if compiles_itself(vars(layer).get("forward")):
            del layer.forward  # Dynamo does guard this.
    places.clear()


_WATCHES: WeakKeyDictionary[nn.Module, _Watch] = WeakKeyDictionary()
_WATCHED: ContextVar[_Watch | None] = ContextVar("fusedk_watched_layers", default=None)


@contextmanager
def layers_traced_once(model: nn.Module) -> Iterator[None]:
    """Enter this before each call of compiled code that runs the model."""
    if type(model).__module__ == "peft.peft_model":
        model = model.get_base_model()  # type: ignore[operator]
    watch = _WATCHES.get(model) or _WATCHES.setdefault(model, _Watch())
    watch.check(model)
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
    kind, index, names = place
    text, owners = _SHORTCUTS[id(layer)]
    operands: list[Any] = [*kwargs]
    caches: list[Any] = []
    # Testing the text has it guarded.
    if not text or not _gather([*args, *kwargs.values()], operands, caches) or len(caches) > 1:
        return plain(layer, *args, **kwargs)
    own = caches[0].layers[index] if caches and index < len(caches[0].layers) else None
    states = _states_of(own) if caches else []
    if states is None:
        return plain(layer, *args, **kwargs)

    grows = type(own) is hf.DynamicLayer
    tensors = [own_tensor(owners[i], *name) for i, name in enumerate(names)]
    begin_layer(kind, grows, *operands, *states, *tensors)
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
