"""Plans for one layer as a GEMV, with the epilogue of portable/few_rows/pointwise.h."""

from functools import partial

from torch import Tensor

from fusedk.lowering.codegen.source import Header
from fusedk.lowering.kernels.epilogue import NO_EPILOGUE, Epilogue
from fusedk.lowering.kernels.epilogue_params import activation_constants, matrix_epilogue
from fusedk.lowering.kernels.gemm import adapters, gemv, gemv_columns
from fusedk.lowering.kernels.gemm.expert_choices import DENSE, Chosen
from fusedk.lowering.kernels.gemm.formats import Layer, epilogue_of, layer_of
from fusedk.lowering.kernels.gemm.gemv import Output, plan_gemv
from fusedk.lowering.kernels.gemm.gemv_input import Input
from fusedk.lowering.kernels.gemm.weight_rows import layer_params
from fusedk.lowering.kernels.layouts import bit_mask, row_stride
from fusedk.lowering.kernels.records import Launch, Step
from fusedk.lowering.runtime.platform import Device
from fusedk.lowering.shapes import ceil_div


def _output(layer: Layer, y: Tensor, epilogue: Epilogue, block_pairs: int) -> Output:
    parts = layer.parts
    both = (parts[0], parts[-1])
    of_epilogue, tensors = matrix_epilogue(epilogue, y.dtype, 1)
    of_adapters, terms = adapters.described([part.adapters for part in both])
    constants = activation_constants(layer.activation) | of_epilogue | of_adapters
    constants |= {
        "FK_EPILOGUE": Header("portable/few_rows/pointwise.h"),
        "Out": y.dtype,
        "GATED": len(parts) == 2,
        "INTERLEAVED": layer.interleaved,
        "BIASES": bit_mask(part.bias is not None for part in both),
    }
    params = {
        "layers": list(map(layer_params, both)),
        "adapters": terms,
        "expert_strides": [
            {
                name: 0 if x is None else x.stride(0)
                for name, x in (
                    ("weight", part.matrix),
                    ("bias", part.bias),
                    ("scales", part.scales),
                )
            }
            for part in both
        ],
        "outputs": layer.outputs,
        "tensors": tensors,
        "y": y,
        "y_stride": row_stride(y, "the result"),
    }
    blocks = ceil_div(layer.outputs * len(parts), 2 * block_pairs)
    return Output(constants, params, blocks, early=[part.bias for part in parts], may_persist=True)


def _plan(
    given: Input, layer: Layer, y: Tensor, epilogue: Epilogue, chosen: Chosen, device: Device
) -> Launch:
    output = partial(_output, layer, y, epilogue)
    if layer.weights[0].is_transposed:
        pairing = len(layer.parts) == 2, layer.interleaved
        return gemv_columns.plan_columns(given, layer.weights, output, device, chosen, *pairing)
    return plan_gemv(given, layer.parts, output, device, chosen=chosen)


def plan_layer(step: Step, device: Device, given: Input | None = None) -> list[Launch]:
    epilogue = epilogue_of(step, step.arguments.get("residual"))
    return [_plan(given or Input(step["x"]), layer_of(step), step.result, epilogue, DENSE, device)]


def plan_chosen(
    x: Tensor,
    layer: Layer,
    y: Tensor,
    chosen: Chosen,
    device: Device,
    epilogue: Epilogue = NO_EPILOGUE,
) -> Launch:
    """Plan a GEMV in which each row of `y` has the weights of its own expert."""
    return _plan(Input(x), layer, y, epilogue, chosen, device)


def cost(step: Step, device: Device) -> float:
    transposed = layer_of(step).weights[0].is_transposed
    return (gemv_columns.cost if transposed else gemv.cost)(step, device)
