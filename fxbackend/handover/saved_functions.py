"""What the backend gives `aot_compile`: a graph that is saved with its kernels and tuning results.

A saved file names `SavedFunction`, so loading it imports fusedk. Every version must keep that name,
to refuse the files of the others in words.
"""

import hashlib
import io
import pickle
import platform
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx
from torch._dynamo.aot_compile import AOTCompilePickler
from torch._dynamo.aot_compile_types import (
    BundledAOTAutogradSerializableCallable,
    GraphModuleSerializableCallable,
    SerializableCallable,
)

from fusedk.handover.processors import processors
from fusedk.lowering.runtime import bundles
from fusedk.lowering.runtime.disk_cache import publish, sources_digest
from fusedk.lowering.runtime.driven import finish_loading

_DIGEST_BYTES = 32  # A file is the SHA-256 of its contents, then the contents.


@dataclass
class SavedFunction(SerializableCallable):
    run: Callable[..., Any]
    compiled: Callable[..., Any]  # The same without a search, which a loaded function never makes.
    devices: Sequence[str]

    def __call__(self, *args: Any) -> Any:
        return self.run(*args)

    @classmethod
    def serialize_compile_artifacts(cls, fn: "SavedFunction") -> bytes:
        finish_loading()
        _Pickler({}, code := io.BytesIO()).dump(fn.compiled)
        parts = fn.devices, _setting(fn.devices), bundles.used_files(), code.getvalue()
        contents = pickle.dumps(parts)
        return hashlib.sha256(contents).digest() + contents

    @classmethod
    def deserialize_compile_artifacts(cls, data: bytes) -> "SavedFunction":
        contents = data[_DIGEST_BYTES:]
        if hashlib.sha256(contents).digest() != data[:_DIGEST_BYTES]:
            raise RuntimeError("this saved function is damaged; copy or compile it again")
        devices, setting, *rest = pickle.loads(contents)
        for name, here in _setting(devices).items():
            if (there := setting.get(name)) != here:
                raise RuntimeError(
                    f"this function was saved with {there} as its {name}, and here that is {here};"
                    " compile it again"
                )
        files, code = rest
        for name, file in files.items():
            publish(bundles.folder() / name, file)
        compiled = pickle.loads(code)
        return cls(compiled, compiled, devices)


def _setting(devices: Sequence[str]) -> dict[str, str]:
    """Torch compares its own version and the GPU too, but only after it has run the file's code."""
    sources = sources_digest("fusedk", "fusedk.patterns", "fusedk.lowering")
    return {
        "version of fusedk": sources[:12],
        "version of torch": str(torch.__version__),
        "version of Python": platform.python_version(),
        **{f"device {name}": x for name, x in processors(devices).items()},
    }


class _Pickler(AOTCompilePickler):
    """Its base class pickles the closures that fusedk puts around a graph."""

    def reducer_override(self, obj: Any) -> Any:
        kind: Any
        if isinstance(module := getattr(obj, "__self__", None), fx.GraphModule):
            kind, obj = GraphModuleSerializableCallable, module
        elif not isinstance(obj, type) and callable(getattr(obj, "serialize", None)):
            kind = BundledAOTAutogradSerializableCallable
        else:
            return super().reducer_override(obj)
        return kind.deserialize_compile_artifacts, (kind.serialize_compile_artifacts(kind(obj)),)
