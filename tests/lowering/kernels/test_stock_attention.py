"""Attention that is left to torch avoids what torch's GPU kernels get wrong."""

from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from torch._subclasses import FakeTensorMode

from fusedk import ops
from fusedk.lowering.ops import vendor
from fusedk.lowering.ops.vendor import misread_by_stock
from support.formulas import attention
from support.tables import each, in_both_settings
from support.tensors import BF16, F32, assert_agrees, embedded

sdpa = F.scaled_dot_product_attention


def heads(width=16, offset=0, row=None, step=1, dtype=BF16):
    row = row or width * step
    buffer = torch.empty(1024, dtype=dtype, device="cuda")
    return buffer.as_strided((1, 2, 4, width), (8 * row, 4 * row, row, step), offset)


@each(
    dense=({}, False),
    shifted_by_a_vector=({"offset": 8}, False),
    with_even_gaps=({"row": 24}, False),
    shifted=({"offset": 4}, True),
    shifted_in_float32=({"offset": 4, "dtype": F32}, False),
    with_uneven_gaps=({"row": 19}, True),
    uneven_width=({"width": 12}, False),
    spread=({"offset": 1, "step": 2}, False),
)
@pytest.mark.parametrize("place", range(3))
def test_heads_that_torch_would_misread_are_known(row, place):
    with FakeTensorMode():
        operands = [heads(), heads(), heads()]
        operands[place] = heads(**row[0])
        assert misread_by_stock(*operands, None) == row[1]


@each(
    uneven_rows=({}, False),
    shifted=({"offset": 1, "row": 8}, True),
    wider=({"dtype": F32}, True),
)
def test_biases_that_torch_would_misread_are_known(row):
    with FakeTensorMode():
        assert misread_by_stock(heads(), heads(), heads(), heads(4, **row[0])) == row[1]


@pytest.mark.parametrize("shape", [(2**16, 1, 4, 16), (1, 2**16, 4, 16)])
def test_grids_that_torch_cannot_launch_are_known(shape):
    with FakeTensorMode():
        x = torch.empty(shape, device="cuda")
        assert misread_by_stock(x, x, x, None)


def test_a_batch_of_many_short_sequences(t):
    t.run(lambda x: attention(x, x, x), t.randn(2**16, 20, 4))
    assert t.fused == {"attention": 1}


@in_both_settings
@pytest.mark.parametrize("layout", [{"offset": 1}, {"offset": 0, "gap": 3}], ids=str)
@pytest.mark.parametrize("function", [attention, sdpa])
def test_misaligned_heads(t, function, layout, kind, dynamic):
    """With three axes, eager does not take them to a fused kernel."""
    v = embedded(t.randn(2, 40, 32, dtype=kind["dtype"]), **layout)
    t.run(lambda *xs: function(*xs), *t.randns(2, 2, 40, 32, **kind), v, dynamic=dynamic)
    assert t.fused == {"attention": 1}


@each(
    shifted=lambda t: {"bias": embedded(t.randn(40, 40, dtype=BF16))},
    wider=lambda t: {"bias": t.randn(40, 40)},
    hidden_row=lambda t: {"mask": t.keep_mask(40, 40) & (t.tensor(range(40)) != 3)[:, None]},
    negative_scale=lambda t: {"causal": True, "scale": -0.2},
    zero_scale=lambda t: {"causal": True, "scale": 0.0},
)
def test_awkward_arguments(t, row):
    operands, given = t.randns(3, 1, 2, 40, 32, dtype=BF16), row(t)
    assert_agrees(
        ops.attention.fallback(ops.attention.bind(*operands, **given)),
        ops.attention.reference(*operands, **given),
        ops.attention.reference(*(x.float() for x in operands), **given),
    )


@each(
    hopper=((9, 0), 91900, "cudnn", True),
    blackwell=((10, 0), 91900, "cudnn", True),
    ampere=((8, 0), 91900, "cudnn", False),
    thor=((11, 0), 91900, "cudnn", False),
    consumer_blackwell=((12, 0), 91900, "cudnn", False),
    old_cudnn=((9, 0), 91002, "cudnn", False),
    no_mask=((12, 0), 91900, "flash", True),
    no_kernel=((9, 0), 91900, None, False),
)
def test_keys_are_repeated_unless_torch_would_pick_a_grouped_kernel(monkeypatch, row):
    capability, version, able, grouped = row
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
    monkeypatch.setattr(torch.backends.cudnn, "version", lambda: version)
    monkeypatch.setattr(torch.backends.cuda, "SDPAParams", lambda *_: None)
    for name in ("flash", "efficient", "cudnn"):
        monkeypatch.setattr(
            torch.backends.cuda, f"can_use_{name}_attention", lambda _, n=name: n == able
        )
    x = SimpleNamespace(device=torch.device("cuda"))
    assert vendor._has_grouped_kernel(x, x, x, x, 0.0, False) == grouped


@pytest.mark.skipif(not torch.cuda.is_available(), reason="it needs torch's GPU kernels")
@pytest.mark.parametrize("width", [64, 320])
@pytest.mark.parametrize("masked", [False, True])
def test_grouped_heads_never_reach_the_math_kernel(width, masked):
    query, key = (torch.randn(1, n, 128, width, dtype=BF16, device="cuda") for n in (4, 2))
    mask = torch.ones(128, 128, dtype=torch.bool, device="cuda").tril() if masked else None
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        ops.attention.fallback(ops.attention.bind(query, key, key, mask))
    names = {event.name for event in profile.events()}
    assert "aten::scaled_dot_product_attention" in names
    assert "aten::_scaled_dot_product_attention_math" not in names
