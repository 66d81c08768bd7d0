"""What one machine has timed goes with its saved files, so another times and compiles nothing."""

import pytest
import torch
import torch.nn.functional as F

from fusedk.lowering.configs import results
from fusedk.lowering.kernels.gemm import vendor
from fusedk.lowering.runtime.disk_cache import cache_directory
from support.machines import compiled_ahead, load_function, machine
from support.tensors import BF16


@pytest.fixture
def folder():
    """Results are stored where they usually are."""


def linear(x, weight):
    return F.linear(x, weight)


@pytest.mark.parametrize("way", ["bundle", "function"])
@pytest.mark.parametrize("timing", ["search", "contest"])
def test_nothing_is_timed_again(way, timing, request, runtime, clock, tmp_path, monkeypatch):
    options, rows = {"mode": "max-autotune-no-cudagraphs", "kernels": "own"}, 2
    if timing == "contest":
        request.getfixturevalue("ampere")
        monkeypatch.setattr(vendor, "SMALL", 0)
        options, rows = {}, 70
    args, file = (
        (torch.randn(rows, 64, dtype=BF16), torch.randn(96, 64, dtype=BF16)),
        tmp_path / way,
    )
    monkeypatch.setenv("FUSEDK_TUNE_SECONDS", "0.05")
    timed = clock(lambda launches: 100.0 if launches else 200.0)
    usual_kernels = cache_directory() / "kernels"

    def call(function):
        cache_directory().mkdir(parents=True)
        (cache_directory() / "kernels").symlink_to(usual_kernels)  # They take long to compile.
        monkeypatch.setattr(runtime, "_loaded", {})
        torch.testing.assert_close(function(*args), linear(*args), atol=0.1, rtol=0.02)
        return set(runtime._loaded)

    with machine(tmp_path / "first"):
        compiled = torch.compile(linear, backend="fusedk", options=options)
        function = compiled if way == "bundle" else compiled_ahead(linear, *args, **options)
        kernels = call(function)
        assert timed and list(results.user_folder().rglob("*.json"))
        if way == "bundle":
            file.write_bytes(torch.compiler.save_cache_artifacts()[0])
        else:
            function.save_compiled_function(str(file))
    timed.clear()
    with machine(tmp_path / "second"):
        if way == "bundle":
            torch.compiler.load_cache_artifacts(file.read_bytes())
        assert set() < call(compiled if way == "bundle" else load_function(file)) <= kernels
        assert not timed
