"""Plans for portable/elementwise.cu."""

import torch

from fusedk.lowering import ops
from fusedk.lowering.codegen.source import Constant, Enumerator
from fusedk.lowering.kernels.layouts import as_rows, widest_vector
from fusedk.lowering.kernels.records import Launch, Step
from fusedk.lowering.kernels.table import Kernel, enter
from fusedk.lowering.runtime.platform import Device
from fusedk.lowering.shapes import ceil_div

_THREADS = 256


def plan_elementwise(step: Step, device: Device) -> list[Launch]:
    """Plan an `add`, a `multiply` or a `fill`."""
    given = {"result": step.result} | ({} if step.op is ops.fill else step.operands)
    tensors = [torch.atleast_1d(x) for x in given.values()]
    vector = widest_vector(tensors) if step.result.element_size() > 1 else 1
    rows = {name: x.unflatten(-1, (-1, vector)) for name, x in zip(given, tensors, strict=True)}
    rank, params = as_rows(result=rows["result"], x=rows.get("x"), y=rows.get("y"))
    constants: dict[str, Constant] = {
        "T": step.result.dtype,
        "OPERATION": Enumerator("Operation", step.op.name),
        "RANK": rank,
        "VECTOR": vector,
        "THREADS": _THREADS,
    }
    params["value"] = float(step.arguments.get("value", 0))
    blocks = ceil_div(params["shape"]["rows"], _THREADS)
    return [Launch("portable/elementwise", constants, params, blocks, _THREADS)]


enter([ops.add, ops.multiply, ops.fill], Kernel(plan_elementwise))
