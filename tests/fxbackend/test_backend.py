import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from torch._dynamo.utils import counters
from torch._inductor.utils import fresh_cache

from fusedk import handover


def block(x, weight):
    return F.linear(F.rms_norm(x, x.shape[-1:]), weight)


def test_the_backend_needs_no_import():
    program = (
        "import sys, torch; x = torch.ones(2, 4);"
        "f = torch.compile(torch.nn.RMSNorm(4), backend='fusedk', options={'remainder': 'aten'});"
        "print(f(x).sum().round().item(), 'fusedk' in sys.modules)"
    )
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert done.stdout.split() == ["8.0", "True"], done.stderr


@pytest.mark.parametrize(
    "settings", [{"mode": "reduce-overhead"}, {"options": {"mode": "max-autotune"}}]
)
def test_modes(device, settings):
    x, weight = torch.randn(3, 16, device=device), torch.randn(8, 16, device=device)
    compiled = torch.compile(block, backend="fusedk", **settings)
    for _ in range(3):  # A CUDA graph is warmed up, recorded, then replayed.
        torch.testing.assert_close(compiled(x.normal_(), weight), block(x, weight))


def test_an_unknown_option_lists_the_known_ones():
    compiled = torch.compile(block, backend="fusedk", options={"kernel": "own"})
    with pytest.raises(Exception, match=r"no option 'kernel'; it has \['mode', 'kernels'"):
        compiled(torch.ones(1, 4), torch.ones(4, 4))


def test_torch_caches_serve_only_the_same_sources_and_options(monkeypatch):
    def is_cached(**options):
        torch.compiler.reset()
        counters.clear()
        torch.compile(F.linear, backend="fusedk", options=options)(*torch.ones(2, 4, 4))
        return counters["inductor"]["fxgraph_cache_miss"] == 0

    with fresh_cache():
        assert [is_cached(), is_cached(), is_cached(kernels="own")] == [False, True, False]
        monkeypatch.setattr(handover, "sources_digest", lambda *_: "another version")
        assert not is_cached()


def test_a_torch_that_lacks_an_optional_hook_still_compiles(monkeypatch):
    monkeypatch.setattr("fusedk.handover.size_asserts._HOOKS", ["a_method_that_has_been_renamed"])
    x, weight = torch.randn(2, 8, 8)
    got = torch.compile(lambda: torch.nn.functional.linear(x, weight), backend="fusedk")()
    torch.testing.assert_close(got, x @ weight.T)
