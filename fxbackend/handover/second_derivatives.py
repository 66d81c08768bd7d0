"""A compiled backward pass has no derivative, and asking for one must be an error.

AOTAutograd raises it only if that pass reads a tensor that needs a gradient. Otherwise it takes
the first derivative for a constant, and a gradient penalty silently does nothing.
"""

from collections.abc import Callable, Iterator
from typing import Any, NoReturn

import torch
from torch import Tensor, fx

from fusedk.lowering.graph.nodes import tensors_in, value_of

Gradients = tuple[Tensor | None, ...]


def refusing_second_derivatives(
    compiled: Callable[..., Any], module: fx.GraphModule
) -> Callable[..., Any]:
    results = value_of(module.graph.output_node().args[0])
    places = [i for i, x in enumerate(results) if any(y.requires_grad for y in tensors_in(x))]
    return _Refusing(compiled, places) if places else compiled


class _Refusing:
    def __init__(self, compiled: Callable[..., Any], places: list[int]) -> None:
        self._compiled, self._places, self._is_tied = compiled, places, False

    def __call__(self, *args: Any) -> Any:
        outputs = self._compiled(*args)
        for output in () if self._is_tied else (outputs[place] for place in self._places):
            node = (output if output._base is None else output._base).grad_fn
            if type(node).__name__ == "CompiledFunctionBackward":  # An output may be an input.
                _tie_to_leaves(node._forward_cls)
                self._is_tied = True
                break
        return outputs

    def __reduce__(self) -> tuple[Any, ...]:
        """A loaded graph has a new class for its backward pass, which is not tied yet."""
        return _Refusing, (self._compiled, self._places)


def _tie_to_leaves(function: Any) -> None:
    """Under `create_graph`, make the gradients depend on all that is learned.

    The class serves one graph alone. A hook on each call's node would slow a short step.
    """
    plain = function.backward

    def backward(ctx: Any, *incoming: Any) -> Gradients:
        gradients: Gradients = plain(ctx, *incoming)
        if not torch.is_grad_enabled():
            return gradients
        leaves = list(_leaves_behind(ctx))
        return tuple(x if x is None else _Refusal.apply(x, *leaves) for x in gradients)  # type: ignore[no-untyped-call]

    function.backward = staticmethod(backward)


def _leaves_behind(first: Any) -> Iterator[Tensor]:
    pending, seen = [first], {first, None}
    for node in pending:
        if hasattr(node, "variable"):
            yield node.variable
        pending += (new := {earlier for earlier, _ in node.next_functions} - seen)
        seen |= new


class _Refusal(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gradient: Tensor, *leaves: Tensor) -> Tensor:
        return gradient.clone()

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> NoReturn:
        raise RuntimeError(
            "a compiled graph has no double backward: call it outside torch.compile, or with"
            " fusedk's option remainder='aten'"
        )
