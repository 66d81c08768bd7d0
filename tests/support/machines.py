"""Standing in for another machine, whose caches are empty."""

from contextlib import contextmanager
from unittest.mock import patch

import pytest
import torch
from torch._inductor.utils import clear_caches
from torch.compiler._cache import CacheArtifactManager

from fusedk.lowering.regions.program import Program
from fusedk.lowering.runtime import bundles

CACHES = ("FUSEDK_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR")


def caches_in(folder):
    return {name: str(folder / name) for name in CACHES}


@contextmanager
def machine(folder):
    """Within this, the caches lie in the folder, and a bundle has only what is used from now on."""
    with (
        pytest.MonkeyPatch.context() as patches,
        CacheArtifactManager.with_fresh_cache(),
        patch.object(bundles, "_used", {}),
    ):
        for name, place in caches_in(folder).items():
            patches.setenv(name, place)
        torch.compiler.reset()
        Program.parse.cache_clear()
        clear_caches()
        yield
        clear_caches()


def compiled_ahead(function, *args, dynamic=None, **options):
    with torch._dynamo.config.patch(enable_aot_compile=True):
        settings = {"backend": "fusedk", "fullgraph": True, "dynamic": dynamic, "options": options}
        return torch.compile(function, **settings).aot_compile((args, {}))


def load_function(path):
    with path.open("rb") as file:
        return torch.compiler.load_compiled_function(file)
