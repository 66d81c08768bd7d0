"""Describing a problem's tensors to portable/templates/operands.h."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from fusedk.lowering.checks import FLOATS
from fusedk.lowering.codegen.source import Constant, Function, Template
from fusedk.lowering.expression.cpp import as_cpp
from fusedk.lowering.expression.ir import Expression
from fusedk.lowering.kernels.layouts import as_rows
from fusedk.lowering.shapes import ceil_div


def template_function(expression: Expression, names: Sequence[str] = ()) -> Function:
    """The expression in C++. `names` picks among `tensors[i]`, `numbers[i]` and `product`."""
    names = names or [f"tensors[{index}]" for index in range(expression.arity)]
    return as_cpp(
        expression, "const float* tensors, const float* numbers, float product", (*names,)
    )


@dataclass(frozen=True)
class TemplateProblem:
    """An expression of inputs that all have one shape, and where its result goes."""

    expression: Function
    inputs: Sequence[Tensor]
    numbers: Sequence[float]
    result: Tensor

    @property
    def tensors(self) -> list[Tensor]:
        return [*self.inputs, self.result]


@dataclass(frozen=True)
class Axes:
    """Some axes of a problem, outermost first, with the strides of each of its tensors."""

    sizes: Sequence[int]
    strides: Sequence[Sequence[int]]

    @staticmethod
    def of(tensors: Sequence[Tensor], dims: Sequence[int], leader: Tensor) -> "Axes":
        """These axes in `leader`'s order in memory, merged where all tensors allow it."""
        sizes = [*(leader.shape[dim] for dim in dims), 1]
        views = {
            str(index): x.as_strided(sizes, [*(x.stride(dim) for dim in dims), 0])
            for index, x in enumerate([leader, *tensors])
        }
        _, params = as_rows(**views)
        return Axes(params["shape"]["sizes"], [params[name]["strides"] for name in views][1:])

    @property
    def count(self) -> int:
        return math.prod(self.sizes)

    def split(self) -> tuple["Axes", "Axes"]:
        """The innermost axis, and the others."""
        inner = Axes(self.sizes[-1:], [strides[-1:] for strides in self.strides])
        return inner, Axes(self.sizes[:-1] or [1], [s[:-1] or [0] for s in self.strides])

    def usable(self, vector: int) -> int:
        """The vector width, or 1 if the innermost axis is not whole vectors."""
        return vector if self.sizes[-1] % vector == 0 else 1

    def in_vectors(self, vector: int) -> "Axes":
        strides = [[*strides[:-1], strides[-1] * vector] for strides in self.strides]
        return Axes([*self.sizes[:-1], self.sizes[-1] // vector], strides)

    def taken_strides(self, tensor: int) -> list[int]:
        return [s for s, size in zip(self.strides[tensor], self.sizes, strict=True) if size > 1]


def packs(vector: int, step: int, starts: Iterable[int]) -> bool:
    """Whether one instruction can move a vector, given its offset and strides in `starts`."""
    return vector != 3 and step == 1 and math.gcd(*starts) % vector == 0


def describe_operands(
    problem: TemplateProblem,
    xs: Axes,
    ys: Axes,
    vector: int,
    along_y: bool = False,
    piece_stride: int = 0,
) -> tuple[dict[str, Constant], dict[str, Any]]:
    """The header's constants, and its `Operands`. `vector` must be usable."""
    steps = [strides[-1] for strides in (ys if along_y else xs).strides]
    xs, ys = (xs, ys.in_vectors(vector)) if along_y else (xs.in_vectors(vector), ys)
    packed, operands = [], []
    for i, (x, step) in enumerate(zip(problem.tensors, steps, strict=True)):
        starts = [int(x.storage_offset()), *xs.taken_strides(i), *ys.taken_strides(i)]
        packed.append(packs(vector, step, starts))
        strides = {"x_strides": xs.strides[i], "y_strides": ys.strides[i]}
        operands.append({"data": x, **strides, "step": step})
    kinds = (
        Template("Input", (x.dtype, 1, step != 0, packs_it and x.dtype in FLOATS))
        for x, step, packs_it in zip(problem.inputs, steps, packed, strict=False)
    )
    constants: dict[str, Constant] = {
        "X_RANK": len(xs.sizes),
        "Y_RANK": len(ys.sizes),
        "VECTOR": vector,
        "Inputs": Template("InputList", tuple(kinds)),
        "NUMBERS": len(problem.numbers),
        "Result": problem.result.dtype,
        "PACKED_RESULT": packed[-1] and piece_stride % vector == 0,
        "STREAMED_INPUTS": 0,
        "expression": problem.expression,
    }
    return constants, {
        "xs": {"count": xs.count, "sizes": list(map(_divisor, xs.sizes))},
        "ys": {"count": ys.count, "sizes": list(map(_divisor, ys.sizes))},
        "inputs": operands[:-1] or [operands[-1] | {"data": None}],
        "numbers": list(problem.numbers) or [0.0],
        "result": operands[-1],
        "piece_stride": piece_stride,
    }


def _divisor(value: int) -> dict[str, int]:
    """The multiplier and shift that divide by `value`, exactly for dividends under 2**31."""
    shift = 31 + (value - 1).bit_length()
    return {"value": value, "multiplier": ceil_div(2**shift, value), "shift": shift}
