import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torchao import quantization as ao
from torchao.float8.inference import Float8MMConfig
from torchao.quantization.quantize_.workflows import QuantizeTensorToFloat8Kwargs

import fusedk
from support.integer_weights import tiled_weight
from support.tables import each
from support.tensors import BF16, F32


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate, self.up, self.down = nn.Linear(64, 128), nn.Linear(64, 128), nn.Linear(128, 64)

    def forward(self, x):
        return x + self.down(F.silu(self.gate(x)) * self.up(x))


def quantised(config, device):
    block = Block().to(device).requires_grad_(False)
    ao.quantize_(block, config)
    return block


@pytest.mark.inductor
@each(
    int8=lambda: ao.Int8WeightOnlyConfig(set_inductor_config=False),
    int8_groups=lambda: ao.Int8WeightOnlyConfig(
        granularity=ao.PerGroup(32), set_inductor_config=False
    ),
    float8=lambda: ao.Float8WeightOnlyConfig(set_inductor_config=False),
)
@torch.no_grad()
def test_weights_are_read_as_stored_and_changes_are_seen(t, row):
    block, x = quantised(row(), t.device), t.randn(2, 3, 64)
    for _ in range(2):
        torch.testing.assert_close(t.call(block, x), block(x))
        block.load_state_dict(quantised(row(), t.device).state_dict())
    assert t.ops == ["scaled_linear"] * 2 and t.graphs == 1


def dynamic_float8(plain, granularity):
    """torchao's own config asks for a GPU."""
    block = copy.deepcopy(plain)
    rounding = QuantizeTensorToFloat8Kwargs(granularity=granularity, hp_value_lb=1e-12)
    for layer in block.children():
        settings = {"mm_config": Float8MMConfig(use_fast_accum=True), "act_quant_kwargs": rounding}
        weight = ao.Float8Tensor.from_hp(layer.weight, granularity=granularity, **settings)
        layer.weight = nn.Parameter(weight, requires_grad=False)
    return block


def distance(got, wanted):
    return (got.float() - wanted.float()).norm() / wanted.float().norm()


@pytest.mark.inductor
@each(by_tensor=ao.PerTensor, by_row=ao.PerRow)
@torch.no_grad()
def test_float8_activations_are_quantised_once_for_a_pair(t, row):
    """Inductor does not round a scale to 16 bits, so there some numbers round the other way."""
    if row is ao.PerRow and t.device == "cpu" and torch.__version__ < (2, 13):
        pytest.skip("torchao cannot run it there")
    plain, x = Block().to(t.device, BF16).requires_grad_(False), t.randn(2, 20, 64, dtype=BF16)
    block = dynamic_float8(plain, row())
    got, eager, truth = t.call(block, x) - x, block(x) - x, plain(x) - x
    assert distance(got, eager) < distance(got, truth) < 1.1 * distance(eager, truth)
    assert t.ops == ["quantise_rows", "scaled_linear"] * 2 and t.fused["gated_mlp"] == 1


@pytest.mark.inductor
@torch.no_grad()
def test_a_part_with_another_layout_is_seen(t):
    block, x = (
        quantised(ao.Int8WeightOnlyConfig(set_inductor_config=False), t.device),
        t.randn(3, 64),
    )
    fast = torch.compile(block, backend="fusedk")
    for weight in [None, *block.parameters()][:2]:
        if weight is not None:
            weight.qdata = weight.qdata.T.contiguous().T
        torch.testing.assert_close(fast(x), block(x), rtol=1e-4, atol=1e-4)


@torch.no_grad()
def test_int8_activations_meet_the_stored_weights_if_they_are_few(t):
    config = ao.Int8DynamicActivationInt8WeightConfig(set_inductor_config=False)
    block, x = quantised(config, t.device), t.randn(200, 64)
    assert distance(t.call(block, x[:24], dynamic=False), block(x[:24])) < 3e-4
    assert t.ops.count("scaled_linear") == 3
    assert distance(t.call(block, x), block(x)) < 1e-3
    assert not t.ops and t.missed == ["torchao's product is faster for many rows"] * 3


