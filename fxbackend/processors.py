"""The processors that Inductor's code for a graph is written for.

Its loops for a CPU step by the width of that CPU's vectors. Saved code is built again where it is
loaded, and with narrower vectors it would skip elements. Torch does not check for that.
"""

from collections.abc import Iterable

import torch
from torch import fx

from fusedk.lowering.graph.nodes import graphs_in, tensors_in, value_of


def devices_of(module: fx.GraphModule) -> list[str]:
    """A graph for a GPU may keep scalars on the host, which tie it to no kind of CPU."""
    values = [value_of(node) for body in graphs_in(module) for node in body.graph.nodes]
    return sorted({str(x.device) for x in tensors_in(values) if x.ndim or not x.is_cpu})


def processors(devices: Iterable[str]) -> dict[str, str]:
    """What this machine has as each of the devices."""
    return {device: _processor(torch.device(device)) for device in devices}


def _processor(device: torch.device) -> str:
    if device.type == "cpu":
        return f"a CPU with {torch.backends.cpu.get_cpu_capability()} vectors"
    if device.type != "cuda":
        return device.type
    is_present = (device.index or 0) < torch.cuda.device_count()
    return torch.cuda.get_device_name(device) if is_present else "no GPU"
