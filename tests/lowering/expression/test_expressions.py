"""An expression means the same in PyTorch, in C++ and as text, and so does its derivative."""

import math

import pytest
import torch
import torch.nn.functional as F

from fusedk.lowering import ops
from fusedk.lowering.checks import ArgumentError
from fusedk.lowering.expression.derivative import gradient
from fusedk.lowering.expression.ir import Expression
from fusedk.lowering.expression.pytorch import evaluate
from fusedk.lowering.expression.text import as_text
from fusedk.lowering.expression.tracing import example_of, trace
from support.expressions import BINARY, UNARY, random_function
from support.tensors import BF16, F16, F32

EDGES = [0.0, -0.0, 1.0, -1.0, 0.5, 3.0, -3.0, 1e-20, 30.0, -89.0, math.inf, -math.inf, math.nan]
EXACT_AT_THE_EDGES = [
    *(torch.abs, torch.ceil, torch.trunc, torch.round, torch.sign, torch.relu, torch.reciprocal),
    *(torch.sinh, torch.cosh, torch.tan, torch.atan, torch.asin, torch.acos, torch.exp2),
    *(torch.log1p, torch.expm1, torch.log10, torch.sqrt, F.softplus, F.logsigmoid, F.hardsigmoid),
    *(lambda x, exponent=exponent: x**exponent for exponent in (0, 2, 3, -1, -2, 0.5, -0.5, 1.5)),
    *(torch.asinh, torch.atanh, lambda x: x.erfc() + 0.1, lambda x: x.hypot(x * 3)),
    *(lambda x, by=by: x // by for by in (0.1, -2, 0)),
    *(lambda x: x % -0.75, lambda x: x.fmod(0.75), lambda x: x.div(-2, rounding_mode="trunc")),
    lambda x: x.log().fmax(x),
    lambda x: x.clamp(min=0.25),
    lambda x: x.clamp(-x, x * 0 + 2),
    lambda x: x.nan_to_num(7),
    lambda x: (x.isinf() | (x < 0) ^ x.isnan()).float(),
]


def traced(function, *dtypes):
    return trace(function, list(map(example_of, dtypes)))[0]


def on_a_kernel(expression, tensors, launches):
    launches.clear()
    result = ops.map_expression(expression.serialised(), list(tensors), F32, [0])
    assert [launch.entry for launch in launches] == ["map_expression"]
    return result


@pytest.mark.parametrize("function", EXACT_AT_THE_EDGES)
def test_infinities_zeros_and_nan_come_out_as_in_eager(function):
    x = torch.tensor(EDGES)
    got = evaluate(traced(function, F32), [x]).expand(x.shape)
    torch.testing.assert_close(got, function(x), equal_nan=True, atol=1e-30, rtol=2e-5)


def test_the_kernels_functions_agree_at_the_edges(launches):
    def function(x, choice):
        results = (torch.where(choice == i, f(x), 0) for i, f in enumerate(EXACT_AT_THE_EDGES))
        return sum(results)

    pairs = torch.cartesian_prod(torch.tensor(EDGES), torch.arange(len(EXACT_AT_THE_EDGES)).float())
    got = on_a_kernel(traced(function, F32, F32), pairs.T.contiguous(), launches)
    torch.testing.assert_close(got, function(*pairs.T), equal_nan=True, atol=1e-30, rtol=2e-5)


@pytest.mark.parametrize("function", [*(lambda x, y, f=f: f(x) + y for f in UNARY), *BINARY])
def test_each_derivative_is_autograds(function):
    x, y, incoming = torch.randn(3, 200)
    wide = [tensor.double().requires_grad_() for tensor in (x, y)]
    wanted = torch.autograd.grad(function(*wide), wide, incoming.double())
    for index, truth in enumerate(wanted):
        got = evaluate(gradient(traced(function, F32, F32), index), [x, y, incoming])
        torch.testing.assert_close(got.double(), truth, atol=1e-5, rtol=1e-4)


def test_random_expressions_and_their_gradients_on_a_kernel(launches, expression_seed):
    function = random_function(expression_seed, 3)
    *tensors, incoming = torch.randn(4, 300)
    wide = [x.double().requires_grad_() for x in tensors]
    truths = function(*wide), *torch.autograd.grad(function(*wide), wide, incoming.double())
    expression = traced(function, F32, F32, F32)
    index = expression_seed % 3
    got = on_a_kernel(expression, tensors, launches)
    torch.testing.assert_close(got.double(), truths[0], atol=1e-5, rtol=1e-4)
    got = on_a_kernel(gradient(expression, index), [*tensors, incoming], launches)
    torch.testing.assert_close(got.double(), truths[1 + index], atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize("dtype", [F16, BF16])
def test_each_op_rounds_as_eager_does(dtype):
    def function(x, y):
        return ((x * 0.375 + 100) - 100 + y).float() * 6e4 + (x > 0.1) + (y * 6e4).half()

    x, y = torch.randn(2, 500).to(dtype)
    x[0] = 0.1  # It equals the rounded number that it is compared with.
    got = evaluate(traced(function, dtype, dtype), [x, y])
    torch.testing.assert_close(got, function(x, y), atol=0, rtol=0)


def test_text_survives_serialising_and_names_what_is_used_twice():
    def function(x, y):
        h = (x - (y - 1)) * -y
        return torch.where(h > 0, h, F.silu(h) / (x * 2)) * -0.0

    expression = traced(function, BF16, BF16)
    assert Expression.parse(expression.serialised()) == expression
    assert as_text(traced(function, F32, F32), ["x", "y"]) == (
        "t1 = (x - (y - 1)) * (-y); where(0 < t1, t1, silu(t1) / (x * 2)) * -0"
    )


def test_an_expression_splits_where_its_leading_inputs_have_met():
    inner, outer, dtype = traced(
        lambda a, b, c: (a.tanh() * b).float() * 2 + c, F16, F16, F32
    ).split(2)
    assert (as_text(inner, "ab"), as_text(outer, "xc"), dtype) == ("tanh(a) * b", "x * 2 + c", F16)
    assert traced(lambda a, b, c: (a + c) * b, F16, F16, F16).split(2) is None


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: x.cumsum(0), "calls cumsum"),
        (lambda x: x.mul_(2), "calls mul_"),
        (lambda x: x.double(), "is float64"),
        (lambda x: x.long() % 2, "is int64"),
        (lambda x: x.round(decimals=2), "with `decimals`"),
        (torch.rand_like, "calls rand_like"),
    ],
)
def test_what_is_not_pointwise_on_floats_is_refused(function, message):
    with pytest.raises(ArgumentError, match=message):
        traced(function, F32)
