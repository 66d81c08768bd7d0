"""Activations that are written out become the stock op."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from fusedk.lowering.graph.nodes import aten
from fusedk.patterns.language import Pattern, argument, call, one_of, tensor
from fusedk.patterns.matcher import rule
from fusedk.patterns.spellings import product, require_floats, sigmoid, square

x = tensor("x")
_ROOT_2_OVER_PI, _CUBIC = math.sqrt(2 / math.pi), 0.044715


def _half_of_product(a: Pattern, b: Pattern) -> Pattern:
    return product(a, b, 0.5) | (a * b) / 2 | (a / 2) * b | a * (b / 2)


_cubic = one_of(x**3 * _CUBIC, product(x, x, _CUBIC) * x, square(x) * x * _CUBIC)
_tanh_argument = (x + _cubic) * _ROOT_2_OVER_PI | product(
    x, product(x, x, _CUBIC) + 1, _ROOT_2_OVER_PI
)


@rule(_half_of_product(call(aten.tanh.default, _tanh_argument) + 1, x))
def spell_tanh_gelu(x: Tensor, result: Tensor) -> Tensor:
    """On a GPU, autocast takes the cube in float32, and so the rest."""
    require_floats(x)
    return F.gelu(x.float() if result.dtype == torch.float32 else x, approximate="tanh")


@rule(_half_of_product(call(aten.erf.default, x / math.sqrt(2) | x * math.sqrt(0.5)) + 1, x))
def spell_gelu(x: Tensor) -> Tensor:
    require_floats(x)
    return F.gelu(x)


@rule(sigmoid(x) * x | x / (call(aten.exp.default, -x) + 1))
def spell_silu(x: Tensor) -> Tensor:
    require_floats(x)
    return F.silu(x)


@rule(sigmoid(x) * (x * tensor("other")) | (sigmoid(x) * tensor("other")) * x)
def spell_gated_silu(x: Tensor, other: Tensor) -> Tensor:
    require_floats(x)
    return F.silu(x) * other


@rule(call(aten.glu.default, x, argument("axis")))
def spell_glu(x: Tensor, axis: int) -> Tensor:
    require_floats(x)
    half = x.shape[axis] // 2
    return x.narrow(axis, 0, half) * x.narrow(axis, half, half).sigmoid()


RECOGNISE = (spell_tanh_gelu, spell_gelu, spell_silu, spell_gated_silu, spell_glu)
