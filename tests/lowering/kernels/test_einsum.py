import itertools
import time

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from fusedk import ops
from fusedk.lowering.kernels import table
from fusedk.lowering.kernels.records import Step
from fusedk.lowering.ops.einsum_order import contraction_order, labels_of
from fusedk.lowering.runtime import cuda
from fusedk.lowering.runtime.platform import Unsupported
from support.accuracy import assert_accurate, check

pytestmark = pytest.mark.usefixtures("own")


def operands(equation, dtype=torch.bfloat16, **sizes):
    terms = equation.partition("->")[0].split(",")
    return [torch.randn([sizes[label] for label in term], dtype=dtype) for term in terms]


@pytest.mark.parametrize("equation", ["bhr,hdr->bhd", "bhd,hdr->bhr", "bhr,bhd->hdr"])
def test_products_for_each_head_need_no_copy(launches, tiled, equation):
    check(ops.einsum, launches, [tiled], equation, operands(equation, b=20, h=3, d=16, r=24))


@pytest.mark.parametrize("vendor", [False, True])
def test_a_product_for_each_head_is_stored_with_the_callers_strides(launches, vendor):
    a, b = operands("bhr,hdr", b=20, h=3, d=16, r=24)
    room = a.new_zeros(20, 3, 24)
    ops.einsum_into("bhr,hdr->bhd", a, b, room[..., :16], vendor=vendor)
    assert len(launches) == (0 if vendor else 1)
    assert_accurate(room[..., :16], torch.einsum("bhr,hdr->bhd", a.double(), b.double()))
    assert not room[..., 16:].any()


def test_a_sum_over_two_axes_accumulates_in_place(launches):
    a, b = operands("bmk,bnk", b=40, m=16, n=24, k=72)
    out = torch.randn(16, 24)
    exact = torch.einsum("bmk,bnk->mn", a.double(), b.double()) + out
    ops.einsum_into("bmk,bnk->mn", a, b, out, out)
    assert [launch.entry for launch in launches] == ["gemm", "sum_splits"]
    assert_accurate(out, exact)


@pytest.mark.parametrize("channels", [3, 72])
def test_a_batch_axis_innermost_is_turned_outwards(launches, tiled, channels):
    equation = "ikc,kjc->ijc"
    kernels = ["transpose_tiles", "transpose_tiles", tiled]
    check(ops.einsum, launches, kernels, equation, operands(equation, i=3, j=8, k=72, c=channels))


def test_a_bilinear_form_is_two_products(launches):
    equation = "bi,oij,bj->bo"
    tensors = operands(equation, torch.float32, b=9, i=8, j=16, o=4)
    check(ops.einsum, launches, ["gemm", "reduce_expression"], equation, tensors)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("equation", ["abc,b,cb->ac", "ab,bc,cd->ad", "ab,ab,bc,c->a"])
def test_a_sum_over_an_empty_axis_is_zero(launches, equation, dtype):
    sizes = dict.fromkeys("acd", 24)
    result = ops.einsum(equation, operands(equation, dtype, b=0, **sizes))
    assert launches
    assert result.numel() and not result.any()


def test_a_large_product_that_is_only_reduced_is_left_to_inductor():
    def judge(rows):
        shapes = (rows, 256), (256, 256, 256), (rows, 256)
        tensors = [torch.empty(shape, dtype=torch.bfloat16, device="meta") for shape in shapes]
        arguments = ops.einsum.bind("bi,oij,bj->bo", tensors)
        step = Step(ops.einsum, arguments, ops.einsum.layout(arguments))
        table.plan(step, cuda.describe((9, 0), multiprocessors=132), "auto")

    judge(rows=64)
    with pytest.raises(Unsupported, match="too large for the cache"):
        judge(rows=4096)


@pytest.mark.parametrize(
    ("equation", "kernels"),
    [
        ("k,k->", ["reduce_expression"] * 2),
        ("ik,k->i", ["reduce_expression"]),
        ("bi,bij->jb", ["reduce_expression"]),
        ("bij,bij->bi", ["reduce_expression"]),
        ("ij,j->j", ["reduce_expression"]),
        ("i,j->ji", ["map_expression"]),
        ("ij,ji->ij", ["map_expression"]),
    ],
)
def test_products_with_a_vector_take_no_tile(launches, equation, kernels):
    sizes = {"b": 3, "i": 5, "j": 12, "k": 17004 if equation == "k,k->" else 36}
    check(ops.einsum, launches, kernels, equation, operands(equation, **sizes))


