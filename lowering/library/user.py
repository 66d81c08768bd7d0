"""Ops defined outside fusedk. Their kernels are Python callables, which plans cannot see into."""

from collections.abc import Callable
from functools import lru_cache, wraps
from itertools import count
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from fusedk.lowering.checks import expect, expect_choice
from fusedk.lowering.ops.definition import Arguments, Op, P, R
from fusedk.lowering.ops.policy import Policy
from fusedk.lowering.runtime.targets import PLATFORMS, platform_of
from fusedk.lowering.shapes import with_strides
from fusedk.lowering.torch_internals import tree_leaves, tree_map_only

Kernel = TypeVar("Kernel", bound=Callable[..., Tensor | None])
_SIGNATURES_KEPT = 256
_serial_numbers = count()


class UserOp(Op[P, R]):
    """An op whose result has the shape, dtype and strides that its reference gives."""

    def __init__(self, reference: Callable[P, R]) -> None:
        @wraps(reference)
        def numbered(*args: P.args, **kwargs: P.kwargs) -> R:
            return reference(*args, **kwargs)

        # Torch defines a name once. A notebook's cell may run twice, or take a name of ours.
        numbered.__name__ = f"user{next(_serial_numbers)}_{reference.__name__}"
        super().__init__(numbered, self._empty_result, writes=())
        self.external = self._define_opaque("external", self._run_ours)
        self.name = reference.__name__
        self.kernels: dict[str, Callable[..., Tensor | None]] = {}
        # Running the reference on shapes takes a millisecond, far too long for every call.
        self._shape_of_result = lru_cache(_SIGNATURES_KEPT)(self._shape_anew)

    def kernel(self, platform: str) -> Callable[[Kernel], Kernel]:
        """Run the op with this function there. It returns None for a call that it cannot do."""
        expect_choice("platform", platform, PLATFORMS)

        def register(kernel: Kernel) -> Kernel:
            self.kernels[platform] = kernel
            return kernel

        return register

    def _empty_result(self, **arguments: Any) -> Tensor:
        shapes = tree_map_only(
            Tensor, lambda x: x.new_empty_strided(x.shape, x.stride(), device="meta"), arguments
        )
        reference: Callable[..., Any] = self.reference
        return torch.empty_like(reference(**shapes), device=_device_of(arguments))

    def execute(self, arguments: Arguments, policy: Policy) -> Any:
        device = _device_of(arguments)
        kernel = self.kernels.get(platform_of(device))
        if kernel is None or (result := kernel(*arguments.values())) is None:
            return self.fallback(arguments)
        wanted = self._shape_of_result(tuple(map(_signature, arguments.values())))
        expected = _summary(wanted, device)
        given = _summary(result, result.device) if isinstance(result, Tensor) else type(result)
        expect(
            given == expected,
            f"{kernel.__name__} returned {given}, but {self.name}'s reference gives {expected}",
        )
        return with_strides(result, wanted)

    def _shape_anew(self, signatures: tuple[Any, ...]) -> Tensor:
        return self._empty_result(**self.bind(*map(_stand_in, signatures)))


class _Layout(NamedTuple):
    shape: torch.Size
    strides: tuple[int, ...]
    dtype: torch.dtype


def _signature(argument: Any) -> Any:
    if isinstance(argument, Tensor):
        return _Layout(argument.shape, argument.stride(), argument.dtype)
    return tuple(map(_signature, argument)) if isinstance(argument, list) else argument


def _stand_in(signature: Any) -> Any:
    if isinstance(signature, _Layout):
        return torch.empty_strided(*signature[:2], dtype=signature.dtype, device="meta")
    return list(map(_stand_in, signature)) if isinstance(signature, tuple) else signature


def _device_of(arguments: Arguments) -> torch.device:
    return next(x.device for x in tree_leaves(list(arguments.values())) if isinstance(x, Tensor))


def _summary(x: Tensor, device: torch.device) -> str:
    return f"{x.dtype} {list(x.shape)} on {device}"


def uncached(overload: Callable[..., Any]) -> Callable[..., Any]:
    """The op as a plain function, which keeps its graph out of AOTAutograd's cache.

    That cache's key cannot cover a user's reference, so it would serve an old gradient. Inductor's
    own cache comes after tracing, and still applies.
    """

    def user_op(*args: Any, **kwargs: Any) -> Any:
        return overload(*args, **kwargs)

    return user_op
