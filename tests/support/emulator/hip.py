"""An AMD GPU. The text that hiprtc would get is compiled with hip/builtins.h."""

import re
from contextlib import suppress
from functools import cache

from fusedk.lowering.runtime.hip import HipRuntime
from fusedk.lowering.runtime.platform import Unsupported
from support.emulator.building import KERNEL_GCC, allow, build, drivers

WAVES = {"gfx90a": 64, "gfx942": 64, "gfx1100": 32}
CHECKED = ["-fsanitize=kernel-address", "--param=asan-instrumentation-with-call-threshold=0"]
# The driver passes the bytes of the one parameter, which lie outside all that a kernel may read.
LAUNCH = """
extern "C" __attribute__((no_sanitize("kernel-address"))) void launch(const void* params) {{
  {entry}(*static_cast<const Params*>(params));
}}
"""


@cache
def code_object(source, architecture, wave):
    entry = re.search(r"^FK_KERNEL\((\w+)", source, re.MULTILINE)[1]
    macros = [f"-D__{architecture}__", f"-DEMULATED_WAVE={wave}"]
    macros += ["-D__GFX9__"] * architecture.startswith("gfx9")
    flags = [*macros, *CHECKED, "-includehip/builtins.h"]
    return build(source + LAUNCH.format(entry=entry), KERNEL_GCC, *flags).encode()


class EmulatedHip(HipRuntime):
    def __init__(self, architecture, wave=None, index=0):
        super().__init__(index, architecture, 304, drivers()._name)
        self.wave = wave or WAVES[architecture]

    def compile(self, source):
        with suppress(Unsupported):  # Where there is a hiprtc, it must take what runs here.
            super().compile(source)
        return code_object(source, self._architecture, self.wave)

    def stream(self):
        return 0

    def prepare(self, calls):
        launch = super().prepare(calls)

        def run(buffers, addresses):
            allow(*buffers)
            launch(buffers, addresses)

        return run
