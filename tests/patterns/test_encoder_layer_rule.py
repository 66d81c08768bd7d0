"""In evaluation, `nn.TransformerEncoderLayer` takes a fast path that is a single op."""

import pytest
import torch
from torch import nn


@pytest.fixture(autouse=True)
def without_gradients():
    with torch.no_grad():
        yield


def masks(t, kind):
    padding = t.tensor([[False] * 5, [False] * 3 + [True] * 2], dtype=torch.bool)
    later = torch.ones(5, 5, dtype=torch.bool, device=t.device).triu(1)
    return {
        "none": (None, None),
        "padding": (None, padding),
        "both": (later, padding),
        "empty rows": (later, padding.flip(1)),
        "finite": (later * -0.5, None),
    }[kind]


@pytest.mark.parametrize(
    ("kind", "norm_first", "activation"),
    [
        ("none", False, "gelu"),
        ("padding", True, "gelu"),
        ("both", False, "relu"),
        ("empty rows", True, "relu"),
        ("finite", False, "relu"),
    ],
)
def test_encoder_layer(t, kind, norm_first, activation):
    options = {"batch_first": True, "norm_first": norm_first, "activation": activation}
    layer = nn.TransformerEncoderLayer(16, 2, 32, device=t.device, **options).eval()
    t.run(lambda layer, *inputs: layer(*inputs), layer, t.randn(2, 5, 16), *masks(t, kind))
    assert t.fused == {"linear": 4, "layernorm": 2, "attention": 1}


def test_a_layer_in_float64_stays_whole(t):
    layer = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True, device=t.device).double().eval()
    t.run(lambda layer, x: layer(x), layer, t.randn(2, 5, 16, dtype=torch.float64))
    assert (t.fused, t.others) == ({}, ["_transformer_encoder_layer_fwd"])
