"""An exception inside a rule costs its site, and nothing else."""

from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F

import fusedk
from fusedk import patterns
from fusedk.extend import call, rule, tensor
from fusedk.lowering.runtime.platform import FallbackWarning
from support.tables import each

SINE = call(torch.ops.aten.sin.default, tensor("x"))


def model(x, weight, bias):
    return (F.rms_norm(x, [8], eps=1e-5) @ weight.T + bias).sin()


def inputs(t):
    return t.randn(3, 8, grad=True), t.randn(4, 8), t.randn(4)


def raises_midway(x):
    x.mul_(2).cos()
    raise KeyError("width")


def misses_in(report):
    return [(s["pattern"], s["reason"]) for s in report.to_dict()["sites"] if s["op"] is None]


@each(
    raises=(raises_midway, "raises_midway raised KeyError: 'width'"),
    wrong_capture=(lambda y: y.cos(), "raised TypeError"),
    wrong_shapes=(lambda x: x @ x, "raised RuntimeError"),
    returns_nothing=(lambda x: None, "raised AttributeError"),
)
def test_a_users_rule(t, row):
    rule(SINE, "sine")(row[0])
    with pytest.warns(FallbackWarning, match=rf"test_faulty_rules.py:\d+\): the rule .*{row[1]}"):
        t.run(model, *inputs(t))
    assert (t.fused, t.others) == ({"rmsnorm": 1, "linear": 1}, ["sin"])


def test_the_report_and_strict_mode_name_the_fault(t):
    rule(SINE, "sine")(raises_midway)
    reason = "the rule raises_midway raised KeyError: 'width'"
    with pytest.warns(FallbackWarning):
        assert misses_in(fusedk.explain(model, *inputs(t))) == [("sine", reason)]
    with pytest.warns(FallbackWarning), pytest.raises(RuntimeError, match=reason):
        torch.compile(model, backend="fusedk", options={"strict": "misses"})(*inputs(t))


@pytest.mark.parametrize(
    ("site", "left", "others"), [("rmsnorm", "linear", "rms_norm"), (None, "rmsnorm", "add")]
)
def test_a_built_in_rule(t, monkeypatch, site, left, others):
    """Rules that only let an op absorb its neighbours have no site of their own."""

    def spoilt(**captures):
        return 1 / 0

    phases = [
        [replace(r, build=spoilt) if r.site == site else r for r in p] for p in patterns.PHASES
    ]
    monkeypatch.setattr(patterns, "PHASES", phases)
    with pytest.warns(FallbackWarning, match="the rule spoilt raised ZeroDivisionError"):
        t.run(model, *inputs(t))
        report = fusedk.explain(model, *inputs(t))
    assert left in t.fused and others in t.others
    assert {pattern for pattern, _ in misses_in(report)} == {site or "spoilt"}
    assert "ZeroDivisionError" in str(report)
