"""The forward and the backward pass of a training step form launch lists, through Inductor."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fusedk
from fusedk.lowering import ops
from fusedk.lowering.kernels.gemm import tiled, tiles
from fusedk.lowering.kernels.gemm.tiles import Tiling
from fusedk.lowering.regions.program import Program
from fusedk.lowering.runtime.platform import runtime_for
from support.adapters import Adapted, AdaptedBlock, Packed
from support.tensors import BF16

WIDTH = 64


@pytest.fixture
def steps(launches, monkeypatch):
    """Runs two training steps, checks the gradients, and gives the kernels of the last's lists."""
    if not runtime_for(torch.empty(0).device).device.architecture.wgmma:
        pytest.skip("elsewhere these layers are left to the vendor")
    lists, plain = [], Program.run

    def noting(*args):
        start = len(launches)
        plain(*args)
        lists.append([launch.entry for launch in launches[start:]])

    monkeypatch.setattr(Program, "run", noting)

    def run(model, *inputs, autocast=False, dynamic=None):
        compiled = torch.compile(model, backend="fusedk", dynamic=dynamic)
        learned = [x for x in model.parameters() if x.requires_grad]
        for x in inputs:
            lists.clear(), launches.clear()
            found, incoming = [], None
            for function in (compiled, model):
                with torch.autocast(x.device.type, BF16, enabled=autocast):
                    y = function(x.requires_grad_())
                incoming = torch.randn_like(y) if incoming is None else incoming
                found.append([y, *torch.autograd.grad(y, [x, *learned], incoming)])
            for got, wanted in zip(*found, strict=True):
                assert got.dtype == wanted.dtype
                assert (got - wanted).norm() <= 0.012 * wanted.norm()
        assert sum(map(len, lists)) == len(launches), "an op ran outside the lists"
        return lists

    return run


def mlp(dtype):
    return nn.Sequential(nn.Linear(WIDTH, 128), nn.GELU(), nn.Linear(128, WIDTH)).to(dtype)


def rows(count=48, dtype=BF16):
    return torch.randn(count, WIDTH, dtype=dtype)


def test_an_activation_and_its_derivative_are_epilogues(steps):
    assert steps(mlp(BF16), rows(), rows()) == [["gemm"] * 2, ["gemm"] * 4]


def test_autocasts_casts_join_the_lists(steps):
    inputs = (rows(dtype=torch.float32) for _ in range(2))
    lists = steps(mlp(torch.float32), *inputs, autocast=True)
    assert lists == [["cast_tensors", "gemm", "gemm"], ["gemm"] * 4]


def test_a_changing_number_of_rows(steps):
    assert len(steps(mlp(BF16), rows(48), rows(72), rows(40), dynamic=True)) == 2


class StoredTurned(nn.Module):
    def __init__(self, columns):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(WIDTH, columns, dtype=BF16) / 8)
        self.bias = nn.Parameter(torch.randn(columns, dtype=BF16))

    def forward(self, x):
        return F.silu(torch.addmm(self.bias, x, self.weight))


def test_a_weight_stored_as_k_by_n_gets_its_gradient_so(steps):
    assert steps(StoredTurned(128), rows()) == [["gemm"], ["map_expression", "gemm", "gemm"]]


def test_both_gradients_share_one_aligned_copy(steps, monkeypatch):
    monkeypatch.setattr(tiled, "_LEAST_REALIGNED", 0)
    monkeypatch.setattr(tiled, "_LEAST_USES", 0)
    layer = nn.Linear(WIDTH, 131, bias=False, dtype=BF16)
    assert steps(layer, rows()) == [["gemm"], ["align_rows", "gemm", "gemm"]]


def test_float32_stays_with_the_vendor(steps):
    assert steps(mlp(torch.float32), rows(dtype=torch.float32)) == []


@pytest.mark.parametrize(
    "tiling", [Tiling(128, 128, splits=2, cluster=2), Tiling(64, 64, True)], ids=str
)
def test_a_bias_is_summed_in_the_gemm_of_its_weights_gradient(steps, launches, monkeypatch, tiling):
    monkeypatch.setattr(
        tiles, "choose", lambda shape, _: tiling if shape.steps > 4 else Tiling(128, 64)
    )
    assert steps(nn.Linear(WIDTH, 200, dtype=BF16), rows(328)) == [["gemm"], ["gemm", "gemm"]]
    assert sum(launch.constants["ROW_SUMS"] for launch in launches) == 1