def test_a_vector_with_gaps_is_stored_by_the_tile(launches):
    a, b, room = *operands("ik,k", i=5, k=16), torch.zeros(5, 2)
    ops.einsum_into("ik,k->i", a, b, room[:, 0])
    assert [launch.entry for launch in launches] == ["gemm"]
    assert_accurate(room, torch.stack([a.double() @ b.double(), torch.zeros(5)], 1))


@pytest.mark.parametrize(
    ("equation", "shapes"),
    [
        ("...ij,...jk", [(2, 1, 3, 5), (4, 5, 2)]),
        ("iij,jk->ki", [(3, 3, 5), (5, 2)]),
        ("ij,kl->ik", [(3, 5), (2, 3)]),
        ("i,i->", [(7,), (7,)]),
        ("ii,i->", [(7, 7), (7,)]),
        ("ij,->ji", [(3, 5), ()]),
        ("abcij,cbajk->abcik", [(2, 3, 2, 3, 5), (2, 3, 2, 5, 3)]),
        ("iabc,cbaj->ij", [(3, 2, 3, 5), (5, 3, 2, 3)]),
    ],
)
def test_unusual_equations(launches, equation, shapes):
    tensors = [torch.randn(shape) for shape in shapes]
    got = ops.einsum(equation, tensors)
    assert launches
    assert_accurate(got, torch.einsum(equation, [x.double() for x in tensors]))


@settings(max_examples=40, deadline=None, derandomize=True, suppress_health_check=list(HealthCheck))
@given(data=st.data())
def test_any_equation(launches, data):
    term = st.lists(st.sampled_from("abcde"), max_size=4).map("".join)
    terms = data.draw(st.lists(term, min_size=2, max_size=4))
    labels = data.draw(st.permutations(sorted(set("".join(terms)))))
    equation = ",".join(terms) + "->" + "".join(labels[: data.draw(st.integers(0, len(labels)))])
    tensors = operands(equation, torch.float32, a=3, b=5, c=1, d=3, e=7)
    launches.clear()
    got = ops.einsum(equation, tensors)
    assert launches
    assert_accurate(got, torch.einsum(equation, [x.double() for x in tensors]), slack=10)


def test_the_cheap_end_of_a_chain_goes_first():
    sizes = dict.fromkeys("ijk", 1000)
    assert contraction_order([set("ij"), set("jk"), set("k")], set("i"), sizes) == [(1, 2), (0, 1)]


@pytest.mark.parametrize(("columns", "order"), [(900, [(0, 1), (0, 1)]), (500, [(1, 2), (0, 1)])])
def test_the_written_order_stays_unless_another_is_a_fifth_cheaper(columns, order):
    sizes = dict.fromkeys("ijk", 1000) | {"l": columns}
    assert contraction_order([set("ij"), set("jk"), set("kl")], set("il"), sizes) == order


def test_an_axis_that_one_operand_sums_over_takes_no_step_of_its_own():
    sizes = dict.fromkeys("ijk", 1000) | {"l": 2}
    assert contraction_order([set("ij"), set("jk"), set("kl")], set("i"), sizes) == [(1, 2), (0, 1)]


@pytest.mark.parametrize("count", [6, 8, 9, 50])
def test_a_long_chain_is_ordered_quickly(count):
    labels = list(map(str, range(count)))
    terms = [*map(set, itertools.pairwise(labels)), {labels[-1]}]
    start = time.process_time()
    order = contraction_order(terms, {"0"}, dict.fromkeys(labels, 1000))
    assert time.process_time() - start < 1
    assert order == [(last - 1, last) for last in range(count - 1, 0, -1)]


def test_the_axes_of_an_ellipsis_broadcast_from_the_last():
    (a, b), output, sizes = labels_of("...ij, ...jK", [(2, 1, 3, 5), (4, 5, 6)])
    assert a[1] == b[0] and output == [*a[:2], "K", "i"]
    assert [sizes[label] for label in output] == [2, 4, 6, 3]


def test_three_operands_keep_their_sizes_symbolic():
    graphs = []

    def backend(module, inputs):
        graphs.append(module)
        return module

    chain = torch.compile(lambda *x: ops.einsum("ij,jk,k->i", [*x]), backend=backend, dynamic=True)
    for rows in (5, 7):
        chain(*operands("ij,jk,k", torch.float32, i=rows, j=16, k=24))
    assert len(graphs) == 1


def test_three_operands_that_do_not_fit_are_refused():
    with pytest.raises(ValueError, match="does not fit the operands"):
        ops.einsum("ij,jk,k->i", [torch.ones(2, 3), torch.ones(4, 5), torch.ones(5)])
