import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torchao import quantization as ao

from support.tables import each


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate, self.up, self.down = nn.Linear(64, 96), nn.Linear(64, 96), nn.Linear(96, 64)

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


@torch.no_grad()
def test_quantised_activations_are_left_to_torchao(t):
    config = ao.Int8DynamicActivationInt8WeightConfig(set_inductor_config=False)
    block, x = quantised(config, t.device), t.randn(32, 64)
    torch.testing.assert_close(t.call(block, x), block(x), atol=1e-2, rtol=0)
    assert not t.ops and t.missed == ["torchao quantises its activations too"] * 3
