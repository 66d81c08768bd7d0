"""Plans for portable/norm_rows.cu."""

from torch import Tensor

from fusedk.lowering import ops
from fusedk.lowering.checks import FLOATS
from fusedk.lowering.codegen.source import Constant
from fusedk.lowering.expression.ir import Expression, inputs
from fusedk.lowering.kernels.epilogue import NO_EPILOGUE, Epilogue
from fusedk.lowering.kernels.epilogue_params import epilogue_constants, function_of, input_list
from fusedk.lowering.kernels.layouts import (
    as_rows,
    ceil_div,
    check_coalesced,
    shaped_like,
    widest_vector,
)
from fusedk.lowering.kernels.norm.affine import (
    affine_params,
    affine_tensors,
    affine_type,
    norm_kind,
)
from fusedk.lowering.kernels.norm.teams import MOST_THREADS, MOST_VALUES, choose_team, team_choice
from fusedk.lowering.kernels.pointwise.expressions import expression_of, is_pointwise
from fusedk.lowering.kernels.pointwise.quantise import Quantising
from fusedk.lowering.kernels.records import Launch, Step, supported
from fusedk.lowering.kernels.spans import count_to_choose_for
from fusedk.lowering.kernels.table import Kernel, enter
from fusedk.lowering.ops.blocks import FP8
from fusedk.lowering.runtime.platform import Device


def _epilogue_of(norm: Step) -> Epilogue:
    """The norm's epilogue, with its tensors in the shape of the norm's rows."""
    if norm.epilogue.is_empty:
        return NO_EPILOGUE
    own = norm.op.layout(norm.arguments)
    return norm.epilogue.viewed(lambda x: shaped_like(x, own))


def _first_stage(step: Step) -> tuple[Tensor, Step | None, Epilogue]:
    """The rows that a norm or a pointwise step starts from, the norm, and what follows that."""
    if not is_pointwise(step):
        supported(step.epilogue.kept is None, "the first of two norms stores only its result")
        return step["x"], step, _epilogue_of(step)
    expression, operands = expression_of(step)
    check_coalesced([*operands, step.result])
    floats = [index for index, x in enumerate(operands) if x.dtype in FLOATS]
    supported(floats, "the expression reads no floats")
    place = max(floats, key=lambda index: sum(map(bool, operands[index].stride())))
    x, *others = inputs(len(operands))
    reordered = Expression.of(expression(*others[:place], x, *others[place:]), len(operands))
    return operands[place], None, Epilogue(reordered, operands[:place] + operands[place + 1 :])


def plan_norm(
    norm: Step,
    device: Device,
    first: Step | None = None,
    stores_first: bool = False,
    quantising: Quantising | None = None,
    stores_norm: bool = True,
) -> list[Launch]:
    """Plan a norm, with any `first` step that gives its rows and any quantising after it."""
    x, first_norm, before = _first_stage(first) if first else (norm["x"], None, NO_EPILOGUE)
    after, y, width = _epilogue_of(norm), norm.result, x.shape[-1]
    total = first.result if first and stores_first else None
    kept = after.kept.tensor if after.kept else None
    vector = widest_vector([x, total, y, kept, *affine_tensors(first_norm), *affine_tensors(norm)])
    values, scales = (
        (to.view(*x.shape[:-1], -1) for to in (quantising.values, quantising.scales))
        if quantising
        else (None, None)
    )
    tensors = {"x": x, "sum": total, "y": y if stores_norm else None, "kept": kept}
    tensors |= {"values": values, "scales": scales}
    for name, epilogue in (("first_inputs", before), ("inputs", after)):
        tensors |= {f"{name}[{i}]": x for i, x in enumerate(epilogue.inputs or [None])}
    rank, rows = as_rows(**tensors)
    count = rows["shape"]["rows"]
    kind = {"reads": x.dtype, "vector": vector, "adds": bool(before.inputs or after.inputs)}
    kind |= {"norms": 1 + bool(first_norm), "quantises": quantising and quantising.block}
    default = choose_team(width // vector, count_to_choose_for(count, device), device)
    choice = team_choice(kind, count, width, default, MOST_THREADS, device)
    team = choice.config.threads
    items = ceil_div(width, vector * team)
    supported(items * vector <= MOST_VALUES, f"rows are over {MOST_VALUES * MOST_THREADS} wide")
    threads = team if team > 32 else 128
    constants: dict[str, Constant] = {
        "In": x.dtype,
        "Sum": norm["x"].dtype,
        "Out": y.dtype,
        "FIRST_STAGE": first is not None,
        "FIRST_NORM": norm_kind(first_norm),
        "FirstAffine": affine_type(first_norm),
        "FirstInputs": input_list(before.inputs, vector),
        "first_epilogue_of": function_of(before.expression, before.rounding, norm["x"].dtype),
        "NORM": norm_kind(norm),
        "NormAffine": affine_type(norm),
        "Inputs": input_list(after.inputs, vector),
        **epilogue_constants(after, y.dtype),
        "RANK": rank,
        "VECTOR": vector,
        "ITEMS": items,
        "TEAM": team,
        "THREADS": threads,
        "QUANTISED_BLOCK": _quantised_block(quantising, vector, team, items) if quantising else 0,
        "FP4": False,
        "POWER_OF_TWO": quantising is not None and quantising.power_of_two,
    }
    params = rows | {"width": width, "first_affine": affine_params(first_norm)}
    params["affine"] = affine_params(norm)
    params["scaling"] = quantising.scaling if quantising else {"least_peak": 0.0, "given": None}
    blocks = ceil_div(count, threads // team)
    return [Launch("portable/norm_rows", constants, params, blocks, threads, choice=choice)]


def _quantised_block(to: Quantising, vector: int, team: int, items: int) -> int:
    rows, width = to.block
    supported(rows == 1 and to.values.dtype == FP8, "it is not fp8 in blocks of one row")
    supported(vector >= 4 and to.is_aligned, "the rows are not aligned")
    if width >= to.values.shape[-1]:
        return vector * team * items
    supported(width % vector == 0 and min(team, 32) % (width // vector) == 0, "blocks span warps")
    return width


enter([ops.rms_norm, ops.layer_norm], Kernel(plan_norm, takes_epilogue=True, stores_anywhere=True))
