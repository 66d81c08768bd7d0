"""A runtime that runs the real kernel sources, plans and launcher on CPU tensors."""

import ctypes
import subprocess
import tempfile
from functools import cache
from pathlib import Path

from fusedk import _C
from fusedk.lowering.runtime.cuda import compile_kernel, describe
from fusedk.lowering.runtime.disk_cache import cached, package_folder, sources_digest

HERE = Path(__file__).parent
# A misaligned vector would fault on a GPU, so it must not pass here.
FLAGS = ["-std=c++17", "-O1", "-w", "-fno-strict-aliasing", "-fsanitize=alignment"]
FLAGS += ["-fsanitize-undefined-trap-on-error", "-shared", "-fPIC", "-fno-gnu-unique"]


@cache
def scratch():
    return tempfile.TemporaryDirectory(prefix="fusedk-emulator-")


def build(source, *flags):
    """The path of a shared library made from C++ text."""
    path = Path(tempfile.mkdtemp(dir=scratch().name), "library.so")
    includes = [f"-I{HERE}", f"-I{package_folder('fusedk.csrc')}"]

    def compile_source():
        command = ["g++", *FLAGS, *flags, *includes, "-xc++", "-", "-o", path]
        done = subprocess.run(command, input=source, text=True, capture_output=True)
        assert done.returncode == 0, done.stderr[:4000]
        return path.read_bytes()

    headers = [header.read_text() for header in sorted(HERE.rglob("*.h"))]
    key = [source, sources_digest("fusedk.csrc"), *headers, *FLAGS, *flags]
    path.write_bytes(cached(key, compile_source))
    return str(path)


@cache
def driver():
    path = build((HERE / "driver.cpp").read_text(), "-O2")
    ctypes.CDLL(path, ctypes.RTLD_GLOBAL)  # Kernels find the scheduler in it.
    return _C.Driver(path, 0)


@cache
def load(source, entry, shared_bytes):
    compile_kernel(source, "sm_90a")  # What runs here must also be valid CUDA.
    library = ctypes.CDLL(build(source, "-Wl,-Bsymbolic", "-includeplatform.h"))
    return ctypes.cast(library[entry], ctypes.c_void_p).value


class Emulator:
    """Has the features of an H100."""

    load = staticmethod(load)

    def __init__(self):
        self.device = describe((9, 0), multiprocessors=132)
        self.driver = driver()

    def stream(self):
        return 0
