"""Copies of a function that find other functions under some global names."""

import inspect
from collections.abc import Callable, Mapping
from types import CellType, FunctionType
from typing import Any

from torch import nn

Replace = Callable[[str, Any], Any]  # What to use in the place of a global, or that global itself.


def function_in(x: Any) -> FunctionType | None:
    """`x` if it is a function. With the package `kernels`, transformers wraps some in modules."""
    if isinstance(x, nn.Module) and inspect.isfunction(forward := vars(type(x)).get("forward")):
        x = inspect.getclosurevars(forward).nonlocals.get("func")
    return x if isinstance(x, FunctionType) else None


def with_globals_replaced(function: Any, replace: Replace, seen: tuple[Any, ...] = ()) -> Any:
    """A copy, or the function itself if nothing changes. Its module is left as it is.

    The search goes through decorators, and into the functions of the same module that it names.
    """
    if not isinstance(function, FunctionType) or function in seen:
        return function
    seen = (*seen, function)
    changes = {}
    for name in function.__globals__.keys() & set(function.__code__.co_names):
        old = function.__globals__[name]
        new = replace(name, old)
        inner = function_in(old)
        if new is old and inner and inner.__module__ == function.__globals__.get("__name__"):
            new = with_globals_replaced(inner, replace, seen)
            new = old if new is inner else new
        if new is not old:
            changes[name] = new
    cells = function.__closure__ or ()
    new_cells = [_cell_like(cell, function, replace, seen) for cell in cells]
    if not changes and all(new is old for new, old in zip(new_cells, cells, strict=True)):
        return function
    return _copy_of(function, changes, tuple(new_cells))


def _cell_like(cell: CellType, wrapper: Any, replace: Replace, seen: tuple[Any, ...]) -> CellType:
    inner = getattr(wrapper, "__wrapped__", None)
    if inner is None or cell == CellType() or cell.cell_contents is not inner:
        return cell
    new = with_globals_replaced(inner, replace, seen)
    return cell if new is inner else CellType(new)


def _copy_of(
    function: FunctionType, changes: Mapping[str, Any], cells: tuple[CellType, ...]
) -> Any:
    scope = function.__globals__
    if changes:  # Given the name, Dynamo would read the globals from the module.
        scope = {name: x for name, x in scope.items() if name != "__name__"} | dict(changes)
    copy = FunctionType(function.__code__, scope, function.__name__, function.__defaults__, cells)
    copy.__kwdefaults__, copy.__module__ = function.__kwdefaults__, function.__module__
    return copy
