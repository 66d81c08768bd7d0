"""Replacing the methods of one model with compiled ones.

Each is a bound method whose function takes the model. So a deep copy gets methods of its own, and a
pickle holds a plain model that loads without fusedk.
"""

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from dataclasses import dataclass, replace
from functools import wraps
from types import FunctionType, MethodType
from typing import Any, Literal, TypeVar, cast

import torch
from torch import nn

from fusedk.lowering.torch_internals import DYNAMIC_CALLS
from fusedk.progress import shown_if_slow
from fusedk.remarks import remark, run_while_tracing

F = TypeVar("F", bound=Callable[..., Any])
# "growing" is for a loop whose cache grows, and which keeps each call's outputs.
Way = Literal["compiled", "growing", "eager"]

_WAY: ContextVar[Way] = ContextVar("fusedk_forward", default="compiled")
_OURS, _EARLIER_FORWARD = "fusedk_replaces", "_fusedk_earlier_forward"
_WITHOUT_CUDA_GRAPHS = {"reduce-overhead": "default", "max-autotune": "max-autotune-no-cudagraphs"}
_serial_numbers = itertools.count()


@dataclass(frozen=True)
class Compiler:
    options: Mapping[str, Any]
    remarks: Sequence[str] = ()  # On what `optimize` has left as it was.
    # What each compiled call of a model runs within.
    around: Callable[[nn.Module], AbstractContextManager[Any]] = nullcontext

    def __call__(self, function: F, dynamic: bool | None = None) -> F:
        """Dynamo limits the graphs of each code object, so this compiles a copy of the code."""
        name = f"{function.__name__}_{next(_serial_numbers)}"
        code = function.__code__.replace(co_name=name)
        copy = FunctionType(code, function.__globals__, name, None, function.__closure__)
        options = dict(self.options)
        return cast(F, torch.compile(copy, backend="fusedk", options=options, dynamic=dynamic))

    def without_cuda_graphs(self) -> "Compiler":
        """They are recorded again for each size, and each call overwrites the last's outputs."""
        mode = self.options["mode"]
        options = {name: x for name, x in self.options.items() if name != "triton.cudagraphs"}
        return replace(self, options={**options, "mode": _WITHOUT_CUDA_GRAPHS.get(mode, mode)})


@contextmanager
def running_forward(way: Way) -> Iterator[None]:
    token = _WAY.set(way)
    try:
        yield
    finally:
        _WAY.reset(token)


def replace_method(model: nn.Module, name: str, function: Callable[..., Any]) -> None:
    """The libraries that call the method read its signature, so it keeps that of the class's."""
    function = wraps(getattr(type(model), name))(function)
    function.__name__ = name  # Pickle looks the method up by this.
    setattr(function, _OURS, name)
    setattr(model, name, MethodType(function, model))


def is_replaced_by_another(model: nn.Module, name: str) -> bool:
    return name in vars(model) and not hasattr(vars(model)[name], _OURS)


def compiles_itself(function: object) -> bool:
    return hasattr(function, _OURS)


def compile_forward(model: nn.Module, compiler: Compiler) -> None:
    """Some libraries call `forward` and not the model, so `Module.compile` would not do."""
    if is_replaced_by_another(model, "forward") and _EARLIER_FORWARD not in vars(model):
        vars(model)[_EARLIER_FORWARD] = model.forward
    ways = {
        "compiled": compiler(_plain_forward),
        "growing": compiler.without_cuda_graphs()(_plain_forward, dynamic=True),
    }
    is_warm = False

    @run_while_tracing
    def make_remarks() -> None:
        for text in compiler.remarks:
            remark(text)

    def forward(self: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        nonlocal is_warm
        if compiler.remarks and (torch.compiler.is_dynamo_compiling() or not is_warm):
            make_remarks()
        if torch.compiler.is_dynamo_compiling():
            return _plain_forward(self, *args, **kwargs)
        if (way := _WAY.get()) == "eager":
            return _plain_forward(self, *args, **kwargs)
        progress = (
            nullcontext() if is_warm else shown_if_slow(f"fusedk is tracing {type(self).__name__}")
        )
        is_warm = True
        with progress, compiler.around(self), DYNAMIC_CALLS if way == "growing" else nullcontext():
            return ways[way](self, *args, **kwargs)

    replace_method(model, "forward", forward)


def _plain_forward(model: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    if (earlier := getattr(model, _EARLIER_FORWARD, None)) is not None:
        return earlier(*args, **kwargs)
    return type(model).forward(model, *args, **kwargs)
