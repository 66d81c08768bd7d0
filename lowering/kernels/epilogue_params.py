"""Describing epilogues to kernels: the headers of portable/expression/."""

import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from fusedk.lowering.checks import FLOATS
from fusedk.lowering.codegen.source import Constant, Function, Template
from fusedk.lowering.expression.cpp import as_cpp, as_cpp_on_pairs, works_on_pairs
from fusedk.lowering.expression.derivative import gradient
from fusedk.lowering.expression.ir import IDENTITY, Expression, inputs
from fusedk.lowering.kernels.epilogue import Epilogue
from fusedk.lowering.kernels.layouts import is_vectorised
from fusedk.lowering.kernels.records import supported
from fusedk.lowering.runtime.platform import Unsupported

MOST_INPUTS = 8
_MATRIX_STRIDES = ("outer_stride", "inner_stride", "sequence_rows", "sequence_stride")


def activation_constants(
    activation: Expression, stored: torch.dtype | None = None
) -> dict[str, Constant]:
    return {"activation_of": as_cpp(activation, "float a, float b", ("a", "b"), stored)}


def gradient_constants(activation: Expression) -> dict[str, Constant]:
    of_pair = replace(activation, arity=2)
    parameters, names = "float a, float b, float incoming", ("a", "b", "incoming")
    return {
        f"gradient_of_{name}": as_cpp(gradient(of_pair, index), parameters, names)
        for index, name in enumerate(("first", "second"))
    }


def _names(expression: Expression) -> tuple[str, ...]:
    return ("x", *(f"inputs[{index}]" for index in range(expression.arity - 1)))


@lru_cache(1024)
def function_of(expression: Expression, rounding: torch.dtype, stored: torch.dtype) -> Function:
    """Write the expression as a C++ function of `inputs` and of `x`, which it rounds first."""
    x, *others = inputs(expression.arity)
    whole = Expression.of(expression(x.rounded_to(rounding), *others), expression.arity)
    return as_cpp(whole, "float x, const float* inputs", _names(expression), stored)


def epilogue_constants(epilogue: Epilogue, stored: torch.dtype) -> dict[str, Constant]:
    kept = epilogue.kept
    dtype = kept.tensor.dtype if kept else stored
    return {
        "epilogue_of": function_of(epilogue.expression, epilogue.rounding, stored),
        "KEEPS": kept is not None,
        "Kept": dtype,
        "kept_of": function_of(kept.expression if kept else IDENTITY, epilogue.rounding, dtype),
    }


def pair_constants(epilogue: Epilogue, dtype: torch.dtype, vector: int) -> dict[str, Constant]:
    """The constants for an epilogue in packed 16-bit instructions, which add and multiply."""
    packed = all(x.dtype == dtype and is_packed(x, vector) for x in epilogue.inputs)
    suits = packed and works_on_pairs(epilogue.expression, dtype)
    expression = epilogue.expression if suits else IDENTITY
    function = as_cpp_on_pairs(expression, "u32 x, const u32* inputs", _names(expression), dtype)
    return {"ON_PAIRS": suits, "epilogue_of_pairs": function}


def is_packed(x: Tensor, vector: int) -> bool:
    """Whether a kernel can load `vector` elements of an input as whole 32-bit words."""
    in_words = x.dtype in FLOATS or (x.dtype == torch.bool and vector % 4 == 0)
    return vector > 1 and in_words and is_vectorised(x, vector)


def _varies(x: Tensor, axes: slice) -> bool:
    return any(n > 1 and stride for n, stride in zip(x.shape[axes], x.stride()[axes], strict=True))


def input_list(
    tensors: Sequence[Tensor], vector: int, in_sequences: Sequence[bool] = ()
) -> Template:
    """The `InputList` of portable/common.h, for a kernel that loads so many columns at a time."""
    supported(len(tensors) <= MOST_INPUTS, f"the expression reads over {MOST_INPUTS} other tensors")

    def kind(x: Tensor, has_sequences: bool) -> Template:
        row_axes = 2 if has_sequences else int(_varies(x, slice(-1)))
        return Template(
            "Input", (x.dtype, row_axes, _varies(x, slice(-1, None)), is_packed(x, vector))
        )

    flags = in_sequences or [False] * len(tensors)
    return Template("InputList", tuple(map(kind, tensors, flags)))


def as_sequences(x: Tensor, columns: int) -> Tensor:
    """View `x` as [sequence, row, column], with as few sequences as its strides allow."""
    for axes in range(max(x.ndim, 1)):
        with suppress(RuntimeError, ValueError):
            return x.view(math.prod(x.shape[:axes]), -1, columns)
    raise Unsupported("an input varies along more than the batch, the row and the column")


def matrix_epilogue(
    epilogue: Epilogue, stored: torch.dtype, vector: int
) -> tuple[dict[str, Constant], dict[str, Any]]:
    """The constants and the `EpilogueTensors` of portable/expression/epilogue.h.

    Tensors are [outer batch, inner batch, sequence, row, column].
    """
    kept = epilogue.kept.tensor if epilogue.kept else None
    if kept is not None:
        plain = not _varies(kept, slice(3)) and (kept.stride(4) == 1 or kept.shape[4] == 1)
        supported(plain, "a value that is stored on the way is not a plain matrix")
    listed = input_list(epilogue.inputs, vector, [x.shape[2] > 1 for x in epilogue.inputs])
    params = {
        "inputs": list(map(_input_matrix, epilogue.inputs)) or [_input_matrix(None)],
        "kept": kept,
        "kept_stride": 0 if kept is None else kept.stride(3),
    }
    return {"Inputs": listed, **epilogue_constants(epilogue, stored)}, params


def _input_matrix(x: Tensor | None) -> dict[str, Any]:
    outer, inner, sequence, row, step = (0,) * 5 if x is None else x.stride()
    rows = 1 if x is None else x.shape[3]
    strides = zip(_MATRIX_STRIDES, (outer, inner, rows, sequence - rows * row), strict=True)
    return {"data": x, **dict(strides), "row_stride": row, "step": step}
