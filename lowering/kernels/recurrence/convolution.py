"""Plans for portable/short_convolution.cu and portable/convolution_step.cu."""

from typing import Any

from fusedk.lowering import ops
from fusedk.lowering.codegen.source import Constant
from fusedk.lowering.kernels.layouts import check_coalesced, widest_vector
from fusedk.lowering.kernels.records import Launch, Step, supported
from fusedk.lowering.kernels.recurrence.operands import four_axes
from fusedk.lowering.kernels.table import Kernel, enter
from fusedk.lowering.runtime.platform import Device
from fusedk.lowering.shapes import ceil_div

_THREADS = 128
_RUN, _MOST_CHANNELS = 16, 4  # A thread's tokens and channels, which fill its registers.


def _plan_many(step: Step, device: Device) -> list[Launch]:
    x, weight, bias = step["x"], step["weight"], step["bias"]
    batch, tokens, channels = x.shape
    is_dense = weight.is_contiguous() and (bias is None or bias.is_contiguous())
    supported(is_dense, "the weights are strided")
    check_coalesced([x])
    vector = widest_vector([x, step.result, weight.view(-1), bias], _MOST_CHANNELS)
    constants: dict[str, Constant] = {
        "T": x.dtype,
        "TAPS": weight.shape[1],
        "VECTOR": vector,
        "RUN": _RUN,
        "THREADS": _THREADS,
    }
    params = {
        "x": four_axes(x[:, :, None]),
        "output": four_axes(step.result[:, :, None]),
        "weight": weight,
        "bias": bias,
        "batch": batch,
        "tokens": tokens,
        "vectors": channels // vector,
    }
    blocks = ceil_div(batch * ceil_div(tokens, _RUN) * channels // vector, _THREADS)
    return [Launch("portable/short_convolution", constants, params, blocks, _THREADS)]


def window_constants(step: Step | None) -> dict[str, Constant]:
    if step is None:
        return {"TAPS": 1, "HISTORY": 1}
    return {"TAPS": step["weight"].shape[1], "HISTORY": step["history"].shape[2]}


def window_params(step: Step | None) -> dict[str, Any]:
    def of(name: str, *axes: Any) -> dict[str, Any]:
        return four_axes(None if step is None or step[name] is None else step[name][axes])

    return {
        **{name: of(name, slice(None), None) for name in ("history", "x")},
        **{name: of(name, None, None) for name in ("weight", "bias")},
    }


def _plan_step(step: Step, device: Device) -> list[Launch]:
    y = step.result
    supported(y.numel(), "its tensors are empty")
    constants = window_constants(step) | {"T": y.dtype, "THREADS": _THREADS}
    params = {"convolution": window_params(step), "output": y}
    params |= {"channels": y.shape[1], "elements": y.numel()}
    blocks = ceil_div(y.numel(), _THREADS)
    return [Launch("portable/convolution_step", constants, params, blocks, _THREADS)]


enter([ops.short_convolution], Kernel(_plan_many))
enter([ops.convolution_step], Kernel(_plan_step))
