"""`fusedk report` on Python and exported targets, `fusedk doctor` and `fusedk cache`."""

import json
import subprocess
import sys
import warnings
import zipfile
from pathlib import Path

import pytest
import torch

from fusedk import ops
from fusedk.cli.terminal import noise
from fusedk.lowering.runtime.disk_cache import cached
from fusedk.lowering.runtime.platform import RUNTIMES
from support import reported

SOUND, WRONG_AXIS = (f"{reported.__file__}:{name}" for name in ("sound", "wrong_axis"))
FAULTY = """
import sys, torch
layer, x = torch.nn.Linear(2, 2), torch.ones(1, 2)
def raises(): raise ValueError("no \\x1b[31mweights\\nhere")
def exits(): sys.exit(0)
def only_model(): return layer
def swapped(): return x, layer
def wrong_shape(): return layer, torch.ones(3, 3)
def reads_values(): return (lambda x: -x if x.any() else x), x.to("meta")
"""


def test_json_alone_is_on_standard_output(tmp_path):
    (tmp_path / "chatty.py").write_text(
        "import torch\nprint('hello')\nbuild = lambda: (torch.nn.Linear(2, 2), torch.ones(2))"
    )
    command = [sys.executable, "-m", "fusedk", "report", "chatty:build", "--json"]
    data = json.loads(subprocess.check_output(command, cwd=tmp_path))
    assert (data["target"], data["patterns"]["linear"]["fused"]) == ("chatty:build", 1)


@pytest.mark.parametrize("inputs", ["x", "(x,)", "[x]", "{'input': x}", "(), {'input': x}"])
def test_the_forms_of_inputs(cli, inputs):
    Path("model.py").write_text(
        f"import torch\nx = torch.ones(2)\ndef build(): return torch.nn.Linear(2, 2), {inputs}"
    )
    assert "1 of 1 site fused" in cli("report", "model.py:build").out


def test_an_extension_may_be_in_capitals(cli):
    Path("MODEL.PY").write_text(Path(reported.__file__).read_text())
    model, x = reported.sound()
    with open("MODEL.PT2", "wb") as file:
        torch.export.save(torch.export.export(model, (x,)), file)
    for target in ("MODEL.PY:sound", "MODEL.PT2"):
        assert "12 of 12 sites fused" in cli("report", target).out


def test_flags_reach_the_function_and_the_backend(cli):
    flags = ["--batch", 1, "--dtype", "bfloat16", "--device", "cuda", "--kernels", "own"]
    data = json.loads(cli("report", SOUND, *flags, "--disable", "attention", "--json").out)
    assert data["workload"] == "Stack, bfloat16, inference, [1, 8, 16]"
    assert data["patterns"]["layernorm"] == {"fused": 3, "native": 3, "missed": 0}
    assert (data["patterns"]["attention"]["fused"], data["disabled"]) == (0, ["attention"])


def test_a_model_on_the_meta_device_is_reported_like_a_real_one(cli):
    real, meta = (
        json.loads(cli("report", f"support.reported:{name}", "--json").out)
        for name in ("sound", "without_values")
    )
    assert (meta["sites"], meta["flops"]) == (real["sites"], real["flops"])


def test_pointwise_work_that_is_left_to_inductor_is_no_miss(cli):
    done = cli("report", "support.reported:pointwise", "--device", "cuda", "--min-coverage", 0.8)
    assert done.status == 0 and "left to Inductor" in done.out
    assert "3 of 3 sites fused" in done.out


def test_coverage_sets_the_exit_status(cli):
    assert cli("report", SOUND, "--min-coverage", 0.99).status == 0
    assert cli("report", WRONG_AXIS, "--min-coverage", 0.7).status == 0
    few_sites = cli("report", WRONG_AXIS, "--min-coverage", 0.78, "--html", "page.html")
    assert few_sites.status == 1 and "75.0% of sites" in few_sites.err
    assert "axis 1" in few_sites.out and "axis 1" in Path("page.html").read_text()
    few_flops = cli("report", SOUND, "--min-coverage", 0.5, "--disable", "linear")
    assert few_flops.status == 1 and "of FLOPs" in few_flops.err


def test_a_difference_from_eager_sets_the_exit_status(cli, monkeypatch):
    assert "Verified: 12 sites" in cli("report", SOUND, "--verify", "--device", "cpu").out
    monkeypatch.delitem(RUNTIMES, "cpu")  # So the fallback runs, which is easy to break.
    monkeypatch.setattr(ops.layer_norm, "vendor", lambda x, **_: x * 2)
    outcome = cli("report", SOUND, "--verify", "--device", "cpu")
    assert outcome.status == 1 and "layernorm at layers.0.norm" in outcome.err


def test_bench_times_three_backends(cli):
    Path("model.py").write_text(
        "import torch\nbuild = lambda: (torch.nn.Linear(8, 8, bias=False), torch.ones(2, 8))"
    )
    outcome = cli("report", "model.py:build", "--bench", "--train")
    rows = [line.split() for line in outcome.out.splitlines()[-3:]]
    assert [row[0] for row in rows] == ["eager", "inductor", "fusedk"]
    assert all(float(row[3]) > 0 for row in rows) and "Timing fusedk" in outcome.err


