"""Plans for one layer as a GEMV, with the epilogue of portable/few_rows/pointwise.h."""

from dataclasses import dataclass
from functools import partial

from torch import Tensor

from fusedk.lowering.codegen.source import Constant, Header
from fusedk.lowering.configs.choice import Choice, Rules
from fusedk.lowering.kernels.epilogue import NO_EPILOGUE, Epilogue
from fusedk.lowering.kernels.epilogue_params import activation_constants, matrix_epilogue
from fusedk.lowering.kernels.gemm.expert_choices import Chosen
from fusedk.lowering.kernels.gemm.formats import Layer, epilogue_of, layer_of
from fusedk.lowering.kernels.gemm.gemv import Output, layer_params, plan_gemv, weight_constants
from fusedk.lowering.kernels.layouts import VECTOR_BYTES, ceil_div, is_vectorised, row_stride
from fusedk.lowering.kernels.records import Launch, Step, supported
from fusedk.lowering.runtime.platform import Device

_STRIP_STAGES = 4
_STRIPS = {"warps": (4, 6, 8, 12, 16), "lanes": (4, 8, 16), "resident_blocks": (1, 2, 3, 4)}


def _output(layer: Layer, y: Tensor, epilogue: Epilogue, block_pairs: int) -> Output:
    parts = layer.parts
    both = (parts[0], parts[-1])
    of_epilogue, tensors = matrix_epilogue(epilogue, y.dtype, 1)
    constants = activation_constants(layer.activation) | of_epilogue
    constants |= {
        "FK_EPILOGUE": Header("portable/few_rows/pointwise.h"),
        "Out": y.dtype,
        "GATED": len(parts) == 2,
        "INTERLEAVED": layer.interleaved,
        "BIASES": sum(1 << index for index, part in enumerate(both) if part.bias is not None),
    }
    params = {
        "layers": list(map(layer_params, both)),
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
    return Output(constants, params, blocks, early=[part.bias for part in parts])


def plan_layer(step: Step, device: Device, norm: Step | None = None) -> list[Launch]:
    layer = layer_of(step)
    output = partial(_output, layer, step.result, epilogue_of(step, step.arguments.get("residual")))
    return [plan_gemv(step["x"], norm, layer.weights, output, device)]


def plan_chosen(
    x: Tensor,
    layer: Layer,
    y: Tensor,
    chosen: Chosen,
    device: Device,
    epilogue: Epilogue = NO_EPILOGUE,
) -> Launch:
    """Plan a GEMV in which each row of `y` has the weights of its own expert."""
    matrix = layer.weights[0].matrix
    if matrix.stride(-1) != 1 and matrix.shape[-1] > 1:
        return _plan_columns(x, layer, y, chosen, epilogue, device)
    output = partial(_output, layer, y, epilogue)
    return plan_gemv(x, None, layer.parts, output, device, chosen=chosen)


@dataclass(frozen=True)
class Strip:
    warps: int
    lanes: int  # Across it.
    resident_blocks: int


def _strip_choice(x: Tensor, layer: Layer, y: Tensor, vector: int, device: Device) -> Choice[Strip]:
    def rules(strip: Strip) -> Rules:
        yield strip.lanes * vector <= 64 * strip.warps, "a pair of results needs a thread"

    depth, warp_depth = x.shape[1], 32 // 8 * _STRIP_STAGES
    batches = ceil_div(depth, 12 * warp_depth)  # The last one is nearly full.
    kind = {"rows": x.dtype, "gated": len(layer.parts) == 2}
    return Choice(
        *("few columns", kind, {"rows": len(y), "depth": depth, "outputs": layer.outputs}, device),
        default=Strip(ceil_div(depth, batches * warp_depth), 8, 3),
        space=_STRIPS,
        rules=rules,
        is_sensible=lambda strip: 12 <= strip.warps * strip.resident_blocks <= 48,
    )


def _plan_columns(
    x: Tensor, layer: Layer, y: Tensor, chosen: Chosen, epilogue: Epilogue, device: Device
) -> Launch:
    """Plan portable/few_columns.cu, the GEMV for experts' weights that are stored transposed."""
    matrices = [weight.matrix for weight in layer.weights]
    depth, vector = x.shape[1], VECTOR_BYTES // matrices[0].element_size()
    choice = _strip_choice(x, layer, y, vector, device)
    strip = choice.config
    aligned = is_vectorised(x, _STRIP_STAGES) and all(is_vectorised(w.mT, vector) for w in matrices)
    supported(aligned and depth < 2**30, "the rows are not aligned, or too long")
    output = _output(layer, y, epilogue, strip.lanes * vector // 2)
    constants: dict[str, Constant] = {
        "T": x.dtype,
        "DEPTH": depth,
        "WARPS": strip.warps,
        "LANES": strip.lanes,
        "STAGES": _STRIP_STAGES,
        "RESIDENT_BLOCKS": strip.resident_blocks,
    }
    params = {
        "x": x,
        "row_stride": x.stride(0),
        "rows": len(y),
        "depth_strides": [matrices[0].stride(-1), matrices[-1].stride(-1)],
        "choices": chosen.params,
        "output": output.params,
    }
    return Launch(
        "portable/few_columns",
        constants | weight_constants(layer.weights) | chosen.constants | output.constants,
        params,
        output.blocks,
        32 * strip.warps,
        block_groups=len(y),
        early=chosen.early(*matrices, *output.early),
        waits_first=chosen.waits_first,
        choice=choice,
    )
