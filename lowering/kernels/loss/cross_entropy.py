"""Plans for portable/cross_entropy.cu."""

from torch import Tensor

from fusedk.lowering import ops
from fusedk.lowering.codegen.source import Constant
from fusedk.lowering.kernels.layouts import VECTOR_BYTES, as_rows, power_of_two_above
from fusedk.lowering.kernels.records import Launch, Step, supported
from fusedk.lowering.kernels.table import Kernel, Stock, enter
from fusedk.lowering.runtime.platform import Device
from fusedk.lowering.shapes import ceil_div

MANY_CLASSES = 1024  # With fewer, a block for each row has too little to do.


def loss_numbers(step: Step) -> dict[str, float]:
    """The options that the GPU's kernel and the CPU's both take as floats."""
    return {
        "smoothing": float(step["smoothing"]),
        "scale": float(step["scale"]),
        "cap": float(step["cap"] or 0),
        "gain": float(step.arguments.get("gain", 1)),
    }


def plan_cross_entropy(step: Step, device: Device, bound: Tensor | None = None) -> list[Launch]:
    logits, (losses, *kept) = step["logits"], step.results
    classes = logits.shape[-1]
    supported(classes < 2**30, "there are too many classes")
    if not losses.numel():
        return []
    rank, params = as_rows(
        logits=logits,
        labels=step["labels"][..., None],
        losses=losses[..., None],
        log_sum_exp=kept[0] if kept else None,
    )
    vector = VECTOR_BYTES // logits.itemsize if logits.stride(-1) == 1 else 1
    threads = min(max(power_of_two_above(ceil_div(classes, 4 * vector)), 64), 1024)
    constants: dict[str, Constant] = {
        "T": logits.dtype,
        "RANK": rank,
        "VECTOR": vector,
        "THREADS": threads,
        "IN_PLACE": bool(step.op.writes),
        "SMOOTHED": step["smoothing"] != 0,
        "SCALED": step["scale"] != 1,
        "CAPPED": step["cap"] is not None,
    }
    params |= {
        "bound": bound,
        "misalignment": logits.storage_offset() % vector,
        "classes": classes,
        "ignore_index": step["ignore_index"],
        **loss_numbers(step),
    }
    return [Launch("portable/cross_entropy", constants, params, losses.numel(), threads)]


def _cost(step: Step, device: Device) -> float:
    logits, costs = step["logits"], device.architecture.costs
    wide = logits.shape[-1] >= MANY_CLASSES and logits.stride(-1) == 1
    return costs.one_pass if wide else costs.unfused


enter(
    [ops.cross_entropy, ops.cross_entropy_for_backward],
    Kernel(plan_cross_entropy, _cost, anchors=True),
    Stock(
        "Inductor is faster for few classes, or where they are not contiguous",
        lambda _, device: device.architecture.costs.inductor,
    ),
)
enter([ops.cross_entropy_in_place], Kernel(plan_cross_entropy))
