"""What is around a pattern: modes, hooks, bodies, aliases, and calls that are not understood."""

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

from fusedk.lowering.graph.nodes import value_of
from fusedk.lowering.ops.definition import OPS
from fusedk.patterns import rewrite
from support.formulas import affine, attention, rmsnorm
from support.tables import each
from support.tensors import BF16, F64


def factor(x):
    return (x.pow(2).mean(-1, keepdim=True) + 0.1).rsqrt()


def test_no_match_spans_a_switch_of_grad_mode(t):
    def f(x):
        with torch.no_grad():
            scale = factor(x)
        return x * scale

    t.run(f, t.randn(4, 8, grad=True))
    assert t.fused == {}
    assert t.missed == ["_set_grad_enabled may change grad mode or other state between its steps"]


def test_autocast_inside_the_graph(t):
    def f(x, w, b):
        with torch.autocast(x.device.type, BF16):
            y = F.linear(x, w)
        return y + b.to(y.dtype), F.linear(x, w)

    t.precise = F64
    t.run(f, *t.randns(2, 8, 8, grad=True), t.randn(8))
    assert [call["x"].dtype for call in t.arguments] == [BF16, torch.float32]


def test_a_hook_keeps_its_tensor(t):
    def f(x, w, b):
        y = x @ w
        y.register_hook(lambda gradient: gradient * 3)
        return y + b

    t.run(f, *t.randns(2, 8, 8, grad=True), t.randn(8, grad=True), fullgraph=False)
    assert "add" in t.others


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(context, x, w):
        return F.rms_norm(x, w.shape, w)

    @staticmethod
    def backward(context, gradient):
        return -gradient, None


def test_a_function_keeps_its_own_gradient(t):
    t.run(lambda x, w: Reversed.apply(x, w), t.randn(4, 8, grad=True), t.randn(8))
    assert t.fused == {"rmsnorm": 1}


@each(
    checkpoint=lambda x, w: checkpoint(rmsnorm, x, w, use_reentrant=False),
    condition=lambda x, w: torch.cond(x.sum() < 1e9, rmsnorm, torch.mul, (x, w)),
)
def test_patterns_in_bodies(t, row):
    t.run(row, t.randn(4, 8, grad=True), t.randn(8))
    assert t.fused == {"rmsnorm": 1}


@pytest.mark.inductor
@each(
    vmap=lambda x, w: torch.vmap(rmsnorm, (0, None))(x, w),
    unbatched=lambda x, w: torch.vmap(lambda row: row * rmsnorm(w, w))(x),
    grad=lambda x, w: torch.func.grad(lambda x: rmsnorm(x, w).sin().sum())(x),
    jvp=lambda x, w: torch.func.jvp(lambda x: rmsnorm(x, w), (x,), (x.cos(),))[1],
)
def test_only_what_is_inside_a_function_transform_is_left_alone(t, row):
    def f(x, w, weight):
        return F.linear(row(F.linear(x, weight), w), weight)

    t.run(f, t.randn(4, 8), t.randn(8), t.randn(8, 8))
    assert t.fused == {"linear": 2}


@pytest.mark.skipif(torch.__version__ < "2.12", reason="Dynamo stops at `requires_grad_`")
@torch.no_grad()
def test_asking_for_a_gradient_is_no_transform(t):
    t.run(lambda x, w: rmsnorm((x + 1).requires_grad_(), w), t.randn(4, 8), t.randn(8))
    assert t.fused == {"rmsnorm": 1}


@torch.compiler.allow_in_graph
def doubled_in_place(x):
    return x.mul_(2) + 1


def test_an_unknown_call_may_write(t):
    def f(x):
        scale = factor(x)
        return doubled_in_place(x), x * scale

    t.run(f, t.randn(4, 8))
    assert t.missed == ["doubled_in_place may write to one of its tensors between its steps"]


def changed_shape(x, w):
    y = x @ w
    y.t_()
    return y + w[0]


def copy_then_write(x, w):
    copy = x.clone()
    x.mul_(2)
    return copy @ w


