"""What `torch.compiler.save_cache_artifacts` carries of fusedk's cache."""

import copy
import os

import pytest
import torch
import torch.nn.functional as F
from torch._dynamo.utils import counters

import fusedk
from fusedk.lowering.configs import results
from fusedk.lowering.configs.results import Key, Result, results_for
from fusedk.lowering.runtime import bundles, cuda, disk_cache
from fusedk.lowering.runtime.disk_cache import cached
from fusedk.lowering.runtime.targets import GPUS
from support.machines import machine
from support.zoo import ZOO

H100 = GPUS["h100"]


def result(warps=4):
    return Result(Key("family", "kind", (("rows", 3),)), [({"warps": warps}, 1.5)])


def saved():
    return torch.compiler.save_cache_artifacts()[0]


@pytest.fixture
def bundle(tmp_path):
    """Of a kernel and a result. The test then runs on a machine that has neither."""
    with machine(tmp_path / "first"):
        cached(["source"], lambda: b"code")
        results_for(H100, "family").store(result())
        contents = saved()
    with machine(tmp_path / "second"):
        yield contents


def has_both():
    return cached(["source"], lambda: b"new") == b"code" and stored() == [result()]


def stored():
    return results_for(H100, "family").all()


def test_kernels_and_tuning_results_travel(bundle):
    torch.compiler.load_cache_artifacts(bundle)
    assert has_both()
    assert cached(["other source"], lambda: b"new") == b"new"
    assert results_for(GPUS["a100"], "family").all() == []


@pytest.mark.parametrize("origin", ["the cache", "a bundle"])
def test_what_was_only_read_travels_too(bundle, tmp_path, origin):
    with machine(tmp_path / ("first" if origin == "the cache" else "second")):
        results._loaded.cache_clear()
        if origin == "a bundle":
            torch.compiler.load_cache_artifacts(bundle)
        assert has_both()
        again = saved()
    with machine(tmp_path / "third"):
        torch.compiler.load_cache_artifacts(again)
        assert has_both()


def test_the_later_of_a_bundles_result_and_the_users_own_counts(bundle):
    results_for(H100, "family").store(result(warps=2))
    (own,) = results.user_folder().rglob("*.json")
    os.utime(own, (1, 1))
    torch.compiler.load_cache_artifacts(bundle)
    assert stored() == [result()]
    os.utime(disk_cache.copies_of(own)[1], (2, 2))
    results_for(H100, "family").store(result(warps=8))
    results._loaded.cache_clear()
    assert stored() == [result(warps=8)]


def test_a_bundle_needs_no_writable_cache(bundle, tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("FUSEDK_CACHE_DIR", str(tmp_path / "file" / "cache"))
    torch.compiler.load_cache_artifacts(bundle)
    assert has_both()


def test_a_kernel_travels_from_a_cache_that_is_not_used(tmp_path):
    with machine(tmp_path / "first"):
        (kernels := disk_cache.cache_directory() / "kernels" / "v1").mkdir(parents=True)
        kernels.chmod(0o777)
        with pytest.warns(UserWarning, match="other users can write"):
            cached(["source"], lambda: b"code")
        bundle = saved()
    with machine(tmp_path / "second"):
        torch.compiler.load_cache_artifacts(bundle)
        assert cached(["source"], pytest.fail) == b"code"


@pytest.mark.parametrize(("umask", "is_used"), [(0o022, True), (0o002, True), (0o000, False)])
def test_kernels_that_anyone_can_change_are_not_used(bundle, recwarn, umask, is_used):
    earlier = os.umask(umask)
    try:
        torch.compiler.load_cache_artifacts(bundle)
    finally:
        os.umask(earlier)
    assert has_both() == is_used
    assert any("other users can change" in str(x.message) for x in recwarn) != is_used


@pytest.mark.parametrize("damage", [lambda x: x[:-9], lambda x: x.replace(b"code", b"cOde")])
def test_a_damaged_bundle_is_not_loaded(bundle, damage):
    assert torch.compiler.load_cache_artifacts(damage(bundle)) is None
    assert cached(["source"], lambda: b"new") == b"new" and stored() == []


def test_files_that_are_damaged_once_unpacked_are_not_used(bundle):
    torch.compiler.load_cache_artifacts(bundle)
    for path in (x for x in bundles.folder().rglob("*") if x.is_file()):
        path.write_bytes(path.read_bytes()[:-3])
    assert cached(["source"], lambda: b"new") == b"new"
    with pytest.warns(UserWarning, match="ignores the tuning results"):
        assert stored() == []


def test_another_gpu_or_version_compiles_its_own_kernels(tmp_path, monkeypatch):
    pytest.importorskip("cuda.bindings")

    def kernels_built(architecture):
        cuda.compile_kernel("__global__ void nothing() {}", architecture)
        return len(disk_cache.stored_kernels())

    with machine(tmp_path / "first"):
        assert kernels_built("sm_90a") == 1
        bundle = saved()
    with machine(tmp_path / "second"):
        torch.compiler.load_cache_artifacts(bundle)
        assert [kernels_built("sm_90a"), kernels_built("sm_80")] == [0, 1]
        monkeypatch.setattr(cuda, "sources_digest", lambda _: "another version")
        assert kernels_built("sm_90a") == 2


@pytest.mark.parametrize(
    "changed", [None, "fusedk.handover.sources_digest", "fusedk.processors._processor"]
)
def test_a_graph_serves_only_the_same_version_and_processor(tmp_path, monkeypatch, changed):
    def is_cached():
        counters.clear()
        torch.compile(F.linear, backend="fusedk")(*torch.ones(2, 4, 4))
        return counters["inductor"]["fxgraph_cache_miss"] == 0

    with machine(tmp_path / "first"):
        assert not is_cached()
        bundle = saved()
    with machine(tmp_path / "second"):
        torch.compiler.load_cache_artifacts(bundle)
        if changed:
            monkeypatch.setattr(changed, lambda *_: "another")
        assert is_cached() == (changed is None)


def test_an_optimised_models_generate_compiles_no_graph(tmp_path, device):
    model, inputs = ZOO["llama"].build("sdpa", device)
    with machine(tmp_path / "first"):
        tokens = fusedk.optimize(copy.deepcopy(model)).generate(**inputs, max_new_tokens=4)
        bundle = saved()
    with machine(tmp_path / "second"):
        counters.clear()
        torch.compiler.load_cache_artifacts(bundle)
        assert fusedk.optimize(model).generate(**inputs, max_new_tokens=4).equal(tokens)
    assert counters["aot_autograd"]["autograd_cache_hit"] == counters["aot_autograd"]["total"] > 0
