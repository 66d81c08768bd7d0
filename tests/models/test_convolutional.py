"""Models with few of fusedk's patterns are right, running statistics and gradients included."""

from importlib import import_module
from pathlib import Path

import pytest
import torch

from support.tables import each
from support.tensors import F64


@pytest.mark.parametrize("training", [False, True])
@each(
    resnet=(
        "ResNet",
        {"embedding_size": 8, "hidden_sizes": [16, 32], "depths": [1, 1]},
        {"linear": 1},
    ),
    unet=("UNet", {"widths": (16, 32)}, {"linear": 2, "attention": 1}),
)
def test_they_agree_with_eager(t, monkeypatch, row, training):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    name, config, sites = row
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "benchmarks")
    model = getattr(import_module("convolutional"), name)(**config).to(t.device).train(training)
    t.precise = F64
    with torch.set_grad_enabled(training):
        t.run(lambda model, images: model(images), model, t.randn(2, 3, 20, 28))
    assert (t.fused, t.missed) == (sites, [])
