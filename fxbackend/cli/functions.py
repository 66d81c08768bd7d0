"""Targets of the form `file.py:function` and `module:function`."""

import importlib
import importlib.util
import inspect
import sys
from collections.abc import Mapping
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import ModuleType
from typing import Any

from torch import Tensor, nn

from fusedk.cli.errors import Refusal, failing_as, refuse_unless
from fusedk.cli.workload import Request, Workload

_PASSED_ON = ("batch", "length", "decode")


def import_code(where: str) -> ModuleType:
    """A file or a module, which finds its neighbours as it would under `python`."""
    if not where.lower().endswith(".py"):
        sys.path.insert(0, str(Path.cwd()))
        with failing_as(f"cannot import {where}"):
            return importlib.import_module(where)
    path = Path(where).expanduser().resolve()
    refuse_unless(path.is_file(), f"{where}: no such file")
    sys.path.insert(0, str(path.parent))
    # Dynamo imports a function's module by name, so it needs one that no other module has.
    name = path.stem.replace(".", "_")
    while name in sys.modules:
        name += "_"
    spec = importlib.util.spec_from_loader(name, SourceFileLoader(name, str(path)))
    assert spec and spec.loader
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    with failing_as(f"cannot import {where}"):
        spec.loader.exec_module(module)
    return module


def load_function(where: str, name: str, request: Request) -> Workload:
    request.refuse("attention", "weights", because="it is for Hugging Face models")
    function: Any = getattr(import_code(where), name, None)
    refuse_unless(callable(function), f"{where} has no function {name}")
    with failing_as(f"{name}() raised"):
        parameters = inspect.signature(function).parameters
        for option in set(_PASSED_ON) - set(parameters):
            request.refuse(option, because=f"{name}() has no parameter `{option}`")
        returned = function(**{p: value for p in _PASSED_ON if (value := getattr(request, p))})
    workload = _workload(name, returned)
    workload.train = request.train
    if isinstance(workload.model, nn.Module):
        workload.model.train(request.train)
    is_meta = any(x.is_meta for x in workload.tensors())
    refuse_unless(
        not (is_meta and request.needs_values),
        f"{name}() returned meta tensors, but --verify and --bench need values",
    )
    workload.move(request.device, request.dtype)
    if is_meta:
        workload.fake_meta_tensors()
    return workload


def _workload(name: str, returned: Any) -> Workload:
    match returned:
        case (model, Tensor() as x) if callable(model):
            return Workload(model, (x,))
        case (model, [*args]) if callable(model):
            return Workload(model, tuple(args))
        case (model, Mapping() as kwargs) if callable(model):
            return Workload(model, (), dict(kwargs))
        case (model, [*args], Mapping() as kwargs) if callable(model):
            return Workload(model, tuple(args), dict(kwargs))
        case [*items]:
            kind = f"({', '.join(type(item).__name__ for item in items[:5])})"
        case _:
            kind = type(returned).__name__
    raise Refusal(
        f"{name}() returned {kind}; it must return (model, inputs), "
        "where inputs is a tensor, a tuple or a dict"
    )
