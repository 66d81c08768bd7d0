"""On a GPU that fusedk has not been measured on, its products are timed against the vendor's."""

import pytest
import torch
import torch.nn.functional as F

import fusedk
from fusedk.cli.doctor import _verdicts
from fusedk.lowering.configs import results
from fusedk.lowering.kernels.gemm import vendor
from fusedk.lowering.runtime.controls import CONTROLS
from fusedk.lowering.tuning import verdicts
from support.heads import operands, window
from support.tensors import BF16

pytestmark = pytest.mark.usefixtures("ampere", "small_products_count")
OURS, VENDORS = [["gemm", "gemm", "norm_rows"]], [["map_expression", "norm_rows"]]


@pytest.fixture
def small_products_count(monkeypatch):
    monkeypatch.setattr(vendor, "SMALL", 0)


def block(x, gate, up, down, bias):
    return F.rms_norm(x + F.linear(F.silu(F.linear(x, gate)) * F.linear(x, up), down, bias), [64])


def inputs(rows=70):
    shapes = (2, rows // 2, 64), (96, 64), (96, 64), (64, 96), (64,)
    return [torch.randn(shape, dtype=BF16) * 0.3 for shape in shapes]


def favouring(ours):
    def cost(launches):
        is_ours = any(x.entry in ("gemm", "flash_attention") for x in launches)
        return 100.0 if is_ours == ours else 200.0

    return cost


def as_a_new_process():
    results._loaded.cache_clear(), CONTROLS.forget_plans(), torch.compiler.reset()


@pytest.mark.parametrize("ours", [False, True])
def test_the_verdict_is_stored_and_the_list_stays_whole(lists, clock, runtime, folder, ours):
    timed = clock(favouring(ours))
    lists(block, *inputs())
    assert len(timed) == 4 and len(list(folder.glob("*/contest/*.json"))) == 2
    as_a_new_process()
    timed = clock(favouring(not ours))
    assert lists(block, *inputs(80)) == (OURS if ours else VENDORS) and not timed
    with torch.no_grad():
        sites = fusedk.explain(block, *inputs()).to_dict()["sites"]
    layers = [site for site in sites if site["pattern"] == "linear"]
    assert {site["kernel"] for site in layers} == {"ampere/gemm" if ours else None}
    listed = [check.detail for check in _verdicts(runtime.device)]
    assert len(listed) == 2 and all(f": {'fusedk' if ours else 'vendor'} 100" in x for x in listed)
    assert ours or all("timed" in site["reason"] for site in layers)


@pytest.mark.parametrize("reason", ["deterministic", "capturing"])
def test_nothing_is_timed_when_that_is_forbidden(lists, clock, folder, monkeypatch, reason):
    timed = clock(favouring(True))
    monkeypatch.setattr(verdicts, "is_capturing", lambda _: reason == "capturing")
    torch.use_deterministic_algorithms(reason == "deterministic", warn_only=True)
    try:
        assert lists(block, *inputs()) == VENDORS
    finally:
        torch.use_deterministic_algorithms(False)
    assert not timed and not list(folder.iterdir())


def test_a_timing_that_fails_decides_nothing(lists, clock, folder):
    def fail(_):
        raise torch.OutOfMemoryError

    clock(fail)
    lists(block, *inputs())
    assert lists(block, *inputs()) == VENDORS and not list(folder.iterdir())


def test_the_hosts_time_for_a_stock_call_counts(lists, clock):
    clock(lambda launches: 20.0 if any(x.entry == "gemm" for x in launches) else 10.0)
    assert lists(block, *inputs())[0][-3:] == OURS[0]


@pytest.mark.parametrize("ours", [False, True])
def test_masked_attention(lists, clock, ours):
    def attend(query, key, value, mask):
        return F.scaled_dot_product_attention(query, key, value, mask)

    given, timed = (*operands(70, 70), window(70, 70, 30)), clock(favouring(ours))
    lists(attend, *given)
    assert len(timed) == 2
    assert any("flash_attention" in each for each in lists(attend, *given)) == ours


def test_a_real_timing_leaves_the_operands_alone(lists, folder, gpu):
    if gpu:
        pytest.skip("the emulator has no clock")
    lists(block, *inputs(4096))
    assert len(list(folder.glob("*/contest/*.json"))) == 2
