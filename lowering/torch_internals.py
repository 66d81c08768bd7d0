"""Every private name of torch's that fusedk uses, so that a new version is met in one place.

Only the handover to Inductor has more: it patches that compiler, and so lives beside its hooks.
"""

import dis
import os
import threading
import traceback
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import lru_cache
from types import CodeType
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, fx
from torch._decomp import decomposition_table
from torch._dispatch.python import enable_python_dispatcher
from torch._guards import TracingContext
from torch._ops import HigherOrderOperator, OpOverload, OpOverloadPacket
from torch._subclasses.fake_tensor import (
    DataDependentOutputException,
    DynamicOutputShapeException,
    FakeTensor,
    FakeTensorMode,
    is_fake,
    unset_fake_temporarily,
)
from torch.amp.autocast_mode import _enter_autocast as enter_autocast
from torch.amp.autocast_mode import _exit_autocast as exit_autocast
from torch.autograd import forward_ad
from torch.compiler._cache import CacheArtifact, CacheArtifactManager
from torch.utils._mode_utils import no_dispatch
from torch.utils._python_dispatch import TorchDispatchMode, is_traceable_wrapper_subclass
from torch.utils._python_dispatch import _disable_current_modes as without_dispatch_modes
from torch.utils._python_dispatch import _pop_mode_temporarily as without_innermost_mode
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map_only, tree_unflatten
from torch.utils._sympy.functions import FloorDiv

__all__ = [
    "DataDependentOutputException",
    "DynamicOutputShapeException",
    "FakeTensor",
    "FakeTensorMode",
    "FloorDiv",
    "HigherOrderOperator",
    "OpOverload",
    "OpOverloadPacket",
    "TorchDispatchMode",
    "TracingContext",
    "decomposition_table",
    "enable_python_dispatcher",
    "enter_autocast",
    "exit_autocast",
    "is_fake",
    "is_traceable_wrapper_subclass",
    "no_dispatch",
    "tree_flatten",
    "tree_leaves",
    "tree_map_only",
    "tree_unflatten",
    "unset_fake_temporarily",
    "without_dispatch_modes",
    "without_innermost_mode",
]

GRAPH_BREAK_LOGGER = "torch._dynamo.symbolic_convert.__graph_breaks"
_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd
EXTENSION_PATH: str = torch._C.__file__
log_api_usage = torch._C._log_api_usage_once
assert_on_device = torch._assert_async
grouped_mm, scaled_mm, scaled_grouped_mm = (
    torch._grouped_mm,
    torch._scaled_mm,
    torch._scaled_grouped_mm,
)


@contextmanager
def without_modes() -> Iterator[None]:
    """Hide the work within from the caller's modes, such as a default device or a profiler."""
    with torch._C.DisableTorchFunction(), without_dispatch_modes():
        yield


def without_autocast() -> AbstractContextManager[Any]:
    return torch._C._DisableAutocast()


@contextmanager
def with_autograd() -> Iterator[None]:
    """Record gradients within an op's implementation, which runs below autograd."""
    keys = torch._C.DispatchKey
    with (
        torch._C._SetExcludeDispatchKeyGuard(keys.AutogradFunctionality, False),
        torch._C._SetExcludeDispatchKeyGuard(keys.ADInplaceOrView, False),
        torch.enable_grad(),
    ):
        yield


def below_view_tracking() -> AbstractContextManager[Any]:
    return torch._C._AutoDispatchBelowADInplaceOrView()


def schema_of(op: Any) -> torch.FunctionSchema:
    return op._schema  # type: ignore[no-any-return]


def is_composite(op: "OpOverload[..., Any]") -> bool:
    """Whether torch writes it in other ops."""
    return torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), _COMPOSITE)


def run_composite(op: "OpOverload[..., Any]", /, *args: Any, **kwargs: Any) -> Any:
    """As those other ops, which a dispatch mode then sees."""
    return op._op_dk(_COMPOSITE, *args, **kwargs)


def is_erased(node: fx.Node) -> bool:
    return node._erased


def start_of(graph: fx.Graph) -> fx.Node:
    """What stands before its first node."""
    return graph._root


def storage_of(tensor: Tensor) -> int:
    """A key that a tensor shares with its views."""
    return int(tensor.untyped_storage()._cdata)


def is_view_of_another(tensor: Tensor) -> bool:
    return tensor._is_view()


def is_compiled(model: torch.nn.Module) -> bool:
    """Whether it came from `torch.compile`, or `Module.compile` was called on it."""
    return "_orig_mod" in model._modules or model._compiled_call_impl is not None


