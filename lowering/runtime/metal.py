"""Metal: `torch.mps.compile_shader` compiles, and encodes launches into torch's own stream."""

import os
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from fusedk.lowering.architectures.apple import APPLE
from fusedk.lowering.codegen.metal import ERROR_BUFFER, metal_source
from fusedk.lowering.codegen.source import InBuffer
from fusedk.lowering.runtime.platform import Device, KernelCall, KernelError, Run, Unsupported

_WARP = 32
_ASSUMED_CORES = 8  # An M1's.


def describe(cores: int, name: str = "") -> Device:
    return Device(APPLE, cores, name=name)


class MetalRuntime:
    def __init__(self, cores: int, compile_shader: Callable[[str], Any], name: str = "") -> None:
        self.device, self.proven = describe(cores, name), False
        self._compile_shader = compile_shader
        self._pipelines: dict[str, Any] = {}  # Or why there is none.

    def prepare(self, calls: Sequence[KernelCall]) -> Run:
        launches = [(self._pipeline(c), c.words, _buffers(c), _options(c)) for c in calls]

        def run(buffers: Sequence[Tensor], _: Sequence[int]) -> None:
            # Torch copies the words into the command, and binds each tensor where it starts.
            for pipeline, words, bound, options in launches:
                pipeline(words, *[buffers[index] for index in bound], **options)

        return run

    def _pipeline(self, call: KernelCall) -> Any:
        source = metal_source(call.source, tuple(call.fields.items()), call.threads)
        if source not in self._pipelines:
            try:
                self._pipelines[source] = self._build(source, call)
            except (SyntaxError, RuntimeError) as error:
                self._pipelines[source] = f"{call.kernel} cannot be used: {error}"
        if isinstance(self._pipelines[source], str):
            raise KernelError(self._pipelines[source])
        return self._pipelines[source]

    def _build(self, source: str, call: KernelCall) -> Any:
        pipeline = getattr(self._compile_shader(source), call.entry)
        if pipeline.thread_execution_width != _WARP:
            raise KernelError(f"its SIMD-groups are {pipeline.thread_execution_width} wide")
        if pipeline.max_threads_per_threadgroup < call.threads:
            raise KernelError(f"this GPU cannot run {call.threads} of its threads together")
        return pipeline


def _buffers(call: KernelCall) -> list[int]:
    """Which of a run's buffers each of the kernel's is."""
    kinds = (kind for kind in call.fields.values() if isinstance(kind, InBuffer))
    return [
        *{kind: buffer for kind, (_, buffer) in zip(kinds, call.pointers, strict=True)}.values()
    ]


def _options(call: KernelCall) -> dict[str, Any]:
    threads = (call.blocks * call.threads, call.block_groups)
    return {"threads": threads, "group_size": (call.threads, 1), "error_buf_idx": ERROR_BUFFER}


def open_runtime(_: torch.device) -> MetalRuntime:
    if not (name := torch.backends.mps.get_name()).startswith("Apple"):
        raise Unsupported(f"fusedk does not know the GPU {name}")
    if not torch.backends.mps.is_macos_or_newer(15, 0):
        raise Unsupported("fusedk's Metal kernels need macOS 15 or later")
    if os.environ.get("PYTORCH_MPS_FAST_MATH", "0") != "0":
        raise Unsupported("fusedk's kernels need infinities, which PYTORCH_MPS_FAST_MATH forbids")
    cores = torch.backends.mps.get_core_count() or _ASSUMED_CORES  # A virtual machine reports 0.
    return MetalRuntime(cores, torch.mps.compile_shader, name)
