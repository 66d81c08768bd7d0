"""Finding which layers of a model compute the same, by their attributes and by a short trial."""

import inspect
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import transformers as hf
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from fusedk.compiled_methods import is_replaced_by_another, running_forward
from fusedk.lowering.torch_internals import (
    hooks_of,
    tables_of,
    tree_leaves,
    versions_of,
    without_dispatch_modes,
)

_LEAST_LAYERS = 3
_LIBRARIES = (
    "transformers.",
    "torch.nn.",
)  # Their layers have no effects but on tensors and caches.
_TRIAL_LENGTHS = (3, 1)  # A prompt, and a step.


@dataclass(frozen=True)
class Place:
    kind: int  # Equal layers have the same.
    index: int  # In the stack, and in the cache.
    tensors: tuple[tuple[str, ...], ...]  # The paths of its parameters and buffers.


def stack_of(model: nn.Module) -> Sequence[nn.Module]:
    """The layers of a text model, if all its modules are the library's own and none has a hook."""
    inner = [x for x in model.modules() if x is not model]
    is_plain = all(
        type(x).__module__.startswith(_LIBRARIES)
        and not any(hooks_of(x))
        and not is_replaced_by_another(x, "forward")
        for x in inner
    )
    stacks = [
        list(x)
        for x in inner
        if isinstance(x, nn.ModuleList) and len(x) >= _LEAST_LAYERS
        if all(isinstance(layer, hf.GradientCheckpointingLayer) for layer in x)
    ]
    reads_text = getattr(model, "main_input_name", None) == "input_ids"
    is_one = len(stacks) == 1 and len(set(stacks[0])) == len(stacks[0])
    return stacks[0] if is_plain and reads_text and is_one else ()


def places_in(model: nn.Module, stack: Sequence[nn.Module]) -> list[Place] | None:
    """None if the trial fails, or if a layer changes itself or another's cache."""
    tables = [table for layer in stack for x in layer.modules() for table in tables_of(x)]
    recorder = _Recorder(stack)
    try:
        with recorder:
            before = versions_of(tables)
            _try_out(model)
            if versions_of(tables) != before or recorder.has_trespassed:
                return None
    except torch.OutOfMemoryError:
        raise
    except Exception:
        return None
    kinds: list[Any] = []
    places = []
    for index, layer in enumerate(stack):
        paths = tuple(tuple(name.split(".")) for name, _ in _named_tensors(layer))
        kind = paths, list(_settings_of(layer)), recorder.calls[index]
        kinds += [] if kind in kinds else [kind]
        places.append(Place(kinds.index(kind), index, paths))
    return places


def _named_tensors(layer: nn.Module) -> Iterator[tuple[str, Tensor]]:
    yield from layer.named_parameters(remove_duplicate=False)
    yield from layer.named_buffers(remove_duplicate=False)


def _settings_of(layer: nn.Module) -> Iterator[Any]:
    """All but its tensors, its children and its index. Other objects must be the very same."""
    for module in layer.modules():
        yield type(module)
        own = list(map(id, tables_of(module)))
        for name, value in vars(module).items():
            if name not in ("layer_idx", "forward") and id(value) not in own:
                leaves = tree_leaves(list(value) if isinstance(value, set) else value)
                yield name, list(map(_plainly, leaves))


def _plainly(value: Any) -> Any:
    if isinstance(value, partial):
        return [
            *value.keywords,
            *map(_plainly, (value.func, *value.args, *value.keywords.values())),
        ]
    is_simple = isinstance(value, int | float | str | slice | torch.dtype | torch.device | None)
    return repr(value) if is_simple else id(value)


def _try_out(model: Any) -> None:
    keeps = (
        "past_key_values" in inspect.signature(model.forward).parameters and model.can_generate()
    )
    given = (
        {"past_key_values": hf.DynamicCache(config=model.config), "use_cache": True}
        if keeps
        else {}
    )
    with running_forward("eager"), without_dispatch_modes():
        for length in _TRIAL_LENGTHS:
            ids = torch.arange(length, device=model.device)[None] + 5
            type(model).forward(model, input_ids=ids, **given)


class _Recorder(TorchFunctionMode):
    """Notes each layer's calls of torch, with its tensors numbered as they first appear."""

    def __init__(self, stack: Sequence[nn.Module]) -> None:
        self._stack = stack
        self.calls: list[list[Any]] = [[] for _ in stack]
        self.has_trespassed = False
        self._index: int | None = None
        self._seen: dict[int, tuple[int, Tensor]] = {}  # It keeps them alive, so no id is reused.
        self._others: list[int] = []

    def __enter__(self) -> Any:
        self._hooks = [
            handle
            for layer in self._stack
            for handle in (
                layer.register_forward_pre_hook(self._begin, with_kwargs=True),
                layer.register_forward_hook(self._end, with_kwargs=True),
            )
        ]
        return super().__enter__()  # type: ignore[no-untyped-call]

    def __exit__(self, *exception: Any) -> None:
        super().__exit__(*exception)  # type: ignore[no-untyped-call]
        for handle in self._hooks:
            handle.remove()

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = function(*args, **(kwargs or {}))
        if self._index is not None:
            leaves = tree_leaves((args, kwargs, result))
            self.calls[self._index].append((function, *map(self._described, leaves)))
        return result

    def _described(self, x: Any) -> Any:
        if not isinstance(x, Tensor):
            return _plainly(x)
        return (self._seen.setdefault(id(x), (len(self._seen), x))[0],)

    def _begin(self, layer: nn.Module, *given: Any) -> None:
        self._index, self._seen = self._stack.index(layer), {}
        for x in (*(x for _, x in _named_tensors(layer)), *tree_leaves(given)):
            self._described(x)
        self._others = self._versions_of_other_caches(given)

    def _end(self, layer: nn.Module, args: Any, kwargs: Any, result: Any) -> None:
        self.has_trespassed |= self._versions_of_other_caches((args, kwargs)) != self._others
        self._index = None

    def _versions_of_other_caches(self, given: Any) -> list[int]:
        caches = (x for x in tree_leaves(given) if isinstance(x, hf.Cache))
        layers = (x for cache in caches for i, x in enumerate(cache.layers) if i != self._index)
        return versions_of(map(vars, layers))
