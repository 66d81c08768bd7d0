"""An Apple GPU: a stand-in for `torch.mps.compile_shader`, with metal/library.h."""

import ctypes
import re
from functools import cache
from pathlib import Path
from types import SimpleNamespace

import torch
from torch.utils._cpp_embed_headers import _embed_headers

from fusedk.lowering.runtime.metal import MetalRuntime
from support.emulator.building import allow, build, drivers
from support.toolchains import clang

BUFFERS, SHARED_BYTES, INLINE_BYTES = 31, 32 * 1024, 4096
LIBRARY = ["-includemetal/library.h", "-w"]
CHECKED = ["-fsanitize=kernel-address", "-mllvm", "-asan-instrumentation-with-call-threshold=0"]
CHECKED += ["-mllvm", "-asan-stack=0", "-mllvm", "-asan-globals=0"]
CHECKED += ["-mllvm", "-asan-opt-globals=0", "-fno-unroll-loops"]
# From section 1.5.4 of the specification, and its list of types.
UNSUPPORTED = re.compile(
    r"\b(double|long long|goto|new|delete|noexcept|virtual|register|thread_local|try|throw|typeid"
    r"|dynamic_cast|std)\b|(?<!enum )\b(struct|class) (alignas\(\w+\) )?\w+ :[^:]|[^\0-\x7f]"
)
BUILT_IN = re.compile(r"^(\w+) (\w+) \[\[(\w+)\]\];", re.MULTILINE)
BINDING = re.compile(r"^(device .*\*) constant (\w+) \[\[buffer\((\d+)\)\]\];", re.MULTILINE)
KERNEL = re.compile(r"\[\[kernel, max_total_threads_per_threadgroup\((\d+)\)\]\]\nvoid (\w+)(.*)")


def without_attributes(source):
    """With torch's headers written out as torch does it, and Metal's attributes made into calls."""
    if found := UNSUPPORTED.search(source):
        raise SyntaxError(f"Metal does not support '{found[0]}'")
    lines = [f"{line}\n" for line in source.split("\n")]
    headers = Path(torch.__file__).parent / "include"
    # error.h takes one macro from common.h, whose rest needs far more of Metal's library.
    source = _embed_headers(lines, [headers], {str(headers / "c10/metal/common.h")})
    source = re.sub(r"#include <metal_\w+>", "", source)
    source = KERNEL.sub(r"kernel void \2\3", source)
    source = BUILT_IN.sub(r"#define \2 static_cast<\1>(attribute::\3())", source)
    return BINDING.sub(r"#define \2 static_cast<\1>(metal_buffer(\3))", source)


@cache
def compile_shader(source):
    text = without_attributes(source).replace("constant const char*", "const char*")  # Literals.
    text = text.replace("threadgroup Type name##_storage", "THREADGROUP_VARIABLE(Type, name)")
    text = re.sub(r'_Pragma\("clang loop .*"\)', "", text)  # Unrolling only slows the compiler.
    try:
        path = build(text, [clang(), "-xc++", "-std=c++14", "-O1"], *LIBRARY, *CHECKED, "-nostdlib")
    except RuntimeError as error:
        raise SyntaxError(str(error)) from None
    drivers()
    library = ctypes.CDLL(path)
    found = KERNEL.findall(source)
    return SimpleNamespace(**{name: Pipeline(library[name], int(n), s) for n, name, s in found})


class Pipeline:
    thread_execution_width = 32

    def __init__(self, function, threads, signature):
        self.function, self.max_threads_per_threadgroup = function, threads
        self.indices = list(map(int, re.findall(r"\[\[buffer\((\d+)\)\]\]", signature)))
        if max(self.indices) >= BUFFERS:
            raise SyntaxError("'buffer' attribute parameter is out of bounds")
        if drivers().emulator_shared_bytes(function) > SHARED_BYTES:
            raise RuntimeError("Threadgroup memory size exceeds the maximum allowed")

    def __call__(self, *args, threads, group_size, error_buf_idx):
        assert len(threads) == len(group_size) == 2 and group_size[1] == 1
        assert group_size[0] <= self.max_threads_per_threadgroup and threads[0] % group_size[0] == 0
        bound = dict(enumerate(map(as_buffer, args)))
        errors = bound[error_buf_idx] = torch.zeros(4096, dtype=torch.int32)
        allow(*bound.values())
        table = ctypes.c_void_p * BUFFERS
        buffers = table(*(bound[i].data_ptr() if i in bound else None for i in range(BUFFERS)))
        arguments = table(*(bound[i].data_ptr() for i in self.indices))
        dispatch = drivers().metal_dispatch
        dispatch.restype = ctypes.c_char_p
        grid = (threads[0] // group_size[0], threads[1], group_size[0])
        failure = dispatch(self.function, buffers, arguments, *grid)
        if errors[0]:  # The first message follows the count and the names of a file and a function.
            failure = ctypes.string_at(errors.data_ptr() + 4 + 2 * 128)
        if failure:
            raise RuntimeError(failure.decode())


def as_buffer(argument):
    if isinstance(argument, torch.Tensor):
        return argument
    assert 0 < 8 * len(argument) <= INLINE_BYTES and all(isinstance(x, int) for x in argument)
    return torch.tensor(argument, dtype=torch.int64)


def emulated_metal():
    clang()
    return MetalRuntime(40, compile_shader)
