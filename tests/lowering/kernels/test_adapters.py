"""An adapter is a further term of its layer's GEMM."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from fusedk.lowering import ops
from fusedk.lowering.kernels.gemm.tiles import Tiling
from support.adapters import Adapted, AdaptedBlock, Packed, adapted
from support.tables import each
from support.tensors import BF16, F16, F32

PAIR = ["project_down", "few_rows"]


def run(lists, model, x, **options):
    """The truth is the same function of weights in float64."""

    def call(x, weights):
        return torch.func.functional_call(model, weights, (x,))

    weights = {name: x.detach() for name, x in model.state_dict().items()}
    return lists(call, x, weights, **options)


@each(
    float32={},
    two_adapters={"ranks": (8, 20)},
    odd_rank={"ranks": (5,), "dtype": BF16, "bias": True, "scale": 1.0},
    float16={"base_dtype": F16},
    all_float32={"base_dtype": F32},
)
def test_a_gated_pair_still_shares_a_launch_with_its_norm(lists, launches, row):
    x = torch.randn(3, 64, dtype=row.get("base_dtype", BF16))
    assert run(lists, AdaptedBlock(**row), x) == [PAIR * 2]
    assert launches[1].constants["GATED"]
    assert launches[1].constants["ADAPTERS"] == len(row.get("ranks", "8"))


class Heads(nn.Module):
    """Only the queries and the values have adapters."""

    def __init__(self, packed):
        super().__init__()
        plain = nn.Linear(64, 32, dtype=BF16)
        parts = [adapted(64, 128)] if packed else [adapted(64, 64), plain, adapted(64, 32)]
        self.layers = nn.ModuleList(parts)
        self.register_buffer("table", torch.randn(16, dtype=BF16))

    def forward(self, x):
        parts = [layer(x) for layer in self.layers]
        parts = parts if len(parts) > 1 else parts[0].split([64, 32, 32], -1)
        heads = [y.view(len(x), -1, 16) for y in parts]
        cos, sin = self.table.cos(), self.table.sin()
        turned = (y * cos + torch.cat((-y[..., 8:], y[..., :8]), -1) * sin for y in heads[:2])
        return F.scaled_dot_product_attention(
            *(y.transpose(0, 1)[None] for y in (*turned, heads[2])), enable_gqa=True
        )


@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize(("rows", "kernel"), [(2, "few_rows"), (40, "gemm")])
def test_queries_keys_and_values_share_a_launch(lists, hopper, packed, rows, kernel):
    (kernels,) = run(lists, Heads(packed), torch.randn(rows, 64, dtype=BF16))
    assert kernels[:2] == ["project_down", kernel] and "rotary" not in kernels


@each(
    skinny=(40, {}, None),
    many_rows=(150, {"ranks": (8, 20)}, Tiling(128, 128)),
    split=(150, {"ranks": (5,), "dtype": BF16}, Tiling(128, 128, True, splits=2)),
    float16=(70, {"dtype": F16, "base_dtype": F16}, Tiling(128, 192)),
)
def test_the_tiled_gemm_adds_it_to_its_accumulators(lists, launches, hopper, force, row):
    rows, options, tiling = row
    if tiling:
        force(tiling)
    model = AdaptedBlock(128, 200, **options)
    run(lists, model, torch.randn(rows, 128, dtype=options.get("base_dtype", BF16)))
    with_terms = [x.constants for x in launches if x.constants.get("ADAPTERS")]
    assert [x["GATED"] for x in with_terms] == [True, False]


def test_a_float32_adapter_is_not_rounded_to_bfloat16(lists, hopper):
    """Its two channels cancel but for their last bits."""
    model = adapted(64, 64, ranks=(4,), scale=1.0)
    with torch.no_grad():
        model.base.weight.zero_()
        model.downs[0][1:] = model.downs[0][0] * torch.tensor([1 + 2**-9, 0, 0])[:, None]
        model.ups[0][:, 1] = -model.ups[0][:, 0]
    x = torch.randn(80, 64, dtype=BF16)
    with torch.no_grad():
        got = torch.compile(model, backend="fusedk", options={"remainder": "aten"})(x)
        assert (got - model(x)).norm() < 0.02 * model(x).norm()
    assert lists.kernels()[0][-1] == "gemm"


@pytest.mark.parametrize(("rows", "kernel"), [(1, "few_rows"), (24, "gemm")])
def test_over_packed_weights(lists, launches, hopper, rows, kernel):
    model = AdaptedBlock(128, 128, lambda *sizes: Adapted(Packed(*sizes)))
    (kernels,) = run(lists, model, torch.randn(rows, 128, dtype=BF16))
    assert kernels[-4:] == ["project_down", kernel] * 2
    assert [step.op for step in launches[-1].steps][:2] == [ops.scaled_linear, ops.add_low_rank]


def test_a_layer_whose_result_is_also_wanted_keeps_its_own_launch(lists):
    def both(x, weight, down, up):
        y = F.linear(x, weight)
        return y, y + F.linear(F.linear(x, down), up) * 0.5

    shapes = (2, 64), (48, 64), (8, 64), (48, 8)
    (kernels,) = lists(both, *(torch.randn(shape, dtype=BF16) for shape in shapes))
    assert sorted(kernels) == ["few_rows", "few_rows", "project_down"]


@torch.no_grad()
def test_new_weights_and_a_new_scale_are_seen_and_need_no_new_kernel(launches):
    model, x = adapted(64, 48), torch.randn(2, 64, dtype=BF16)
    compiled = torch.compile(model, backend="fusedk", options={"remainder": "aten"})
    for scale in (2.0, 1.0, 0.3, -4.0):
        model.scale = scale
        model.ups[0].normal_()
        torch.testing.assert_close(compiled(x), model(x), rtol=0.02, atol=0.02)
    assert [x.entry for x in launches] == PAIR * 4
    assert len({launch.source for launch in launches}) == 2
