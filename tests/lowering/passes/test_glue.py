"""Small work that follows no core, between two launch lists, and einsums with a vector."""

import math

import pytest
import torch
import torch.nn.functional as F

import fusedk
from fusedk.lowering import ops
from fusedk.lowering.expression.ir import Expression
from support.tensors import BF16, F16, F32

MAP, REDUCE = "map_expression", "reduce_expression"


@pytest.fixture
def run(lists):
    """Gives the kernels of each list, but for the layers'."""

    def run(model, *inputs, **options):
        ran = lists(model, *inputs, strictly=True, **options)
        return [[name for name in each if name not in ("few_rows", "rotary")] for each in ran]

    return run


def between(work):
    """The work follows a rotation, which takes no epilogue. It and the layers change nothing."""

    def model(x, weight, *others):
        unturned = ops.rotary(F.linear(x, weight), torch.ones(8), torch.zeros(8))
        middle = work(unturned, *others)
        return F.linear(middle, weight.to(middle.dtype)), middle

    return model


def inputs(dtype=F32, rows=(2, 3)):
    return torch.randn(*rows, 16, dtype=dtype), torch.eye(16, dtype=dtype)


def centred(x, y):
    return (x - x.mean(-1, keepdim=True)) / x.abs().amax((0, -1), keepdim=True) * y


@pytest.mark.parametrize(
    ("work", "dtype", "kernels"),
    [
        (lambda x, y: torch.where(x > y, x.clamp(max=0.5), torch.expm1(x) * y), F32, [MAP]),
        (lambda x, y: (x * 0.3 + 100) - 100 + y, BF16, [MAP]),  # Each step rounds.
        (lambda x, y: (x.float() * 6e4).half().clamp(-2, 2) * y.float(), F16, [MAP]),
        # A tensor with no axes does not promote, so the next layer's weight is cast.
        (lambda x, y: x.bfloat16() * y[0], F32, [MAP, "cast_tensors"]),
        (lambda x, y: ((x.log() ** 0.5).relu().maximum(y) > 0.5) * x, F32, [MAP]),
        (lambda x, y: x.masked_fill(x > 3, -math.inf).add_(y, alpha=2).square(), F32, [MAP]),
        (lambda x, y: (x.transpose(0, 1) * y).transpose(0, 1) + 1, F32, [MAP, MAP]),
        (lambda x, y: x * x.view(2, 3, 4, 4).mT.reshape(2, 3, 16).relu(), F32, [MAP, MAP]),
        (lambda x, y: (x * y).sum(1), BF16, [REDUCE]),
        (lambda x, y: x.masked_fill(y > 0, 1), F32, [MAP]),  # The mask is made before the list.
        (centred, F32, [REDUCE, REDUCE, MAP]),
    ],
)
def test_work_between_two_layers_joins_their_list(run, work, dtype, kernels):
    assert run(between(work), *inputs(dtype), torch.randn(16, dtype=dtype)) == [kernels]


def overwritten(x, y):
    product = x * y
    y.neg_().neg_()
    return product + 1


@pytest.mark.parametrize(
    "work",
    [
        lambda x, y: (x * y).cumsum(-1),
        lambda x, y: (x.double() * 3).float(),
        lambda x, y: x.copysign(y),
        lambda x, y: (x[..., None] * y.repeat(200)).amax(-1),  # Too large.
        lambda x, y: ((((x * 2).mT * 3).mT * 4).mT * 5).mT * 6,  # Too many launches.
        overwritten,
    ],
)
def test_other_work_stays_with_inductor(run, work):
    assert run(between(work), *inputs(), torch.randn(16)) == [[], []]


def test_work_that_joins_no_two_lists_stays_with_inductor(run):
    def model(x, weight):
        return F.linear(x.sin(), weight).sum(-1).cos()

    assert run(model, *inputs()) == [[]]


def test_autocast_keeps_its_dtypes(run):
    x, weight = inputs(BF16)
    with torch.autocast(x.device.type, BF16):
        run(between(lambda x: x.exp() * x.sum(-1, keepdim=True).sin()), x, weight)


def test_the_report_names_the_kernel_and_the_pattern_can_be_disabled(run):
    model, given = between(lambda x: x.sin() * 2), inputs()
    data = fusedk.explain(model, *given).to_dict()
    assert data["sites"][-1]["kernel"] == "portable/map_expression"
    assert data["patterns"]["pointwise"] == {"fused": 1, "native": 1, "missed": 0}
    assert not data["leftovers"]

    data = fusedk.explain_with(options={"disable": "pointwise"})(model, *given).to_dict()
    assert {op["op"] for op in data["leftovers"]} == {"sin", "mul"}
    assert run(model, *given, disable="pointwise") == [[], []]


def test_stock_ops_compute_the_same_expression():
    x, y = torch.randn(3, 5, dtype=BF16), torch.randn(5)
    expression = Expression.building(lambda a, b: a * b, 2).serialised()
    transposed = ops.map_expression.inline(expression, [x, y], F32, [1, 0])
    torch.testing.assert_close(transposed, (x * y).T.contiguous().T, check_stride=True)
    lowest = ops.reduce_expression.inline(expression, [x, y], F32, "amin", [1], True)
    torch.testing.assert_close(lowest, (x * y).amin(1, keepdim=True))


def test_an_einsum_without_a_sum_runs_on_a_template_only_after_an_op(run):
    def model(x, weight, y):
        scaled = torch.einsum("abi,i->abi", F.linear(x, weight), y)
        return torch.einsum("abi,abi->a", scaled, x), torch.einsum("i,j->ij", y, y)

    assert run(model, *inputs(), torch.randn(16)) == [[MAP, REDUCE]]
