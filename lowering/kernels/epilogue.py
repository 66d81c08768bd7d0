"""Epilogues: the pointwise work that a kernel does on its results, before it stores them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache

import torch
from torch import Tensor

from fusedk.lowering.expression.ir import IDENTITY, Expression, Term, inputs
from fusedk.lowering.expression.tracing import example_of, trace
from fusedk.lowering.ops.gates import activated


@dataclass(frozen=True, eq=False)
class Kept:
    """An intermediate value of an epilogue, which is stored as well as its result."""

    expression: Expression
    tensor: Tensor


@dataclass(frozen=True, eq=False)
class Epilogue:
    """`expression(x, *inputs)`, where `x` is what the kernel has computed, rounded to `rounding`.

    Each tensor has an element for each of the result's. Whoever holds it says how they line up.
    """

    expression: Expression = IDENTITY
    inputs: Sequence[Tensor] = ()
    rounding: torch.dtype = torch.float32
    kept: Kept | None = None

    @staticmethod
    def adding(addend: Tensor | None, dtype: torch.dtype) -> "Epilogue":
        """The epilogue that adds to a result of `dtype`. Another dtype is added before rounding."""
        if addend is None:
            return NO_EPILOGUE
        total = Expression.building(lambda x, y: replace(x + y, dtype=dtype), 2)
        return Epilogue(total, [addend], dtype if addend.dtype == dtype else torch.float32)

    @property
    def is_empty(self) -> bool:
        return self.expression.is_identity and self.rounding == torch.float32 and not self.kept

    def then(self, later: "Epilogue") -> "Epilogue":
        """Append `later`, whose `rounding` is that of this result. Only one may have a `kept`."""
        x, *others = inputs(1 + len(self.inputs) + len(later.inputs))
        own, theirs = others[: len(self.inputs)], others[len(self.inputs) :]
        rounding = later.rounding if self.is_empty else self.rounding
        middle = self.expression(x, *own)
        middle = middle if self.is_empty else middle.rounded_to(later.rounding)

        def whole(result: Term) -> Expression:
            return Expression.of(result, 1 + len(others))

        kept = None
        if self.kept:
            kept = Kept(whole(self.kept.expression(x, *own)), self.kept.tensor)
        elif later.kept:
            kept = Kept(whole(later.kept.expression(middle, *theirs)), later.kept.tensor)
        expression = whole(later.expression(middle, *theirs))
        return Epilogue(expression, [*self.inputs, *later.inputs], rounding, kept)

    def viewed(self, view: Callable[[Tensor], Tensor]) -> "Epilogue":
        kept = self.kept and replace(self.kept, tensor=view(self.kept.tensor))
        return replace(self, inputs=list(map(view, self.inputs)), kept=kept)

    @property
    def tensors(self) -> list[Tensor]:
        return [*self.inputs, *([self.kept.tensor] if self.kept else [])]


NO_EPILOGUE = Epilogue()


@cache
def activation_of(
    name: str | None,
    dtype: torch.dtype,
    gated: bool = False,
    limit: float | None = None,
    up_offset: float = 0.0,
) -> Expression:
    """Trace an op's activation, of one accumulator or a gated pair, for a result of `dtype`."""

    def function(first: Tensor, up: Tensor | None = None) -> Tensor:
        if up is None:
            return activated(first, None, name, None, 0)
        return activated(up, None, name, limit, up_offset, separate_gate=first)

    expression, _ = trace(function, [example_of(torch.float32) for _ in range(1 + gated)])
    return expression.roughly() if dtype.itemsize == 2 else expression
