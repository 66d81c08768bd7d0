"""What the backend gives `aot_compile`: a graph that is saved with its kernels and tuning results.

A saved file names `SavedFunction`, so loading it imports fusedk. Every version must keep that name,
to refuse the files of the others in words.
"""

import hashlib
import io
import pickle
import platform
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import Any

import torch
from torch import fx

from fusedk.collector import collector_paused
from fusedk.lowering.graph.nodes import graphs_in
from fusedk.lowering.ops.definition import define_overloads
from fusedk.lowering.ops.policy import Policy
from fusedk.lowering.runtime import bundles
from fusedk.lowering.runtime.disk_cache import publish, sources_digest
from fusedk.lowering.runtime.driven import finish_loading
from fusedk.lowering.torch_internals import (
    aot_compile_pickler,
    aot_compile_types,
    inductor_cache_folder,
    inductor_sources_in,
    without_remote_autotune_cache,
)
from fusedk.processors import processors

_TYPES = aot_compile_types()
_BY_INDUCTOR = _TYPES.BundledAOTAutogradSerializableCallable
_OP_BY_OP = _TYPES.GraphModuleSerializableCallable
# Such an op may be one that only compiling defines, which takes long to import and to set up.
_OP_OUTSIDE_A_LIST = re.compile(r"(torch\.ops\.fusedk\.|fusedk::)(?!run\b)")
_DIGEST_BYTES = 32  # A file is the SHA-256 of its contents, then the contents.


@dataclass
class SavedFunction(_TYPES.SerializableCallable):  # type: ignore[misc, name-defined]
    run: Callable[..., Any]
    compiled: Callable[..., Any]  # The same without a search, which a loaded function never makes.
    devices: Sequence[str]
    policy: Policy

    def __call__(self, *args: Any) -> Any:
        return self.run(*args)

    @classmethod
    def serialize_compile_artifacts(cls, fn: "SavedFunction") -> bytes:
        finish_loading()
        pickler = _Pickler({}, code := io.BytesIO())
        pickler.dump(fn.compiled)
        parts = bundles.used_files(), fn.policy, pickler.definers, code.getvalue()
        contents = pickle.dumps((fn.devices, _setting(fn.devices), *parts))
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
        files, policy, definers, code = rest
        for name, file in files.items():
            publish(Path(inductor_cache_folder(), name), file)
        with collector_paused():
            for name in definers:
                import_module(name)
                define_overloads(policy)
            with without_remote_autotune_cache():
                compiled = pickle.loads(code)
        return cls(compiled, compiled, devices, policy)


def _setting(devices: Sequence[str]) -> dict[str, str]:
    """Torch compares its own version and the GPU too, but only after it has run the file's code."""
    sources = sources_digest("fusedk", "fusedk.patterns", "fusedk.lowering")
    return {
        "version of fusedk": sources[:12],
        "version of torch": str(torch.__version__),
        "version of Python": platform.python_version(),
        **{f"device {name}": x for name, x in processors(devices).items()},
    }


class _Pickler(aot_compile_pickler()):  # type: ignore[misc]
    """Its base class pickles the closures that fusedk puts around a graph."""

    definers: tuple[str, ...] = ()  # The modules whose ops the graph may call.

    def reducer_override(self, obj: Any) -> Any:
        if isinstance(module := getattr(obj, "__self__", None), fx.GraphModule):
            self.definers += ("fusedk.registry",)
            return _forward_in, (_OP_BY_OP.serialize_compile_artifacts(_OP_BY_OP(_bare(module))),)
        if isinstance(obj, type) or not callable(getattr(obj, "serialize", None)):
            return super().reducer_override(obj)
        if any(map(_OP_OUTSIDE_A_LIST.search, inductor_sources_in(obj.serialize()))):
            self.definers += ("fusedk.handover",)
        data = _BY_INDUCTOR.serialize_compile_artifacts(_BY_INDUCTOR(obj))
        return _BY_INDUCTOR.deserialize_compile_artifacts, (data,)


def _bare(module: fx.GraphModule) -> fx.GraphModule:
    """The graph without the passes' notes, which do not pickle, and which nothing reads now."""
    for body in graphs_in(module):
        for holder in (body, *body.graph.nodes):
            holder.meta.clear()
    return module


def _forward_in(data: bytes) -> Any:
    return _OP_BY_OP.deserialize_compile_artifacts(data).graph_module.forward
