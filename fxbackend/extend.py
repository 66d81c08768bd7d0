"""Adding patterns, ops and kernels from outside fusedk. docs/extending.md is the manual."""

import inspect
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

from torch import Tensor

from fusedk.lowering.checks import expect
from fusedk.lowering.library.user import UserOp
from fusedk.patterns.language import Pattern, call, number, tensor
from fusedk.patterns.matcher import Rule, require
from fusedk.registry import USER_RULES

__all__ = ["call", "number", "op", "require", "rule", "tensor"]

_P = ParamSpec("_P")
_Build = TypeVar("_Build", bound=Callable[..., Any])


def op(reference: Callable[_P, Tensor]) -> UserOp[_P, Tensor]:
    """Define an op by an annotated function in plain PyTorch that returns one new tensor."""
    signature = inspect.signature(reference, eval_str=True)
    name = reference.__name__
    expect(name.isidentifier(), f"an op needs a function with a name, not {name}")
    expect(signature.return_annotation is Tensor, f"{name} must be annotated to return a Tensor")
    expect(
        all(p.kind is p.POSITIONAL_OR_KEYWORD for p in signature.parameters.values()),
        f"{name} must have ordinary parameters only, with no `*` or `/`",
    )
    return UserOp(reference)


def rule(pattern: Pattern, name: str) -> Callable[[_Build], _Build]:
    """Replace each match with what the function returns, and count it in reports as `name`.

    The function is given example values of the pattern's captures, by their names.
    """
    expect(
        isinstance(pattern, Pattern) and pattern.roots,
        "a rule's pattern must end in an operation, such as `a * b` or `call(...)`",
    )
    expect(
        name.isidentifier() and name != "all",
        f"a pattern's name must be an identifier other than 'all', not {name!r}",
    )

    def register(build: _Build) -> _Build:
        USER_RULES[f"{name} {build.__module__}.{build.__qualname__}"] = Rule(pattern, build, name)
        return build

    return register
