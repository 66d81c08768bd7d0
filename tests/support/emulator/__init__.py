"""Runtimes that run the real kernel sources, plans and launcher on CPU tensors."""

from functools import partial

from support.emulator.cuda import EmulatedCuda
from support.emulator.hip import WAVES, EmulatedHip
from support.emulator.metal import emulated_metal

EMULATORS = {
    **{gpu: partial(EmulatedCuda, gpu) for gpu in ("h100", "a100", "rtx4090")},
    **{architecture: partial(EmulatedHip, architecture) for architecture in WAVES},
    "apple": emulated_metal,
}
