"""`fusedk doctor`: what this machine has, what it lacks, and how to get that."""

import os
import platform
import shutil
from collections.abc import Iterator
from importlib import metadata
from typing import NamedTuple

import torch
import typer

from fusedk.cli.bench import hardware
from fusedk.cli.cache import describe_cache
from fusedk.cli.errors import gist
from fusedk.cli.terminal import show
from fusedk.lowering.configs.results import results_for
from fusedk.lowering.regions import contests
from fusedk.lowering.runtime import hip
from fusedk.lowering.runtime.disk_cache import cache_directory
from fusedk.lowering.runtime.platform import Device, Unsupported, runtime_for
from fusedk.lowering.runtime.targets import default_device, platform_of
from fusedk.options import Options
from fusedk.report.tables import make_table

_OK, _ABSENT, _PROBLEM = "ok", "absent", "PROBLEM"


class _Check(NamedTuple):
    subject: str
    status: str
    detail: str


def doctor() -> None:
    """List versions, devices, compilers and the cache, and say what is missing."""
    checks = [*_packages(), *_devices(), *_compilers(), _cache(), _settings()]
    problems = [check.subject for check in checks if check.status == _PROBLEM]
    headline = (
        f"To fix: {', '.join(problems)}." if problems else "Nothing that is needed is missing."
    )
    show([headline], [make_table("This machine", "check, status, detail", checks, bool(problems))])
    raise typer.Exit(1 if problems else 0)


def _package(name: str, needed: bool, remedy: str) -> _Check:
    try:
        return _Check(name, _OK, metadata.version(name))
    except metadata.PackageNotFoundError:
        return _Check(name, _PROBLEM if needed else _ABSENT, remedy)


def _packages() -> Iterator[_Check]:
    yield _Check("python", _OK, f"{platform.python_version()} on {platform.platform()}")
    yield _Check("torch", _OK, torch.__version__)
    yield _package("fusedk", True, "torch finds the backend only once installed: pip install .")
    yield _package(
        "transformers", False, "for reports on Hugging Face models: pip install 'transformers>=5'"
    )


def _model_of(device: torch.device) -> str:
    if platform_of(device) != "cuda":
        return hardware(device)
    return "{}, compute capability {}.{}".format(
        hardware(device), *torch.cuda.get_device_capability(device)
    )


def _verdicts(device: Device) -> Iterator[_Check]:
    for result in results_for(device, contests.FAMILY).all() if device.name else ():
        times = (
            f"{'vendor' if x.get('vendor') else 'fusedk'} {us:.0f} µs" for x, us in result.timings
        )
        yield _Check("verdict", _OK, f"{result.key}: {', '.join(times)}")


def _devices() -> Iterator[_Check]:
    kind = default_device().type
    count = 0 if kind == "cpu" else torch.accelerator.device_count()
    for device in (torch.device("cpu"), *(torch.device(kind, index) for index in range(count))):
        try:
            described = runtime_for(device).device
            yield _Check(str(device), _OK, f"{_model_of(device)}: runs fusedk's kernels")
            yield from _verdicts(described)
        except Unsupported as reason:
            yield _Check(str(device), _OK, f"{hardware(device)}: stock ops run, since {reason}")
        except RuntimeError as error:
            yield _Check(str(device), _PROBLEM, gist(error))
    if not count:
        unseen = "torch sees none; check the driver and CUDA_VISIBLE_DEVICES"
        cpu_build = "this build of torch is for CPUs; pytorch.org/get-started has the others"
        yield _Check(
            "gpu", _ABSENT, unseen if torch.version.cuda or torch.version.hip else cpu_build
        )


def _host_compiler(language: str, variable: str, usual: list[str], need: str) -> _Check:
    names = [os.environ[variable]] if os.environ.get(variable) else usual
    path = next(filter(None, map(shutil.which, names)), None)
    remedy = (
        f"{need.format(' or '.join(names))}; install it, or name another in {variable}. "
        'The option remainder="aten" runs without one'
    )
    return _Check(f"{language} compiler", _OK if path else _PROBLEM, path or remedy)


def _compilers() -> Iterator[_Check]:
    usual = "clang++" if platform.system() == "Darwin" else "g++"
    yield _host_compiler("C++", "CXX", [usual], "Inductor needs {} for CPU code")
    gpu = platform_of(default_device())
    if gpu in ("cuda", "hip"):
        yield _package("triton", True, "Inductor needs it for GPU code: pip install triton")
        yield _host_compiler("C", "CC", ["gcc", "clang"], "Triton needs {} for its launchers")
    yield _hiprtc() if gpu == "hip" else _nvrtc(needed=gpu == "cuda")


def _hiprtc() -> _Check:
    try:
        return _Check("hiprtc", _OK, f"of HIP {torch.version.hip}, through {hip.hiprtc()._name}")
    except Unsupported as reason:
        return _Check("hiprtc", _PROBLEM, f"{reason}; set ROCM_PATH to where ROCm is")


def _nvrtc(needed: bool) -> _Check:
    try:
        from cuda.bindings import nvrtc

        _, major, minor = nvrtc.nvrtcVersion()
    except (ImportError, RuntimeError):
        remedy = "compiles the CUDA kernels: pip install cuda-bindings nvidia-cuda-nvrtc"
        return _Check("NVRTC", _PROBLEM if needed else _ABSENT, remedy)
    return _Check("NVRTC", _OK, f"{major}.{minor}")


def _cache() -> _Check:
    folder = cache_directory().absolute()
    nearest = next(path for path in (folder, *folder.parents) if os.path.exists(path))
    if nearest.is_dir() and os.access(nearest, os.W_OK):
        return _Check("cache", _OK, describe_cache())
    return _Check("cache", _PROBLEM, f"cannot write to {folder}; set FUSEDK_CACHE_DIR to a folder")


def _settings() -> _Check:
    try:
        Options.parse({})
    except ValueError as error:
        return _Check("environment", _PROBLEM, str(error))
    variables = [f"{k}={v}" for k, v in sorted(os.environ.items()) if k.startswith("FUSEDK_")]
    return _Check("environment", _OK, " ".join(variables) or "no FUSEDK_ variable is set")
