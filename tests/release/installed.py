"""What check.sh asks of an installed fusedk, with no package beside it that it does not require."""

import subprocess
import sys
from importlib import metadata
from pathlib import Path

import torch

from fusedk.lowering.runtime import cuda
from fusedk.selftest import layers

SOURCE = Path(__file__).parents[2]
INSTALLED_AS = {
    "fxbackend": "fusedk",
    "patterns": "fusedk/patterns",
    "lowering": "fusedk/lowering",
    "csrc": "fusedk/csrc",
}


def build():
    layer = torch.nn.TransformerEncoderLayer(64, 4, 128, batch_first=True, norm_first=True)
    encoder = torch.nn.TransformerEncoder(layer, 2, enable_nested_tensor=False)
    return encoder.eval(), torch.randn(2, 8, 64)


def check_files():
    """Each tracked file of the packages is installed, and besides those only the extension."""
    tracked = subprocess.check_output(["git", "ls-files", *INSTALLED_AS], cwd=SOURCE, text=True)
    paths = (path.partition("/") for path in tracked.splitlines())
    wanted = {f"{INSTALLED_AS[folder]}/{rest}" for folder, _, rest in paths}
    installed = {
        str(path)
        for path in metadata.files("fusedk")
        if path.suffix not in (".pyc", ".so") and not path.parts[0].endswith((".dist-info", ".."))
    }
    assert installed == wanted, f"missing: {wanted - installed}, stray: {installed - wanted}"


@torch.no_grad()
def check_compiling():
    model, x = build()
    compiled = torch.compile(model, backend="fusedk", options={"strict": "misses"})
    compiled(x)  # Profiling the compiler would take minutes.
    with torch.profiler.profile() as profile:
        y = compiled(x)
    assert "fusedk::run" in {event.name for event in profile.events()}
    torch.testing.assert_close(y, model(x))


def check_nvrtc():
    plan = layers.product.plan(torch.bfloat16, cuda.describe((9, 0), 132), "own")
    assert cuda.compile_kernel(plan.launches[0].source, "sm_90a").startswith(b"\x7fELF")


if __name__ == "__main__":
    check_files()
    check_compiling()
    if sys.platform == "linux":
        check_nvrtc()
