"""Repeating a compiled call without Dynamo's guards, which can take as long as a model's step."""

import inspect
from collections.abc import Callable
from types import CodeType, FunctionType
from typing import Any

from fusedk.lowering.torch_internals import is_one_graph_with_one_result, traced_code


class Repeated:
    """A compiled function, for calls between which nothing changes but the values in tensors.

    The function may itself write Python objects. If two calls in a row take one graph, and that
    gives only the result, then it writes the same constants each time, and its guards stay true.
    """

    def __init__(self, compiled: Any) -> None:
        self._compiled = compiled
        self._run: Callable[..., Any] = compiled
        self._codes: list[CodeType | None] = []

    def __call__(self, *args: Any) -> Any:
        if self._run is self._compiled and len(self._codes) < 3:  # The first call may trace it.
            arguments = inspect.signature(self._compiled).bind(*args).arguments
            code = traced_code(self._compiled, arguments)
            if (
                code
                and self._codes
                and code is self._codes[-1]
                and is_one_graph_with_one_result(code)
            ):
                self._run = FunctionType(code, inspect.unwrap(self._compiled).__globals__)
            self._codes.append(code)
        return self._run(*args)
