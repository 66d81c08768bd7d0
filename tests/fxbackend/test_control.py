"""Switching patterns off, strictness and logging."""

import logging

import pytest
import torch
from torch import nn
from torch.nn.attention.flex_attention import flex_attention

import fusedk
from fusedk.options import Options
from support.reported import LAYERS, hostile, sound, wrong_axis


def run(model, x, **options):
    with torch.no_grad():
        return torch.compile(model, backend="fusedk", options={"remainder": "aten"} | options)(x)


def fused(**options):
    patterns = fusedk.explain_with(options=options)(*sound()).to_dict()["patterns"]
    return {name for name, counts in patterns.items() if counts["fused"]}


def test_the_variable_adds_to_the_option(monkeypatch):
    assert fused() == {"linear", "layernorm", "attention"}
    assert fused(disable=["attention"]) == {"linear", "layernorm"}
    monkeypatch.setenv("FUSEDK_DISABLE", "linear, rotary")
    assert fused(disable="attention") == {"layernorm"}
    assert fused(disable="all") == set()


def test_with_everything_off_the_result_is_eagers_exactly():
    model, x = sound()
    assert torch.equal(run(model, x, disable="all"), model(x))


def test_equal_options_have_one_cache_key_and_others_another():
    keys = [
        repr(Options.parse({"disable": d})) for d in ("rotary,linear", {"linear", "rotary"}, [])
    ]
    assert keys[0] == keys[1] != keys[2]


@pytest.mark.parametrize(
    ("options", "variables", "message"),
    [
        ({"disabel": []}, {}, "no option 'disabel'; it has .*'disable'"),
        ({"disable": ["rope"]}, {}, "disable names 'rope'; the patterns are .*'rotary'"),
        ({"disable": True}, {}, "disable is True, expected names"),
        ({"strict": "yes"}, {}, "strict is 'yes', expected one of"),
        ({}, {"FUSEDK_DISABLE": "rope"}, "FUSEDK_DISABLE names 'rope'"),
        ({}, {"FUSEDK_STRICT": "on"}, "FUSEDK_STRICT is 'on'"),
    ],
)
def test_bad_settings_are_named(options, variables, message, monkeypatch):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(ValueError, match=message):
        Options.parse(options)


@pytest.mark.parametrize("strict", [True, "misses"])
def test_strictness_raises_on_a_miss(strict):
    with pytest.raises(RuntimeError, match=r"attention is missed at layers\.\{0-2\} .*axis 1"):
        run(*wrong_axis(), strict=strict)


def test_only_full_strictness_raises_on_a_fallback(monkeypatch):
    model, x = sound(batch=64)
    torch.testing.assert_close(run(model, x, strict="misses"), model(x))
    monkeypatch.setenv("FUSEDK_STRICT", "1")
    with pytest.raises(RuntimeError, match=r"linear falls back at .*faster for many rows"):
        run(model, x)
    assert fusedk.explain(model, x).to_dict()["patterns"]["attention"]["fused"] == LAYERS


def test_strictness_passes_where_all_is_native(launches):
    layer, x = nn.Linear(64, 64), torch.randn(1, 64)
    torch.testing.assert_close(run(layer, x, strict=True), layer(x))
    assert len(launches) == 1


def test_a_graph_that_no_rule_may_touch_is_reported_and_is_not_strict():
    layer, x = nn.Linear(4, 4), torch.randn(2, 4)

    def mapped(x):
        return torch.vmap(layer)(x)

    (graph,) = fusedk.explain(mapped, x).to_dict()["untouched_graphs"]
    assert "vmap" in graph["reason"] and graph["source"].startswith("test_control.py:")
    with pytest.raises(RuntimeError, match="left as it is: it uses vmap"):
        run(mapped, x, strict="misses")


def test_a_mask_made_under_vmap_is_no_reason_to_report():
    layer, x = nn.Linear(16, 16), torch.randn(1, 2, 128, 16)

    @torch.no_grad()
    def attend(x):
        return flex_attention(layer(x), x, x)

    report = fusedk.explain(attend, x).to_dict()
    assert (report["untouched_graphs"], report["patterns"]["linear"]["fused"]) == ([], 1)


def test_the_logger_tells_of_misses(caplog):
    with caplog.at_level(logging.INFO, "fusedk"):
        run(*hostile())
    summary, *details = (r.getMessage() for r in caplog.records if r.name == "fusedk")
    assert summary == "sites in a graph: 9 fused, 9 native, 3 missed"
    assert sum("softmax is over axis 1" in line for line in details) == 1
    assert all(line.isprintable() for line in details)
