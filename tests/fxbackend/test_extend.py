import runpy
from pathlib import Path

import pytest
import torch
from torch import Tensor

import fusedk
from fusedk.extend import call, number, op, rule, tensor

EXAMPLE = Path(__file__).parents[2] / "examples" / "own_pattern.py"


@pytest.fixture
def example():
    return runpy.run_path(str(EXAMPLE))


def snake_sites(report):
    return [site for site in report.to_dict()["sites"] if site["pattern"] == "snake"]


def test_the_example_runs(capsys):
    runpy.run_path(str(EXAMPLE), run_name="__main__")
    printed = capsys.readouterr().out
    assert "Verified: 4 sites" in printed and "user/snake_in_one_buffer" in printed


def test_the_manual_quotes_the_example():
    manual = (EXAMPLE.parents[1] / "docs" / "extending.md").read_text()
    assert manual[manual.index("@op\n") :].partition("```")[0] in EXAMPLE.read_text()


def test_a_users_pattern_is_missed_falls_back_and_is_switched_off_like_any_other(example):
    model, x = example["build"]()
    site, _ = snake_sites(fusedk.explain_with(device="cuda")(model, x))
    assert (site["op"], site["kernel"], site["reason"]) == (
        "snake",
        None,
        "snake has no cuda kernel",
    )
    assert snake_sites(fusedk.explain_with(options={"disable": "snake"})(model, x)) == []
    model[1].alpha.data = torch.tensor(2.0)
    _, miss = snake_sites(fusedk.explain(model, x))
    assert (miss["module"], miss["reason"]) == ("1", "alpha is not one value for each channel")


def test_the_kernel_runs_under_inductor_with_dynamic_shapes_and_gradients(example):
    model, _ = example["build"]()
    calls = []

    @example["snake"].kernel("cpu")
    def counted(x, alpha):
        calls.append(len(x))
        return None if len(x) == 5 else example["snake_in_one_buffer"](x, alpha).mT.contiguous().mT

    compiled = torch.compile(model[0], backend="fusedk", dynamic=True)
    for rows in (3, 5):
        x = torch.randn(rows, 64)
        results = [each(x) for each in (compiled, model[0])]
        gradients = [torch.autograd.grad(y.sum(), model[0].alpha) for y in results]
        torch.testing.assert_close(*results)
        torch.testing.assert_close(*gradients)
    assert calls == [3, 5]


def test_torchs_caches_never_serve_an_old_reference():
    factor = 2.0

    @op
    def scaled(x: Tensor) -> Tensor:
        return x * factor

    rule(call(torch.ops.aten.sin.default, tensor("x")), "scaled")(lambda x: scaled(x))
    for factor in (2.0, 3.0):
        torch.compiler.reset()
        assert torch.compile(torch.sin, backend="fusedk")(torch.ones(2)).tolist() == [factor] * 2


def test_a_rule_may_build_on_fusedks_ops_and_take_their_names():
    @op
    def linear(x: Tensor, weight: Tensor, factor: float) -> Tensor:
        return x @ weight.T * factor

    @rule(call(fusedk.ops.linear, tensor("x"), tensor("weight")) * number("factor"), "scaled")
    def absorb_factor(x, weight, factor):
        return linear(x, weight, factor)

    explain = fusedk.explain_with(verify=True)
    data = explain(lambda x, w: torch.nn.functional.linear(x, w) * 0.5, *torch.randn(2, 4, 4))
    data = data.to_dict()
    assert [site["pattern"] for site in data["sites"]] == ["linear", "scaled"]
    assert data["verification"]["first_difference"] is None and data["coverage"]["flops"] == 1


def test_a_kernel_with_a_wrong_result_is_named(example):
    @example["snake"].kernel("cpu")
    def halved(x, alpha):
        return x.half()

    with pytest.raises(ValueError, match=r"halved returned torch\.float16 \[2, 4\] on cpu, but"):
        example["snake"](torch.ones(2, 4), torch.ones(4))


def test_bad_definitions_are_refused(example):
    def unannotated(x):
        return x

    with pytest.raises(ValueError, match="unannotated must be annotated"):
        op(unannotated)
    with pytest.raises(ValueError, match="must end in an operation"):
        rule(tensor("x"), "bare")
    with pytest.raises(ValueError, match="must be an identifier"):
        rule(-tensor("x"), "two words")
    with pytest.raises(ValueError, match="platform is 'gpu'"):
        example["snake"].kernel("gpu")
