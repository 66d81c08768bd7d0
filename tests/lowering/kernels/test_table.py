"""Of the table's entries that accept a problem, the cheapest is used."""

import pytest

from fusedk.lowering.kernels import table
from fusedk.lowering.kernels.records import supported
from fusedk.lowering.kernels.table import Kernel, Stock
from fusedk.lowering.runtime import cuda
from fusedk.lowering.runtime.platform import Unsupported

H100, A100 = cuda.describe((9, 0), 132), cuda.describe((8, 0), 108)


class Size(int):
    """A problem."""


def kernel(name, cost, most=100, planned_up_to=100, **others):
    def plan(size, device):
        supported(size <= planned_up_to, f"{name} cannot be planned")
        return [name]

    def cost_of(size, device):
        supported(size <= most, f"it is too large for {name}")
        return cost

    return Kernel(plan, cost_of, **others)


table.enter(
    [Size],
    kernel("general", 4),
    Stock("the vendor is faster", lambda size, device: 3),
    kernel("wgmma", 2, planned_up_to=50, runs_on=table.with_wgmma),
    kernel("small", 1, most=10),
)


@pytest.mark.parametrize(
    ("size", "device", "policy", "winner"),
    [
        (5, H100, "auto", "small"),
        (20, H100, "auto", "wgmma"),
        (20, A100, "own", "general"),
        (60, H100, "own", "general"),
    ],
)
def test_the_cheapest_that_accepts_wins(size, device, policy, winner):
    assert table.plan(Size(size), device, policy) == [winner]


@pytest.mark.parametrize(
    ("size", "device", "policy", "reason"),
    [
        (20, A100, "auto", "the vendor is faster"),
        (60, H100, "auto", "wgmma cannot be planned"),
        (200, A100, "own", "it is too large"),
    ],
)
def test_stock_ops_come_with_a_reason(size, device, policy, reason):
    with pytest.raises(Unsupported, match=reason):
        table.plan(Size(size), device, policy)
