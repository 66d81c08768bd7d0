import torch
import torch.nn.functional as F

from support.tables import each
from support.tensors import BF16, F32


def inputs(t, dtype=F32, rank=4, grad=False):
    x, weight = t.randn(2, 3, 32, dtype=BF16, grad=grad), t.randn(24, 32, dtype=BF16, scale=0.2)
    return (
        x,
        weight,
        *(t.randn(*n, dtype=dtype, scale=0.3, grad=grad) for n in [(rank, 32), (24, rank)]),
    )


def as_in_peft(x, weight, down, up):
    return (F.linear(x, weight) + F.linear(F.linear(x.to(down.dtype), down), up) * 0.25).to(x.dtype)


@each(
    peft=(as_in_peft, F32),
    one_dtype=(as_in_peft, BF16),
    products=(lambda x, w, down, up: 2 * (x @ down.T @ up.T) + x @ w.T, BF16),
    unscaled=(lambda x, w, down, up: F.linear(x, w) + x @ down.T @ up.T, BF16),
    float32_result=(lambda x, w, down, up: F.linear(x, w) + x.float() @ down.T @ up.T, F32),
)
def test_spellings(t, row):
    t.run(row[0], *inputs(t, row[1]))
    assert t.ops == ["linear", "project_down", "add_low_rank"] and not t.others
    assert t.fused["low_rank"] == 1


@each(float32=F32, bfloat16=BF16)
def test_gradients(t, row):
    t.run(as_in_peft, *inputs(t, row, grad=True))
    assert t.fused["low_rank"] == 1


def test_under_autocast_the_rows_are_not_widened(t):
    t.run(torch.autocast(t.device, BF16)(as_in_peft), *inputs(t))
    assert t.fused["low_rank"] == 1 and t.others == ["to", "to"]


@each(
    activated=lambda x, w, down, up: F.linear(x, w) + (x @ down.T).relu() @ up.T,
    scaled_by_channel=lambda x, w, down, up: F.linear(x, w) + x @ down.T @ up.T * up[:, 0],
    no_layer=lambda x, w, down, up: x[..., :24] + x @ down.T @ up.T,
    rows_wanted_too=lambda x, w, down, up: (F.linear(x, w) + (h := x @ down.T) @ up.T, h),
    broadcast=lambda x, w, down, up: F.linear(x, w) + x[:, :1] @ down.T @ up.T,
)
def test_other_formulas_stay(t, row):
    t.run(row, *inputs(t, BF16))
    assert "low_rank" not in t.fused


def test_two_layers_that_do_not_narrow_are_no_adapter(t):
    t.run(as_in_peft, *inputs(t, BF16, rank=20))
    assert "low_rank" not in t.fused


def gated(x, weight, down, up):
    return F.silu(as_in_peft(x, weight, down, up)) * as_in_peft(x, weight.flip(0), down, up)


@each(training=True, inference=False)
def test_a_gate_of_two_adapted_layers_is_an_op_only_in_training(t, row):
    t.run(gated, *inputs(t, grad=row))
    assert t.fused["low_rank"] == 2 and ("apply_gate" in t.ops) == row
