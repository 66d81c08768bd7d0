import inspect
import json
import logging
import subprocess
import sys
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import fusedk
from fusedk.report.wording import amount, folded, percent
from support.mixtures import gpt_oss_block
from support.reported import LAYERS, TOKENS, WIDTH, Block, Stack, sound, wrong_axis


def data_of(fn, *args, **settings):
    with torch.no_grad():
        return fusedk.explain_with(**settings)(fn, *args).to_dict()


def uncompiled(fn):
    hidden = torch.compiler.disable(fn)
    return lambda *args: hidden(*args)  # torch.compile would unwrap `hidden` itself.


def line_of(function, text):
    lines, first = inspect.getsourcelines(function)
    return first + next(index for index, line in enumerate(lines) if text in line)


def test_the_dictionary_has_the_documented_format():
    data = data_of(*sound())
    assert json.loads(json.dumps(data, allow_nan=False)) == data
    assert list(data) == [
        *("version", "device", "gpu", "advice", "remarks", "graphs", "graph_breaks"),
        *("launch_lists", "launches", "kernels", "backward", "layer", "cuts", "patterns"),
        *("sites", "untouched_graphs", "disabled", "precision", "flops", "coverage", "leftovers"),
        *("unknown_costs", "verification"),
    ]
    assert (data["version"], data["device"], data["graphs"]) == (1, "cpu", 1)
    assert data["patterns"]["attention"] == {"fused": LAYERS, "native": LAYERS, "missed": 0}
    assert data["patterns"]["rotary"] == {"fused": 0, "native": 0, "missed": 0}
    assert data["sites"][0] == {
        "pattern": "layernorm",
        "module": "layers.0.norm",
        "source": f"reported.py:{line_of(Block.forward, 'self.norm')}",
        "op": "layer_norm",
        "kernel": "cpu/few_rows",
        "reason": None,
        "expression": None,
    }


def test_a_miss_has_its_place_and_reason_and_identical_layers_share_a_row():
    report = fusedk.explain(*wrong_axis())
    source = f"reported.py:{line_of(Block.forward, 'softmax')}"
    misses = [site for site in report.to_dict()["sites"] if site["op"] is None]
    assert [(site["module"], site["source"]) for site in misses] == [
        (f"layers.{index}", source) for index in range(LAYERS)
    ]
    advice, row = (line for line in str(report).splitlines() if "softmax is over axis 1" in line)
    assert advice.startswith(f"Look at layers.{{0-2}} ({source})")
    assert row.split()[:4] == ["attention", str(LAYERS), "layers.{0-2}", source]
    assert report.to_dict()["coverage"]["sites"] == 0.75


@pytest.mark.parametrize("mode", [torch.no_grad, torch.enable_grad, torch.inference_mode])
def test_flops_are_torchs_count_and_a_little_more(mode):
    model, x = wrong_axis()
    with FlopCounterMode(display=False) as counter:
        model(x)
    with mode():
        data = fusedk.explain(model, x).to_dict()
    assert 1 < data["flops"]["total"] / counter.get_total_flops() < 1.05
    products = LAYERS * 2 * (2 * 2 * TOKENS * TOKENS * WIDTH)
    softmaxes = LAYERS * 2 * TOKENS * TOKENS
    assert data["flops"]["total"] - data["flops"]["fused"] == products + softmaxes
    assert [(op["op"], op["calls"], op["flops"]) for op in data["leftovers"]] == [
        ("matmul", 2 * LAYERS, products),
        ("softmax", LAYERS, softmaxes),
    ]


def test_a_lookup_costs_what_it_copies_not_the_whole_table():
    (lookup,) = data_of(nn.Embedding(1000, 8), torch.tensor([1, 2]))["leftovers"]
    assert (lookup["flops"], lookup["bytes"]) == (0, 2 * 2 * 8 * 4)


@pytest.mark.parametrize("compiled", [True, False])
def test_ops_that_are_no_pattern_are_costed(compiled):
    model = nn.Sequential(nn.Conv2d(2, 4, 3), nn.BatchNorm2d(4))
    data = data_of(model if compiled else uncompiled(model.forward), torch.ones(1, 2, 5, 5))
    outputs = 4 * 3 * 3
    assert data["flops"]["total"] == outputs * 2 * (2 * 3 * 3) + outputs
    assert data["flops"]["uncompiled"] == (0 if compiled else data["flops"]["total"])


def test_work_outside_graphs_counts_against_coverage():
    @torch.compiler.disable
    def hidden(x, w):
        return x @ w

    data = data_of(lambda x, w: hidden(F.linear(x, w), w), *torch.randn(2, 8, 8))
    assert data["flops"] == {"total": 2048, "fused": 1024, "native": 1024, "uncompiled": 1024}
    assert data["leftovers"][0]["op"] == "mm (uncompiled)"


def test_attention_with_grouped_heads_is_costed_outside_graphs():
    attend = uncompiled(lambda *x: F.scaled_dot_product_attention(*x, enable_gqa=True))
    data = data_of(attend, torch.randn(1, 4, 3, 8), *torch.randn(2, 1, 2, 5, 8))
    assert data["flops"]["uncompiled"] == 2 * (2 * 4 * 3 * 5 * 8)


class Branching(Block):
    def forward(self, x):
        x = super().forward(x)
        if x.abs().sum() > 0:
            x = self.out(x)
        return x


