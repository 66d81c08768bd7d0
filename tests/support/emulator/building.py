"""Compiling C++ text into shared libraries, and the one that has the scheduler and the drivers."""

import ctypes
import subprocess
import tempfile
from functools import cache
from pathlib import Path

from fusedk.lowering.runtime.disk_cache import cached, package_folder, sources_digest

HERE = Path(__file__).parent
# A misaligned vector would fault on a GPU, so it must not pass here.
FLAGS = ["-fno-strict-aliasing", "-fsanitize=alignment", "-shared", "-fPIC"]
FLAGS += ["-fsanitize-undefined-trap-on-error", "-Wl,-Bsymbolic"]
GCC = ["g++", "-xc++", "-std=c++17", "-w", "-fno-gnu-unique"]
GCC += ["-D_GLIBCXX_INCLUDE_NEXT_C_HEADERS"]  # C++'s own math.h would be a third of each build.
# A kernel takes far longer to build than to run. It finds the C library in the process.
KERNEL_GCC = [*GCC, "-Og", "-pipe", "-U_GNU_SOURCE", "-fno-exceptions", "-fno-use-linker-plugin"]
KERNEL_GCC += ["-fno-asynchronous-unwind-tables", "-nostdlib"]


@cache
def scratch():
    return tempfile.TemporaryDirectory(prefix="fusedk-emulator-")


@cache
def own_sources():
    return [path.read_text() for path in sorted(HERE.rglob("*.[ch]*")) if path.suffix != ".pyc"]


def build(source, compiler, *flags):
    """The path of a shared library. Raises RuntimeError with the compiler's messages."""
    path = Path(tempfile.mkdtemp(dir=scratch().name), "library.so")
    includes = [f"-I{HERE}", f"-I{package_folder('fusedk.csrc')}"]

    def compile_source():
        command = [*compiler, *FLAGS, *flags, *includes, "-", "-o", path]
        done = subprocess.run(command, input=source, text=True, capture_output=True)
        if done.returncode:
            raise RuntimeError(done.stderr[:4000])
        return path.read_bytes()

    key = [source, sources_digest("fusedk.csrc"), *own_sources(), *compiler, *FLAGS, *flags]
    path.write_bytes(cached(key, compile_source))
    return str(path)


@cache
def drivers():
    source = "".join(f'#include "{path.name}"\n' for path in sorted(HERE.glob("*.cpp")))
    # A fortified longjmp refuses to change stacks.
    path = build(source, GCC, "-O2", "-U_FORTIFY_SOURCE")
    return ctypes.CDLL(path, ctypes.RTLD_GLOBAL)  # Kernels find the scheduler in it.


def allow(*tensors):
    """Let the next launches touch these tensors, from their first elements to their last."""
    ranges = []
    for x in tensors:
        last = sum((size - 1) * stride for size, stride in zip(x.shape, x.stride(), strict=True))
        ranges += [x.data_ptr(), (last + 1) * x.element_size() if x.numel() else 0]
    drivers().emulator_allow((ctypes.c_size_t * len(ranges))(*ranges), len(tensors))
