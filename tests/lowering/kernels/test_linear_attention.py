import pytest
import torch

from fusedk import ops
from support.recurrences import CASES, assert_follows_the_recurrence, operands
from support.tables import each


@each(**CASES)
def test_it_follows_the_recurrence(launches, row):
    assert_follows_the_recurrence(ops.linear_attention, row())
    assert [launch.entry for launch in launches] == ["linear_attention"]


@pytest.mark.parametrize("boundaries", [[1, 4, 9], [0, 10, 9], [0, 4, 8], [0, -1, 9]])
def test_boundaries_that_do_not_cover_the_tokens(launches, survives_failure, boundaries):
    given = operands(9, lengths=[4, 5]) | {"boundaries": torch.tensor(boundaries)}
    with pytest.raises(RuntimeError, match="boundaries do not rise"):
        ops.linear_attention(**given)
