"""The tuner on real kernels. Their times are made up, so that the winner is known."""

import itertools
import math
import os
import signal
import threading
import time
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from typer.testing import CliRunner

from fusedk import handover, ops, templates, tuning
from fusedk.cli import app
from fusedk.lowering.configs import predictor, results
from fusedk.lowering.kernels.templates import elementwise, thread_mapping
from support.tables import each


@pytest.fixture
def only_groups(monkeypatch):
    """Groups are no constants, so all candidates share a kernel."""
    configs = [templates.Config1D(4, 256, 2**n) for n in range(6)]
    monkeypatch.setattr(thread_mapping.Flat, "is_sensible", lambda _, config: config in configs)
    monkeypatch.setattr(elementwise._Map, "_batch", lambda *_: (1, 1))
    return templates.elementwise(lambda x: x * 2 + 1), torch.randn(32768)


def best_at(groups):
    return lambda launches: 10 + abs(math.log2(launches[0].blocks / groups))


def test_the_winner_runs_at_once_and_in_a_new_process(clock, launches, only_groups):
    kernel, x = only_groups
    clock(best_at(2))
    kernel(x)
    assert launches[-1].blocks == 32
    with tuning.search() as findings:
        y = kernel(x)
    (finding,) = findings
    assert (finding.family, finding.sizes) == ("elementwise 1-D", {"n": 32768})
    assert finding.origin == "heuristic"
    assert (finding.before["groups"], finding.after["groups"]) == (32, 2)
    assert (finding.microseconds_before, finding.microseconds_after, finding.tried) == (14, 10, 6)
    assert launches[-1].blocks == 2
    torch.testing.assert_close(y, x * 2 + 1)

    results._loaded.cache_clear()
    templates.elementwise(lambda x: x - 1)(x)
    assert launches[-1].choice.decision == (templates.Config1D(4, 256, 2), "measured")
    with tuning.force("elementwise 1-D", groups=4):
        kernel(x)
    assert launches[-1].blocks == 4


def test_a_search_fits_a_predictor_to_earlier_results_too(clock, launches, only_groups, folder):
    kernel, x = only_groups
    clock(best_at(2))
    kernel(x)
    choice = launches[-1].choice
    timings = [(vars(templates.Config1D(4, 256, 2**n)), 10 + abs(n - 1)) for n in (1, 0, 3, 5)]
    for count in range(1, predictor.FEWEST_PROBLEMS + 1):
        key = choice.key._replace(sizes=(("n", 32768 + 8 * count),))
        choice.results.store(results.Result(key, timings))
    kernel(x[:32000])
    assert launches[-1].choice.decision[1] == "heuristic" and not list(folder.rglob("*.trees"))
    with tuning.search():
        kernel(x)
    kernel(x[:32000])
    assert launches[-1].choice.decision == (templates.Config1D(4, 256, 2), "predicted")
    assert len(list(folder.rglob("*.trees"))) == 1


@pytest.mark.parametrize("fault", ["  return tensors[0];", "  no C++;", "stores nothing"])
def test_a_broken_candidate_is_dropped(clock, monkeypatch, only_groups, fault):
    kernel, x = only_groups
    planned = thread_mapping.Flat.launches

    def broken(self, config, device):
        (launch,) = planned(self, config, device)
        if config.groups == 2 and ";" in fault:
            launch.constants["expression"] = replace(
                launch.constants["expression"], statements=(fault,)
            )
        elif config.groups == 2:
            launch.params["operands"]["xs"]["count"] -= 1
        return [launch]

    monkeypatch.setattr(thread_mapping.Flat, "launches", broken)
    timed = clock(best_at(1.9))
    with tuning.search() as findings:
        y = kernel(x)
    assert findings[0].after["groups"] == 1
    assert {launches[0].blocks for launches in timed} == {1, 4, 8, 16, 32}
    torch.testing.assert_close(y, x * 2 + 1)


@pytest.mark.parametrize("delay", [100, math.inf])
def test_one_disturbed_timing_does_not_distort_the_others(clock, runtime, only_groups, delay):
    kernel, x = only_groups
    for disturbed in range(1, 10):
        count = itertools.count()
        clock(lambda plan, c=count, at=disturbed: best_at(2)(plan) + (next(c) == at and delay))
        with tuning.search():
            kernel(x)
        results._loaded.cache_clear()
        (result,) = results.results_for(runtime.device, "elementwise 1-D").all()
        assert 10 <= result.timings[0][1] <= 11


def test_an_interrupted_search_keeps_its_findings(clock, launches, only_groups, request):
    kernel, x = only_groups
    once = threading.Lock()
    # A shell's background jobs start with this signal ignored.
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, before))

    def cost(launches):
        if once.acquire(blocking=False):
            os.kill(os.getpid(), signal.SIGINT)
            time.sleep(0.3)
        return best_at(2)(launches)

    clock(cost)
    with pytest.raises(KeyboardInterrupt), tuning.search():
        kernel(x)
    results._loaded.cache_clear()
    kernel(x)
    assert launches[-1].choice.decision == (templates.Config1D(4, 256, 16), "measured")