def local_shard(distributed: Any) -> Any:
    return distributed._local_tensor


def in_forward_mode() -> bool:
    """Whether forward-mode differentiation has a level open."""
    return forward_ad._current_level >= 0


def backward_pass_number() -> int:
    """The number of the backward pass that is running, or -1."""
    return torch._C._current_graph_task_id()


def after_backward_pass(callback: Any) -> None:
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def dtypes_without_onednn() -> tuple[torch.dtype, ...]:
    """The 16-bit dtypes whose products oneDNN does not take on this processor."""
    names = {
        torch.bfloat16: "_is_mkldnn_bf16_supported",
        torch.float16: "_is_mkldnn_fp16_supported",
    }
    has_onednn = torch.backends.mkldnn.is_available()
    return tuple(
        dtype
        for dtype, name in names.items()
        if not (has_onednn and getattr(torch.ops.mkldnn, name)())
    )


def raw_stream(device_index: int) -> int:
    """The handle of torch's current stream on a CUDA or ROCm device."""
    return torch._C._cuda_getCurrentRawStream(device_index)


class _BundledFile(CacheArtifact):
    """It is saved as this, and loaded as the class that torch has for the type."""

    @staticmethod
    def type() -> str:
        return "autotune"

    def populate_cache(self) -> None:
        raise TypeError("torch unpacks a bundle's files with a class of its own")


def add_file_to_bundle(path: str, contents: bytes) -> None:
    """Have `save_cache_artifacts` carry a file, to be unpacked at this path in Inductor's cache."""
    artifact = _BundledFile(path, contents)  # `record_artifact` would take only JSON.
    if artifact not in CacheArtifactManager._seen_artifacts:
        CacheArtifactManager._seen_artifacts.add(artifact)
        CacheArtifactManager._new_cache_artifacts[artifact.type()].append(artifact)


def files_in_bundle() -> dict[str, bytes]:
    """Those that were added, and the choices of Inductor's autotuner."""
    artifacts = list(CacheArtifactManager._seen_artifacts)
    return {x.key: x.content for x in artifacts if x.type() == _BundledFile.type()}


# Dynamo takes a second to import, so these import it when they are called.


def mark_varying(tensor: Tensor, *axes: int) -> Tensor:
    """Have these sizes traced as symbols from the first call on, where the code allows that."""
    for axis in axes:
        torch._dynamo.maybe_mark_dynamic(tensor, axis)
    return tensor


def mark_static(tensor: Tensor) -> None:
    """Let a CUDA graph write to the tensor where it lies."""
    torch._dynamo.mark_static_address(tensor, guard=False)


def versions_of(dictionaries: Iterable[dict[Any, Any]]) -> list[int]:
    """A number for each, which changes whenever it is written."""
    return list(map(torch._C._dynamo.guards.dict_version, dictionaries))


def tensor_tables_of(module: torch.nn.Module) -> list[dict[str, Any]]:
    return [module._parameters, module._buffers]


def children_of(module: torch.nn.Module) -> dict[str, Any]:
    """Unlike `named_children`, this has each name of a child that has several."""
    return module._modules


def hooks_of(module: torch.nn.Module) -> list[dict[int, Any]]:
    return [module._forward_hooks, module._forward_pre_hooks]


def own_tensor(module: Any, name: str, is_parameter: bool) -> Any:
    """A parameter or a buffer. Dynamo traces this in a fraction of the time of `getattr`."""
    return module._parameters[name] if is_parameter else module._buffers[name]


def frame_owner() -> object:
    """The `self` of the function that is being compiled."""
    from torch._dynamo.symbolic_convert import InstructionTranslator

    return InstructionTranslator.current_tx().f_locals.get("self")


def guard_forward_mode() -> None:
    """Have the frame compiled again if it is called within another `forward_ad.dual_level`."""
    from torch._dynamo.guards import GuardBuilder, install_guard
    from torch._dynamo.source import GlobalStateSource

    if TracingContext.try_get():
        install_guard(GlobalStateSource().make_guard(GuardBuilder.DUAL_LEVEL))


def watch_tracing(start: Callable[[Any], None], end: Callable[[Any], None]) -> None:
    """Have Dynamo call these around each compilation, until it is next reset."""
    from torch._dynamo.callback import callback_handler as callbacks

    if start not in callbacks.start_callbacks:
        callbacks.register_start_callback(start)
        callbacks.register_end_callback(end)