@pytest.mark.inductor
@torch.no_grad()
def test_tiled_int4(t):
    layer, x = nn.Linear(384, 40, dtype=BF16, device=t.device), t.randn(3, 384, dtype=BF16)
    if t.device == "cuda":
        settings = {"int4_packing_format": "tile_packed_to_4d", "set_inductor_config": False}
        ao.quantize_(layer, ao.Int4WeightOnlyConfig(**settings))
        wanted = layer(x)
    else:  # torchao packs and multiplies these only on a GPU.
        given, exact = tiled_weight(40, 1024, 128)
        parts = given["weight"].contiguous(), torch.stack((given["scales"].T, given["zeros"].T), -1)
        weight = ao.Int4TilePackedTo4dTensor(*parts, [1, 128], layer.weight.shape)
        layer.weight = nn.Parameter(weight, requires_grad=False)
        wanted = x.double() @ exact[:, :384].T + layer.bias
    assert distance(t.call(lambda x: layer(x), x), wanted) < 0.006
    assert t.ops == ["scaled_linear"]


def in_four_bits(device, **options):
    bnb = pytest.importorskip("bitsandbytes")
    block = Block()
    for name, plain in block.named_children():
        layer = bnb.nn.Linear4bit(
            plain.in_features, plain.out_features, compute_dtype=F32, **options
        )
        layer.support_avx512bf16_for_cpu = False  # Or it would pack its weight again.
        layer.load_state_dict(plain.state_dict())
        setattr(block, name, layer.to(device))
    return block.requires_grad_(False)


@pytest.mark.inductor
@each(
    nf4={"quant_type": "nf4", "compress_statistics": False},
    twice_quantised={"quant_type": "nf4", "compress_statistics": True},
    fp4={"quant_type": "fp4", "quant_storage": BF16},
)
@torch.no_grad()
def test_bitsandbytes(t, row):
    block, x = in_four_bits(t.device, **row), t.randn(2, 3, 64)
    wanted = block(x)
    torch.testing.assert_close(t.call(block, x), wanted)
    assert t.ops == ["scaled_linear"] * 2 and t.fused["gated_mlp"] == 1


@pytest.mark.inductor
def test_gradients_pass_through_bitsandbytes(t):
    block = in_four_bits(t.device, quant_type="nf4")
    block(x := t.randn(5, 64, grad=True))
    t.run(lambda x: block(x), x)
    assert t.ops.count("scaled_linear") == 3


@pytest.mark.inductor
@torch.no_grad()
def test_a_call_does_not_flatten_the_weights_but_sees_their_settings(t, monkeypatch):
    config = ao.Int8WeightOnlyConfig(set_inductor_config=False)
    first, second, x = quantised(config, t.device), quantised(config, t.device), t.randn(2, 64)

    def run(block, x):
        return block(x)

    t.call(run, first, x)
    with monkeypatch.context() as patch:
        patch.setattr(ao.Int8Tensor, "__tensor_flatten__", None)
        got = t.call(run, second, x)
    torch.testing.assert_close(got, second(x))
    assert t.graphs == 1
    second.up.weight.act_pre_scale = t.randn(64)
    torch.testing.assert_close(t.call(run, second, x), second(x))
    assert t.graphs == 2


def test_large_weights_cut_no_launch_list():
    model = torch.nn.Sequential(*(torch.nn.Linear(1024, 1024) for _ in range(4))).bfloat16()
    ao.quantize_(model, ao.Int8WeightOnlyConfig())
    with torch.no_grad():
        report = fusedk.explain_with(gpu="h100")(model, torch.ones(1, 1024).bfloat16()).to_dict()
    assert (report["launch_lists"], report["launches"]) == (1, 4)
