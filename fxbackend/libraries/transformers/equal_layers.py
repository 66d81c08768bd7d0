"""Finding which layers of a model compute the same, by their attributes and by a short trial."""

import inspect
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import is_dataclass
from functools import partial
from typing import Any

import torch
import transformers as hf
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from fusedk.compiled_methods import compiles_itself, is_replaced_by_another, running_forward
from fusedk.lowering.torch_internals import (
    children_of,
    hooks_of,
    tensor_tables_of,
    tree_leaves,
    versions_of,
    without_dispatch_modes,
)
from fusedk.module_state import Snapshot, attributes_of

_LEAST_LAYERS = 3
# Their layers have no effects but on tensors and caches.
_LIBRARIES = ("transformers.", "torch.nn.", "peft.tuners.lora.", "peft.utils.", "fusedk.")
_TRIAL_LENGTHS = (3, 1)  # A prompt, and a step.
_SIMPLE = int | float | str | slice | torch.dtype | torch.device | None


def stack_of(model: nn.Module) -> Sequence[nn.Module]:
    """The layers of a text model, if all its modules are of known libraries and none has a hook."""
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


def settings_of(layer: nn.Module) -> tuple[Any, ...]:
    """All of a layer but its index and the values of its tensors."""
    return tuple(
        (
            type(module),
            module is not layer and compiles_itself(vars(module).get("forward")),
            tuple(children_of(module)),
            *((name, type(x)) for table in tensor_tables_of(module) for name, x in table.items()),
            _plainly(_settings_in(module)),
        )
        for _, module in layer.named_modules(remove_duplicate=False)
    )


def _settings_in(module: nn.Module) -> dict[str, Any]:
    # peft keeps the arguments that a layer was made with, its name among them.
    is_pefts = type(module).__module__.startswith("peft.")
    others = ("layer_idx", "forward", "extra_repr", *(["kwargs"] if is_pefts else []))
    return {name: x for name, x in attributes_of(module).items() if name not in others}


def kinds_in(
    model: nn.Module, stack: Sequence[nn.Module], settings: Sequence[Hashable]
) -> list[int] | None:
    """For each layer, the index of the first that is equal to it.

    None if the trial fails, or if a layer changes itself or another's cache.
    """
    modules = [x for layer in stack for x in layer.modules()]
    tables = [table for x in modules for table in tensor_tables_of(x)]
    recorder = _Recorder(stack)
    try:
        with recorder:
            before, versions = Snapshot(modules), versions_of(tables)
            _try_out(model)
            if not before.holds() or versions_of(tables) != versions or recorder.has_trespassed:
                return None
    except torch.OutOfMemoryError:
        raise
    except Exception:
        return None
    kinds = list(zip(settings, recorder.calls, strict=True))
    return list(map(kinds.index, kinds))


def _named_tensors(layer: nn.Module) -> Iterator[tuple[str, Tensor]]:
    yield from layer.named_parameters(remove_duplicate=False)
    yield from layer.named_buffers(remove_duplicate=False)


def _plainly(value: Any) -> Any:
    """Equal for equal settings. An object of another kind must be the very same."""
    if isinstance(value, _SIMPLE):
        return repr(value)
    if isinstance(value, dict):
        return dict, *((_plainly(key), _plainly(x)) for key, x in value.items())
    if isinstance(value, list | tuple | set):
        return type(value), *map(_plainly, value)
    if isinstance(value, partial):
        return partial, _plainly((value.func, value.args, value.keywords))
    if is_dataclass(value) and type(value).__module__.startswith("fusedk."):  # They are frozen.
        return type(value), _plainly(vars(value))
    return id(value)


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