class Block(nn.Module):
    """Packed heads as timm has them, or as GPT-2 has."""

    def __init__(self, permutes):
        super().__init__()
        self.norms = nn.ModuleList(nn.LayerNorm(WIDTH) for _ in range(2))
        self.heads, self.mlp = nn.Linear(WIDTH, 3 * WIDTH), mlp(torch.float32)
        self.permutes = permutes

    def forward(self, x):
        packed = self.heads(self.norms[0](x))
        if self.permutes:
            heads = packed.view(2, -1, 3, 2, 32).permute(2, 0, 3, 1, 4).unbind()
        else:
            heads = (part.view(2, -1, 2, 32).transpose(1, 2) for part in packed.split(WIDTH, -1))
        x = x + F.scaled_dot_product_attention(*heads).transpose(1, 2).reshape(x.shape)
        return x + self.mlp(self.norms[1](x))


@pytest.mark.parametrize("permutes", [False, True])
def test_a_block_under_autocast_has_no_pass_but_its_norms(steps, permutes):
    forward, *later = steps(Block(permutes), rows(300, torch.float32), autocast=True)
    backward = [kernel for each in later for kernel in each]
    assert len(later) <= 2, later  # One more, where all would keep too much alive.
    assert forward.count("norm_rows") == backward.count("norm_gradients") == 2
    assert backward.count("gemm") == 6
    assert not {"copy_rows", "map_expression", "reduce_expression"} & {*forward, *backward}


def test_a_norm_away_from_any_layer_stays_with_inductor(steps):
    assert steps(nn.LayerNorm(WIDTH, dtype=BF16), rows()) == []


def test_a_loss_without_a_gradient_joins_the_list_before_it(lists, hopper):
    layer, head = nn.Linear(WIDTH, WIDTH, dtype=BF16), nn.Linear(WIDTH, 1024, dtype=BF16)

    def loss(x, labels):
        return F.cross_entropy(head(layer(x)).float(), labels)

    labels, x = torch.randint(1024, (24,)), rows(24)
    with torch.no_grad():
        got = torch.compile(loss, backend="fusedk")(x, labels)
        torch.testing.assert_close(got, loss(x, labels), rtol=1e-3, atol=0)
    assert lists.kernels() == [["gemm", "gemm", "cross_entropy", "reduce_expression"]]


def adapters_in_gemms(launches):
    with_terms = (launch for launch in launches if launch.constants.get("ADAPTERS"))
    return sum(step.op is ops.add_low_rank for launch in with_terms for step in launch.steps)


@pytest.mark.parametrize("ranks", [(8,), (8, 16)], ids=len)
def test_adapters_are_terms_of_their_layers_in_both_passes(steps, launches, ranks):
    model = AdaptedBlock(WIDTH, 128, ranks=ranks)
    steps(model, rows(80), rows(80), autocast=True)
    assert adapters_in_gemms(launches) == 6 * len(ranks)
    assert [launch.entry for launch in launches].count("gate") == 2


def test_a_packed_weight_is_expanded_only_for_its_gradients_gemm(steps, launches):
    model = AdaptedBlock(WIDTH, 128, lambda *sizes: Adapted(Packed(*sizes)))
    forward, *backward = steps(model, rows(80), autocast=True)
    assert "expand_weight" not in forward and sum(x.count("expand_weight") for x in backward) == 3
    assert adapters_in_gemms(launches) == 6


@pytest.mark.parametrize(("gpu", "gates"), [("h100", 1), ("a100", 0)])
def test_a_gate_stays_with_inductor_where_its_adapters_do(gpu, gates):
    with torch.device("meta"):
        model, x = AdaptedBlock(256, 512, dtype=BF16), torch.empty(512, 256, dtype=BF16)
    report = fusedk.explain_with(gpu=gpu)(model, x).to_dict()
    assert report["kernels"].get("portable/gate", 0) == gates