def backend_being_traced_for() -> object:
    """Dynamo does not tell its callbacks, but a frame above them holds it."""
    frames = (
        frame for frame, _ in traceback.walk_stack(None) if frame.f_code.co_name == "_compile"
    )
    backend = next((frame.f_locals.get("compiler_fn") for frame in frames), None)
    while inner := getattr(backend, "_torchdynamo_orig_backend", None):
        backend = inner
    return getattr(backend, "compiler_fn", backend)


def ddp_optimizer() -> Any:
    """The class that cuts a graph into buckets under DDP."""
    from torch._dynamo.backends.distributed import DDPOptimizer

    return DDPOptimizer


def backend_failure() -> Any:
    """The exception in which Dynamo wraps what a backend raises."""
    from torch._dynamo.exc import BackendCompilerFailed

    return BackendCompilerFailed


class _DynamicCalls:
    """Enter it around a call of what was compiled with `dynamic=True`.

    Such a call changes one of Dynamo's settings, and then puts back what it found. Torch 2.11
    shares those among threads, so calls that overlap would leave every later graph dynamic.
    """

    def __init__(self) -> None:
        self._lock, self._running, self._found = threading.Lock(), 0, True

    def __enter__(self) -> None:
        with self._lock:
            if not self._running:
                self._found = torch._dynamo.config.assume_static_by_default
            self._running += 1

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._running -= 1
            if not self._running:
                torch._dynamo.config.assume_static_by_default = self._found


DYNAMIC_CALLS = _DynamicCalls() if torch.__version__ < "2.13" else nullcontext()


def falls_back_random() -> bool:
    """Whether Inductor is set to draw the random numbers that eager would."""
    from torch._inductor import config

    return bool(config.fallback_random)


def inductor_cache_folder() -> str:
    """Torch's own function would create it."""
    from torch._inductor.runtime.cache_dir_utils import default_cache_dir

    return os.path.abspath(os.environ.get("TORCHINDUCTOR_CACHE_DIR", default_cache_dir()))


def is_compiling_ahead() -> bool:
    """Whether the backend was called by `aot_compile`, whose result may be saved."""
    from torch._functorch import config

    return bool(config.force_autograd_cache and config.bundled_autograd_cache)


def aot_compile_types() -> Any:
    """The module of the callables that `aot_compile` can save."""
    from torch._dynamo import aot_compile_types

    return aot_compile_types


def aot_compile_pickler() -> Any:
    """A class of pickler that takes closures too."""
    from torch._dynamo.aot_compile import AOTCompilePickler

    return AOTCompilePickler


def without_remote_autotune_cache() -> AbstractContextManager[Any]:
    """Inductor would hash Triton and build its driver with a C compiler, for that cache's key."""
    from torch._inductor.runtime import autotune_cache

    return patch.object(autotune_cache, "inductor_meta_from_config", dict, create=True)


def inductor_sources_in(entry: Any) -> list[str]:
    """The code of the forward and of any backward graph in what AOTAutograd saves."""
    return [x.result.source_code for x in (entry.compiled_fw, entry.compiled_bw) if x is not None]


def inductor_modes() -> list[str]:
    from torch._inductor import list_mode_options

    return list(list_mode_options())


def inductor_option_names() -> list[str]:
    from torch._inductor import list_options

    return list_options()


def inductor_settings(options: dict[str, Any]) -> dict[str, Any]:
    """The options as Inductor's own backend takes them. It raises if one has the wrong type."""
    return dict(sorted(torch._TorchCompileInductorWrapper(None, options, None).config.items()))


def traced_code(function: Any, arguments: dict[str, Any]) -> CodeType | None:
    """The bytecode that a call of the compiled function would run now, if it is traced already."""
    from torch._dynamo import eval_frame

    if eval_frame._stance != eval_frame.DynamoStance() or not hasattr(function, "__wrapped__"):
        return None
    entries = eval_frame._debug_get_cache_entry_list(function.__wrapped__.__code__)
    passing = (entry.code for entry in entries if entry.guard_manager.check(arguments))
    return next(passing, None)


@lru_cache(64)
def is_one_graph_with_one_result(code: CodeType) -> bool:
    loaded = (x.argrepr for x in dis.get_instructions(code) if x.opname.startswith("LOAD_FAST"))
    is_broken = any(name.startswith("__resume_at") for name in code.co_names)
    return not is_broken and sum("graph_out" in name for name in loaded) == 1