def two_upcasts(x, w):
    narrow = x.to(BF16)
    first = narrow.float()
    narrow.mul_(2)
    return (first + narrow.float()) @ w


def write_through_a_view(x, w):
    y = x @ w
    row = y[0]
    y += w[0]
    return row * 1


def read_while_assembling(x, w):
    y = torch.zeros_like(x)
    y[:, :4] = x[:, 4:]
    early = y @ w
    y[:, 4:] = x[:, :4]
    return early, y


def write_while_assembling(x, w):
    y = torch.empty_like(x)
    y[:, :4] = x[:, 4:]
    x.neg_()
    y[:, 4:] = x[:, :4]
    return y @ w


def assemble_with_a_gap(x, w):
    y = torch.zeros_like(x)
    y[:, :3], y[:, 4:] = x[:, :3], x[:, :4]
    return y @ w


def assemble_backwards(x, w):
    y = torch.zeros_like(x.T)
    y[:, 3:], y[:, :3] = x[0, :5], (x @ w)[:, :3]
    return y


@each(
    changed_shape=changed_shape,
    copy_then_write=copy_then_write,
    two_upcasts=two_upcasts,
    write_through_a_view=write_through_a_view,
    read_while_assembling=read_while_assembling,
    write_while_assembling=write_while_assembling,
    assemble_with_a_gap=assemble_with_a_gap,
    assemble_backwards=assemble_backwards,
    returned_copies=lambda x, w: (x * 1.0, x.clone(), x + 0, x @ w),
    several_ops_in_one_call=lambda x, w: F.normalize(x @ w) + F.mse_loss(x, w),
)
def test_writes_and_copies_keep_their_meaning(t, row):
    t.run(row, *t.randns(2, 8, 8))
    assert t.fused == ({} if row is changed_shape else {"linear": 1})


def test_an_operand_that_is_overwritten_before_the_backward_pass(t):
    def f(x, w):
        centred = x - x.mean(-1, keepdim=True)
        y = centred * factor(centred) * w
        x.zero_()
        return y

    t.run(f, t.randn(4, 8), t.randn(8, grad=True))
    assert t.others == ["mul", "zero_"]


def test_an_overwritten_clone_still_requires_a_gradient(t):
    def f(x, y):
        copy = x.clone()
        copy[:, :4], copy[:, 4:] = y[:, 4:], y[:, :4]
        return copy

    assert t.run(f, t.randn(8, 8, grad=True), t.randn(8, 8)).requires_grad


@torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True)
def test_rows_that_depend_on_the_data(t):
    def f(x, w, b):
        rows = x[x[:, 0] > 0]
        return rmsnorm(affine(rows, w, b), b) + attention(rows, x, x)

    t.run(f, *t.randns(2, 8, 8), t.randn(8))
    assert t.fused["rmsnorm"] == 1


def test_reading_a_size_does_not_keep_a_tensor(t):
    def f(x, w, b):
        y = x @ w
        return (y + b).view(y.numel() // y.size(-1), -1).reshape(y.shape)

    t.run(f, t.randn(2, 3, 8), t.randn(8, 6), t.randn(6), dynamic=True)
    assert (t.fused, t.others) == ({"linear": 1}, [])


@pytest.mark.parametrize("grad", [True, False])
@each(
    scaled_in_place=lambda x, w: F.linear(x, w).mul_(2),
    cast_back=lambda x, w: attention(x.float(), w.float(), x.float()).to(BF16).tanh(),
    merged_axes=lambda x, w: F.layer_norm(x, (8, 8)) * w,
)
def test_ops_know_whether_they_need_a_gradient(row, grad):
    """Lowering reads this off the example values, and would otherwise drop the gradient."""
    flags = []

    def backend(module, _):
        rewrite(module)
        flags.extend(value_of(n).requires_grad for n in module.graph.nodes if n.target in OPS)
        return module.forward

    x, w = (torch.randn(8, 8, dtype=BF16, requires_grad=True) for _ in range(2))
    with torch.set_grad_enabled(grad):
        torch.compile(row, backend=backend)(x, w)
    assert flags == [grad]
