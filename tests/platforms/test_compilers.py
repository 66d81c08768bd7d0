"""The vendors' own compilers take every kernel. Neither needs a GPU."""

import re

import pytest

from fusedk.lowering.runtime import cuda, hip
from fusedk.selftest import SAMPLES
from support.emulator.hip import WAVES
from support.targets import launches_of
from support.toolchains import need_hiprtc, need_nvrtc

PARTS = 4
each_sample = pytest.mark.parametrize("sample", SAMPLES, ids=lambda sample: sample.name)


def sources(sample, target):
    return {launch.source for launch in launches_of(sample, target)}


@each_sample
@pytest.mark.parametrize("target", ["sm_80", "sm_90a"])
def test_nvrtc(sample, target):
    need_nvrtc()
    for source in sources(sample, target):
        assert cuda.compile_kernel(source, target).startswith(b"\x7fELF")


def in_namespace(index, source):
    text = re.sub(r"(?m)^FK_KERNEL\(\w+", f"FK_KERNEL(kernel{index}", hip.hip_source(source))
    text = re.sub(r"(?<![\w>])::", f"space{index}::", text)
    return f"namespace space{index} {{\n{text}}}\n"


def code_object(source, target):
    need_hiprtc()
    code = hip.compile_kernel(source, target)
    # The metadata is MessagePack, where a small number is one byte.
    assert f"amdhsa--{target}".encode() in code
    assert b".wavefront_size" + bytes([WAVES[target]]) in code
    return code


@each_sample
def test_hiprtc(sample):
    for source in sources(sample, "gfx942"):
        code_object(hip.hip_source(source), "gfx942")


@pytest.mark.parametrize("part", range(PARTS))
@pytest.mark.parametrize("target", ["gfx90a", "gfx1100"])
def test_hiprtc_for_other_gpus(target, part):
    """Many kernels share a program, since starting hiprtc takes longer than most of them."""
    chosen = sorted({source for sample in SAMPLES for source in sources(sample, target)})[
        part::PARTS
    ]
    code = code_object("".join(in_namespace(*each) for each in enumerate(chosen)), target)
    assert all(f"kernel{i}.kd".encode() in code for i in range(len(chosen)))


def test_nvrtc_says_why_it_refuses():
    need_nvrtc()
    with pytest.raises(RuntimeError, match=r'(?s)does not compile.*"missing" is undefined'):
        cuda.compile_kernel("int x = missing;", "sm_80")


def test_hiprtc_says_why_it_refuses():
    need_hiprtc()
    with pytest.raises(RuntimeError, match=r"(?s)does not compile.*identifier 'missing'"):
        hip.compile_kernel("int x = missing;", "gfx942:sramecc+:xnack-")
