"""The cache's files, among those that `torch.compiler.save_cache_artifacts` carries."""

import re

from fusedk.lowering.checks import expect
from fusedk.lowering.runtime import disk_cache
from fusedk.lowering.torch_internals import (
    CacheArtifact,
    CacheArtifactFactory,
    CacheArtifactManager,
)

_KEY = re.compile(r"(kernels|tuning)(/[\w-]+)+(\.json|\.trees)?")


@CacheArtifactFactory.register
class _CacheFile(CacheArtifact):
    @staticmethod
    def type() -> str:
        return "fusedk"

    def populate_cache(self) -> None:
        expect(_KEY.fullmatch(self.key), f"{self.key!r} is no file of fusedk's cache")
        disk_cache.publish(disk_cache.cache_directory() / self.key, self.content)


def _record(key: str, contents: bytes) -> None:
    if _KEY.fullmatch(key):  # A user may have put a result there under any name.
        CacheArtifactManager.record_artifact(_CacheFile.type(), key, contents)


disk_cache.LISTENERS.append(_record)
