"""A function from `aot_compile` loads as it was saved, or is refused in words."""

import pickle
import time
from unittest.mock import Mock

import pytest
import torch
import torch.nn.functional as F

from fusedk.lowering import ops
from fusedk.lowering.regions.program import Instruction, Program, Value
from fusedk.lowering.runtime.disk_cache import cached
from fusedk.lowering.runtime.driven import DrivenRuntime
from fusedk.saved_functions import SavedFunction
from support.machines import compiled_ahead, load_function, machine
from support.zoo import ZOO


def block(x, weight):
    return F.linear(F.rms_norm(x, x.shape[-1:]), weight)


def linear(x, weight):
    return F.linear(x, weight)


def writes(x, weight, state):
    return state.add_(block(x, weight))


def called(model, *args):
    return model(*args)


def logits(model, tokens):
    return model(tokens, use_cache=False).logits


def operands(rows=4):
    return torch.randn(rows, 64), torch.randn(32, 64)


def reloaded(function, folder):
    function.save_compiled_function(str(folder / "function"))
    return load_function(folder / "function")


@pytest.fixture(scope="module")
def file(tmp_path_factory):
    path = tmp_path_factory.mktemp("saved") / "function"
    with machine(path.parent):
        compiled_ahead(block, *operands()).save_compiled_function(str(path))
    return path


@pytest.fixture(autouse=True)
def own_caches(tmp_path):
    with machine(tmp_path):
        yield


@pytest.mark.parametrize(
    "options",
    [{"mode": "max-autotune"}, {"mode": "reduce-overhead"}, {"remainder": "aten"}],
    ids=str,
)
def test_it_runs_as_it_was_compiled(tmp_path, device, recorded, options):
    with torch.device(device):
        args = operands()
    function = compiled_ahead(block, *args, kernels="own", **options)
    loaded = reloaded(reloaded(function, tmp_path), tmp_path)
    for _ in range(3):
        torch.testing.assert_close(loaded(*args), block(*args), atol=1e-4, rtol=1e-4)
    assert recorded


def test_it_serves_other_sizes_only_if_it_was_compiled_for_them(tmp_path, file):
    loaded = reloaded(compiled_ahead(block, *operands(), dynamic=True), tmp_path)
    args = operands(rows=7)
    torch.testing.assert_close(loaded(*args), block(*args), atol=1e-4, rtol=1e-4)
    with pytest.raises(RuntimeError, match="GuardManager check failed"):
        load_function(file)(*args)


def test_it_writes_to_its_inputs(tmp_path):
    args, state = operands(), torch.zeros(4, 32)
    reloaded(compiled_ahead(writes, *args, state, remainder="aten"), tmp_path)(*args, state)
    torch.testing.assert_close(state, block(*args), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("remainder", ["inductor", "aten"])
@torch.no_grad()
def test_a_language_model_runs_with_the_weights_that_it_is_given(tmp_path, device, remainder):
    model, inputs = ZOO["llama"].build("sdpa", device)
    options = {
        "remainder": remainder,
        "guard_filter_fn": torch.compiler.keep_portable_guards_unsafe,
    }
    loaded = reloaded(compiled_ahead(logits, model, inputs["input_ids"], **options), tmp_path)
    args = ZOO["llama"].build("sdpa", device)[0], inputs["input_ids"]
    torch.testing.assert_close(loaded(*args), logits(*args), atol=1e-4, rtol=1e-4)


@torch.no_grad()
def test_it_takes_torchaos_weights(tmp_path):
    quantization = pytest.importorskip("torchao.quantization")
    model, x = torch.nn.Sequential(torch.nn.Linear(64, 32, bias=False)), torch.randn(4, 64)
    quantization.quantize_(model, quantization.Int8WeightOnlyConfig(version=2))
    options = {"guard_filter_fn": lambda guards: [False] * len(guards)}  # Torch cannot save them.
    loaded = reloaded(compiled_ahead(called, model, x, **options), tmp_path)
    torch.testing.assert_close(loaded(model, x), model(x), atol=1e-4, rtol=1e-4)


def test_it_has_a_first_derivative_and_refuses_a_second(tmp_path):
    x, weight = operands()
    function = compiled_ahead(linear, x.requires_grad_(), weight)
    function(x, weight)
    y = reloaded(function, tmp_path)(x, weight)
    (gradient,) = torch.autograd.grad(y, x, torch.ones_like(y), create_graph=True)
    torch.testing.assert_close(gradient, weight.sum(0).expand_as(x))
    with pytest.raises(RuntimeError, match="double backward"):
        gradient.sum().backward()


class SlowCompiler(DrivenRuntime):
    def load(self, call):
        return cached([call.source], lambda: time.sleep(0.3) or b"code")

    stream = None


def test_a_kernel_that_is_still_compiling_is_waited_for(tmp_path):
    function = compiled_ahead(block, *operands(), remainder="aten")
    runtime = SlowCompiler(None, None, proven=True)
    runtime.start_loading([Mock(source="source")])
    function.save_compiled_function(str(tmp_path / "function"))
    with machine(tmp_path / "second"):
        load_function(tmp_path / "function")
        assert cached(["source"], pytest.fail) == b"code"


@pytest.mark.parametrize(
    ("name", "value", "words"),
    [
        ("fusedk.saved_functions.sources_digest", lambda *_: "other", "version of fusedk"),
        ("torch.__version__", "other", "version of torch"),
        ("torch.backends.cpu.get_cpu_capability", lambda: "other", "device cpu"),
    ],
    ids=["fusedk", "torch", "vectors"],
)
def test_one_from_elsewhere_is_refused(file, monkeypatch, name, value, words):
    monkeypatch.setattr(name, value)
    with pytest.raises(RuntimeError, match=f"its {words}, and here that is .*other.*compile it"):
        load_function(file)


@pytest.mark.parametrize(("count", "here"), [(2, "an A100"), (1, "no GPU")])
def test_one_for_another_gpu_is_refused(monkeypatch, count, here):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: "an H100")
    data = SavedFunction.serialize_compile_artifacts(SavedFunction(abs, abs, ["cuda:1"], "auto"))
    assert SavedFunction.deserialize_compile_artifacts(data)(-1) == 1
    monkeypatch.setattr(torch.cuda, "device_count", lambda: count)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: "an A100")
    with pytest.raises(RuntimeError, match=f"an H100 as its device cuda:1, and here .* {here}"):
        SavedFunction.deserialize_compile_artifacts(data)


def test_a_damaged_one_is_refused(file, tmp_path):
    whole, damaged = file.read_bytes(), tmp_path / "damaged"
    damaged.write_bytes(whole.replace(b"empty_strided", b"empty_stridet", 1))
    with pytest.raises(RuntimeError, match="this saved function is damaged"):
        load_function(damaged)
    damaged.write_bytes(whole[: len(whole) // 2])
    with pytest.raises((pickle.UnpicklingError, EOFError)):
        load_function(damaged)


def test_a_launch_list_of_another_version_is_refused(monkeypatch):
    program = Program([Instruction(ops.rms_norm.opaque, [Value(0)], {})], [(1, 0)], "auto")
    with monkeypatch.context() as earlier:
        earlier.setattr("fusedk.lowering.regions.program.sources_digest", lambda _: "0" * 64)
        text = program.text()
    with pytest.raises(ValueError, match="another version of fusedk"):
        Program.parse(text)