@pytest.mark.parametrize("silenced", [logging.NOTSET, logging.CRITICAL])
def test_a_break_inside_a_loop_is_named_and_a_reused_graph_counts_each_run(silenced, capfd):
    x = torch.randn(2, TOKENS, WIDTH)
    logging.disable(silenced)
    try:
        one, three = (data_of(Stack(*(Branching(-1) for _ in range(n))), x) for n in (1, 3))
    finally:
        logging.disable(logging.NOTSET)
    (found,) = three["graph_breaks"]
    assert found["source"] == f"test_explain.py:{line_of(Branching.forward, 'if x')}"
    assert found["reason"].startswith("Data-dependent branching")
    assert three["flops"]["fused"] == 3 * one["flops"]["fused"]
    assert {site["module"] for site in three["sites"]} >= {"layers.0", "layers.0.qkv"}
    assert capfd.readouterr().err == ""


def test_a_loop_over_experts_is_named_with_the_setting_that_avoids_it():
    x = torch.randn(1, 6, 32)
    reasons = [found["reason"] for found in data_of(gpt_oss_block("eager"), x)["graph_breaks"]]
    assert any('set_experts_implementation("grouped_mm")' in reason for reason in reasons)

    data = data_of(gpt_oss_block("grouped_mm"), x)
    assert (data["graph_breaks"], data["patterns"]["moe"]["fused"]) == ([], 1)
    products = 2 * 6 * 4 * 3 * 32 * 16
    assert products < data["flops"]["fused"] < 1.5 * products


def test_sites_inside_a_checkpoint_are_counted_once():
    block, x = Block(-1), torch.randn(2, TOKENS, WIDTH, requires_grad=True)
    plain = fusedk.explain(block, x).to_dict()
    wrapped = fusedk.explain(lambda x: checkpoint(block, x, use_reentrant=False), x).to_dict()
    assert wrapped["patterns"] == plain["patterns"]
    assert wrapped["flops"] == plain["flops"]


@pytest.mark.parametrize(
    "wrap",
    [
        lambda model: lambda x: model(x),
        lambda model: (lambda forward: lambda x: forward(x))(model.forward),
        lambda model: (lambda inner: lambda x: inner(x))(partial(model)),
        lambda model: torch.no_grad()(lambda x: model(x)),
    ],
    ids=["closure", "method", "partial", "decorated"],
)
def test_a_wrapped_model_has_its_own_paths_also_after_a_break(wrap):
    model, x = sound()
    model.layers[0].register_forward_pre_hook(lambda *_: torch._dynamo.graph_break())
    modules = [site["module"] for site in data_of(wrap(model), x)["sites"]]
    assert modules[:3] == ["layers.0.norm", "layers.0.qkv", "layers.0"]


def test_several_models_are_named_by_their_variables():
    first, second = nn.Linear(8, 8), nn.Sequential(nn.Linear(8, 8))
    sites = data_of(lambda x: second(first(x)), torch.ones(2, 8))["sites"]
    assert [site["module"] for site in sites] == ["first", "second.0"]


def test_strict_mode_leaves_closures_out_of_a_path():
    model, x = wrong_axis()
    nested = (lambda inner: lambda x: inner(x))(lambda x: model(x))
    with pytest.raises(RuntimeError, match=r"missed at layers\.\{0-2\}"):
        torch.compile(nested, backend="fusedk", options={"strict": "misses"})(x)


def test_a_function_with_nothing_to_fuse_has_no_coverage():
    report = fusedk.explain(lambda n: n + 1, 1)
    assert report.to_dict()["coverage"] == {"sites": None, "flops": None}
    assert "0 of 0 sites" in str(report)
    assert "<svg" not in report.to_html()


def test_a_size_that_depends_on_data_is_reported_without_a_cost():
    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        data = data_of(lambda x, w: F.linear(x[x[:, 0] > 0], w), *torch.randn(2, 8, 8))
    assert (data["graphs"], data["flops"]["fused"]) == (1, 0)


@pytest.mark.parametrize("device", ["cuda", "hip", "mps"])
def test_a_device_need_not_be_present(device):
    (site,) = data_of(nn.Linear(64, 64), torch.randn(1, 64), device=device)["sites"]
    assert (site["kernel"], site["reason"]) == ("portable/few_rows", None)


def test_a_compiled_model_is_explained_and_works_afterwards():
    model, x = sound()
    compiled = torch.compile(model, backend="fusedk", options={"remainder": "aten"})
    before = compiled(x)
    assert data_of(compiled, x)["sites"] == data_of(model, x)["sites"]
    assert torch.equal(compiled(x), before)


def test_bad_arguments_are_named():
    with pytest.raises(TypeError, match="not int"):
        fusedk.explain(3)
    with pytest.raises(ValueError, match="device is 'tpu'"):
        fusedk.explain_with(device="tpu")


def test_reports_need_none_of_the_command_lines_packages():
    program = (
        "import sys; sys.modules.update(typer=None, rich=None, transformers=None)\n"
        "import torch, fusedk; print(fusedk.explain(torch.nn.Linear(2, 2), torch.ones(2)))"
    )
    assert "1 of 1 site fused" in subprocess.check_output(
        [sys.executable, "-c", program], text=True
    )


def test_wording():
    assert folded(f"h.{n}.mlp.0" for n in (7, 0, 1, 2, 10, 11)) == "h.{0-2,7,10-11}.mlp.0"
    assert folded(["conv1.2"]) == "conv1.2"
    assert [percent(share) for share in (0.99999, 1.0, 0.29)] == ["99.9%", "100.0%", "29.0%"]
    assert [amount(n, "B") for n in (999, 999_999, 1.5e9)] == ["999 B", "1 MB", "1.5 GB"]