@pytest.mark.parametrize(("terminal", "columns"), [("0", "80"), ("1", "80"), ("1", "200")])
def test_names_stay_whole_and_text_in_a_terminal(cli, terminal, columns, monkeypatch):
    monkeypatch.setenv("TTY_COMPATIBLE", terminal)
    monkeypatch.setenv("COLUMNS", columns)
    printed = cli("report", "support.reported:hostile").out
    assert r"<script>alert(1)</script>[red]\x1b[31m" in printed and "\x1b[31m" not in printed
    assert ("\x1b[1m" in printed) == (terminal == "1")


def test_an_exported_program_keeps_its_modules_and_lines(cli):
    model, x = reported.wrong_axis()
    torch.export.save(torch.export.export(model, (x,)), "model.pt2")
    exported, traced = (
        json.loads(cli("report", target, "--json", "--verify").out)
        for target in ("model.pt2", WRONG_AXIS)
    )
    assert exported["sites"] == traced["sites"]
    assert exported["verification"]["first_difference"] is None
    assert "--batch does not apply" in cli("report", "model.pt2", "--batch", 2).refusal


def test_rules_are_imported_for_any_target(cli):
    example = Path(__file__).parents[2] / "examples" / "own_pattern.py"
    assert (
        "snake" in json.loads(cli("report", SOUND, "--import", example, "--json").out)["patterns"]
    )


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["absent.py:build"], "absent.py: no such file"),
        (["absent.pt2"], "absent.pt2: no such file"),
        (["./absent"], "./absent: no such file"),
        (["absent:build"], "No module named 'absent'"),
        (["faulty.py"], "as in faulty.py:build"),
        (["faulty.py:absent"], "faulty.py has no function absent"),
        (["faulty.py:raises"], r"raises() raised: ValueError: no \x1b[31mweights here"),
        (["faulty.py:exits"], "exits() raised: SystemExit"),
        (["faulty.py:only_model"], "returned Linear; it must return (model, inputs)"),
        (["faulty.py:swapped"], "returned (Tensor, Linear)"),
        (["faulty.py:wrong_shape"], "the model raised: RuntimeError("),
        (["faulty.py:reads_values"], "reads the values of tensors"),
        (["faulty.py:reads_values", "--verify"], "returned meta tensors"),
        (["broken.py:build"], "cannot import broken.py: SyntaxError"),
        (["text.pt2"], "is not an archive from torch.export.save"),
        (["other.pt2"], "cannot load other.pt2"),
        ([SOUND, "--length", 3], "sound() has no parameter `length`"),
        ([SOUND, "--decode", "--train"], "exclude each other"),
        ([SOUND, "--min-coverage", 90], "a share from 0 to 1"),
        ([SOUND, "--min-coverage", "nan"], "a share from 0 to 1"),
        ([SOUND, "--disable", "rope"], "names 'rope'"),
        ([SOUND, "--bench", "--device", "hip"], "this machine has no hip device"),
        ([SOUND, "--html", "absent/page.html"], "there is no folder absent"),
        ([SOUND, "--html", "faulty.py"], "exists, and is not a page"),
    ],
)
def test_bad_input_gets_one_line(cli, arguments, message):
    Path("faulty.py").write_text(FAULTY)
    Path("broken.py").write_text("def build(:")
    Path("text.pt2").write_text("text")
    with zipfile.ZipFile("other.pt2", "w") as archive:
        archive.writestr("name", "contents")
    assert message in cli("report", *arguments).refusal


def test_verbose_shows_the_traceback(cli):
    Path("faulty.py").write_text(FAULTY)
    outcome = cli("report", "faulty.py:raises", "--verbose")
    assert outcome.status == 2 and 'faulty.py", line 4, in raises' in outcome.err


def test_only_fusedks_own_warnings_pass(recwarn):
    with noise(shown=False):
        warnings.warn("a model's remark", stacklevel=1)
        warnings.warn("fusedk does not use this cache", stacklevel=1)
    assert [str(each.message) for each in recwarn] == ["fusedk does not use this cache"]


def test_doctor_says_what_is_missing_and_how_to_get_it(cli, monkeypatch):
    healthy = cli("doctor")
    assert healthy.status == 0 and torch.__version__ in healthy.out
    Path("file").touch()
    monkeypatch.setenv("FUSEDK_CACHE_DIR", "file/cache")
    monkeypatch.setenv("FUSEDK_KERNELS", "fastest")
    monkeypatch.setenv("CXX", "absent++")
    ill = cli("doctor")
    assert ill.status == 1 and ill.out.startswith("To fix: C++ compiler, cache, environment.")
    assert "Inductor needs absent++" in ill.out and "set FUSEDK_CACHE_DIR" in ill.out


def test_clearing_the_cache_deletes_only_kernels(cli, monkeypatch, tmp_path):
    monkeypatch.setenv("FUSEDK_CACHE_DIR", str(tmp_path))
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path / "unpacked"))  # Also searched.
    assert "0 kernels" in cli("cache", "info").out
    for key in "ab":
        cached([key], lambda: bytes(968))
    bystander = next(tmp_path.glob("kernels/*")) / "notes.txt"
    bystander.touch()
    assert cli("cache", "info").out == f"{tmp_path}: 2 kernels, 2 kB\n"
    assert cli("cache", "clear").out.startswith("Deleted 2 kernels")
    assert [path for path in tmp_path.rglob("*") if path.is_file()] == [bystander]