def test_a_search_ends_with_its_time(clock, only_groups):
    kernel, x = only_groups
    clock(best_at(2))
    with tuning.search(seconds=0) as findings:
        kernel(x)
    assert (findings[0].tried, findings[0].after["groups"]) == (2, 16)


class Cached(torch.nn.Module):
    """One launch list: a norm, then a write to a cache whose length it counts."""

    def __init__(self):
        super().__init__()
        self.norm = torch.nn.RMSNorm(256)
        self.register_buffer("cache", torch.zeros(1, 1, 6, 256))
        self.register_buffer("length", torch.zeros((), dtype=torch.int64))

    def forward(self, x):
        slots = torch.arange(1, device=x.device) + self.length
        self.length.add_(1)
        self.cache.index_copy_(2, slots, self.norm(x))
        return F.rms_norm(self.cache, [256])


def teams(launches):
    return [x.constants["TEAM"] for x in launches if x.entry == "norm_rows"]


@pytest.mark.parametrize("in_call", ["faster", "slower"])
def test_max_autotune_leaves_the_models_state_alone(clock, launches, own, in_call):
    def cost(plan):
        return sum(teams(plan)) ** (-1 if len(plan) > 1 and in_call == "slower" else 1)

    timed = clock(cost)
    model, eager = Cached(), Cached()
    fast = torch.compile(model, backend="fusedk", mode="max-autotune-no-cudagraphs")
    with torch.no_grad():
        for step in range(2):
            x = torch.randn(1, 1, 1, 256)
            timed.clear()
            torch.testing.assert_close(fast(x), eager(x))
            torch.testing.assert_close(model.state_dict(), eager.state_dict())
            assert any(len(plan) > 1 for plan in timed) == (step == 0)
            assert teams(launches)[-2:] == [32 if in_call == "faster" else 64] * 2


@pytest.fixture
def handed(monkeypatch):
    """The modes in which graphs go to Inductor, which is not run."""
    modes = []

    def hand_over(module, inputs, options):
        modes.append(options.mode)
        return lambda *_: [None]

    monkeypatch.setattr(handover, "hand_over", hand_over)
    return modes


@each(
    beside_our_products=(F.linear, "reduce-overhead"),
    with_a_convolution=(lambda x, w: F.conv1d(F.linear(x, w).T, w[..., None]), "max-autotune"),
    without_products=(lambda x, w: F.rms_norm(x, [64], w[0]), "max-autotune"),
)
def test_inductor_searches_only_where_much_is_left_to_it(launches, handed, row):
    function, mode = row
    x, weight = (torch.randn(rows, 64, dtype=torch.bfloat16) for rows in (4, 64))
    torch.compile(function, backend="fusedk", mode="max-autotune")(x, weight)
    assert handed == [mode]


@each(
    large_gradient=("max-autotune", 2**24, True, "max-autotune-no-cudagraphs"),
    small_gradient=("max-autotune", 64, True, "max-autotune"),
    no_gradient=("max-autotune", 2**24, False, "max-autotune"),
    graphs_asked_for=("reduce-overhead", 2**24, True, "reduce-overhead"),
)
def test_tuning_spares_the_copy_of_a_large_gradient(handed, row):
    mode, rows, trains, expected = row
    x = torch.randn(64, requires_grad=trains)
    torch.compile(lambda: x.expand(rows, 64).sin(), backend="fusedk", mode=mode)()
    assert handed == [expected]


def test_max_autotune_reaches_the_backward_pass(clock, runtime, own):
    clock(lambda launches: 1)
    x = torch.randn(3, 256, requires_grad=True)
    fast = torch.compile(ops.rms_norm, backend="fusedk", mode="max-autotune-no-cudagraphs")
    fast(x, None, 1e-5).sum().backward()
    kinds = [result.key.kind for result in results.results_for(runtime.device, "norm").all()]
    assert sorted(kind.startswith("gradients") for kind in kinds) == [False, True]


@pytest.mark.parametrize(
    ("family", "parameters", "reason"),
    [
        ("norms", {}, "family is 'norms'"),
        ("norm", {"warps": 2}, r"no parameter 'warps'; it has \['threads'\]"),
        ("norm", {"threads": 48}, r"threads is 48, and norm .* takes \[32, 64"),
        ("norm", {"threads": 64.0}, "expected an integer"),
        ("norm", {"threads": 32}, "cannot run as .* over 32 values"),
    ],
)
def test_an_invalid_forced_choice_raises(runtime, own, family, parameters, reason):
    with pytest.raises(ValueError, match=reason), tuning.force(family, **parameters):
        ops.rms_norm(torch.randn(2, 2048), None, 1e-5)


def test_the_command_prints_before_and_after(clock, own, tmp_path, monkeypatch):
    monkeypatch.setattr("fusedk.cli.bench._SECONDS", 0)
    clock(lambda plan: sum(teams(plan)))
    (tmp_path / "model.py").write_text(
        "import torch\ndef build():\n    return torch.nn.RMSNorm(256), (torch.randn(6, 256),)"
    )
    result = CliRunner().invoke(app, ["tune", f"{tmp_path / 'model.py'}:build"])
    assert result.exit_code == 0, result.exception
    assert "Tuned 1 problem" in result.output and "ms after" in result.output
    assert result.output.split()[-5:] == ["64.0", "us", "32.0", "us", "threads=32"]
