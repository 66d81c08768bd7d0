"""The vendors' own compilers take every kernel. Neither needs a GPU."""

import re
from importlib.metadata import version

import pytest
import torch

from fusedk.lowering import ops
from fusedk.lowering.runtime import cuda, hip
from fusedk.lowering.runtime.targets import GPUS
from fusedk.selftest import SAMPLES
from support.emulator.hip import WAVES
from support.planning import meta, planner_of
from support.targets import TARGETS, launches_of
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


def stack_bytes(cubin):
    """The largest frame of any function, from the attribute EIATTR_FRAME_SIZE."""
    sizes = re.findall(rb"(?s)\x04\x11\x08\x00..\x00\x00(..\x00\x00)", cubin)
    return max(int.from_bytes(size, "little") for size in sizes)


@pytest.mark.parametrize("target", ["sm_80", "sm_86", "sm_89", "sm_100", "sm_120"])
def test_every_kernel_fits_registers_and_shared_memory(target):
    """One launch of each kernel is compiled, and all of those on mma.sync."""
    need_nvrtc()
    launches = [launch for sample in SAMPLES for launch in launches_of(sample, target)]
    room = TARGETS[target][0].architecture.most_shared_bytes
    assert all(launch.shared_bytes <= room for launch in launches)
    chosen = {x.source if x.kernel.startswith("ampere") else x.kernel: x for x in launches}
    frames = {x: stack_bytes(cuda.compile_kernel(x.source, target)) for x in chosen.values()}
    # Another version allocates registers otherwise, and may spill a few.
    most = 0 if version("nvidia-cuda-nvrtc").startswith("13.0.") else 16
    assert len(frames) > 50 and not {x.kernel: size for x, size in frames.items() if size > most}


@pytest.mark.parametrize("gpu", ["a100", "l4", "rtx5090", "b200"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_large_plans_fit_shared_memory(gpu, dtype):
    x, room = meta(4096, 4096, dtype=dtype), GPUS[gpu].architecture.most_shared_bytes
    heads = (meta(1, 8, 4096, width, dtype=dtype) for width in (64, 128, 256))
    calls = [(ops.linear, x, x), *((ops.attention, h, h, h) for h in heads)]
    launches = [launch for call in calls for launch in planner_of(*call)(GPUS[gpu])]
    assert "ampere/gemm" in (launch.kernel for launch in launches)
    assert 48 * 1024 < max(launch.shared_bytes for launch in launches) <= room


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


@pytest.mark.parametrize(
    ("tokens", "weight", "scales"),
    [
        (16, meta(4096, 4096), None),
        (16, meta(4096, 4096, dtype=torch.float8_e4m3fn), meta(32, 32, dtype=torch.float32)),
        (4, meta(4096, 128, 16, dtype=torch.uint8), meta(4096, 128, dtype=torch.uint8)),
    ],
    ids=["bfloat16", "fp8", "mxfp4"],
)
def test_the_gemv_spills_nothing_on_rdna(tokens, weight, scales):
    need_hiprtc()
    x = meta(tokens, 4096)
    call = (
        (ops.linear, x, weight) if scales is None else (ops.scaled_linear, x, None, weight, scales)
    )
    (launch,) = planner_of(*call)(hip.describe(64))
    code = hip.compile_kernel(hip.hip_source(launch.source), "gfx1201")
    assert launch.entry == "few_rows" and b".private_segment_fixed_size\0" in code


def test_nvrtc_says_why_it_refuses():
    need_nvrtc()
    with pytest.raises(RuntimeError, match=r'(?s)does not compile.*"missing" is undefined'):
        cuda.compile_kernel("int x = missing;", "sm_80")


def test_hiprtc_says_why_it_refuses():
    need_hiprtc()
    with pytest.raises(RuntimeError, match=r"(?s)does not compile.*identifier 'missing'"):
        hip.compile_kernel("int x = missing;", "gfx942:sramecc+:xnack-")
