"""Plans for portable/norm_gradients.cu."""

import torch

from fusedk.lowering import ops
from fusedk.lowering.codegen.source import Constant
from fusedk.lowering.kernels.epilogue import NO_EPILOGUE
from fusedk.lowering.kernels.epilogue_params import epilogue_constants, function_of, input_list
from fusedk.lowering.kernels.layouts import as_rows, power_of_two_above, widest_vector
from fusedk.lowering.kernels.norm.affine import affine_params, affine_tensors, affine_type
from fusedk.lowering.kernels.norm.rows import epilogue_of, first_stage
from fusedk.lowering.kernels.norm.teams import MOST_THREADS, MOST_VALUES, team_choice
from fusedk.lowering.kernels.pointwise.partials import plan_sum_of_partials
from fusedk.lowering.kernels.records import Launch, Step, supported
from fusedk.lowering.kernels.table import Kernel, enter
from fusedk.lowering.runtime.platform import Device
from fusedk.lowering.shapes import ceil_div

_MOST_THREADS = MOST_THREADS // 2  # On a multiprocessor, so that each has 128 registers.
_HELD_BYTES = 192  # The most that a thread should hold of a row's tensors and sums.


def plan_norm_gradients(
    of_x: Step | None,
    of_weights: Step | None,
    device: Device,
    first: Step | None = None,
    stores_first: bool = False,
) -> list[Launch]:
    """Plan either or both of a norm's gradients, with any `first` step that gives `incoming`."""
    step = of_x or of_weights
    assert step is not None
    x, width = step["x"], step["x"].shape[-1]
    supported(x.numel(), "its tensors are empty")
    given, _, before = first_stage(first) if first else (step["incoming"], None, NO_EPILOGUE)
    after = epilogue_of(of_x) if of_x else NO_EPILOGUE
    stored = {
        "sum": step["incoming"] if stores_first else None,
        "of_x": of_x.result if of_x else None,
        "kept": after.kept.tensor if after.kept else None,
    }
    vector = widest_vector([x, given, *stored.values(), *affine_tensors(step)])
    inputs = {
        f"{name}[{index}]": tensor
        for name, epilogue in (("first_inputs", before), ("inputs", after))
        for index, tensor in enumerate(epilogue.inputs or [None])
    }
    rank, params = as_rows(x=x, incoming=given, **stored, **inputs)

    sums = of_weights.results if of_weights else ()
    held = sum(t.itemsize for t in (x, given, *before.inputs, *after.inputs))
    held += 4 * sum(bool(total.numel()) for total in sums)
    items = max(_HELD_BYTES // (held * vector), 1)
    default = min(power_of_two_above(ceil_div(width, items * vector)), _MOST_THREADS)
    kind = {"gradients": True, "reads": x.dtype, "vector": vector}
    choice = team_choice(kind, x.numel() // width, width, default, _MOST_THREADS, device)
    team = choice.config.threads
    items, threads = ceil_div(width, vector * team), max(team, 128)
    supported(items * vector <= MOST_VALUES, "the rows are too wide for their gradient")
    resident = _MOST_THREADS // threads
    blocks = min(ceil_div(x.numel() // width, threads // team), resident * device.multiprocessors)
    pieces = [x.new_empty(blocks, total.numel(), dtype=torch.float32) for total in sums]
    result = of_x.result.dtype if of_x else x.dtype
    constants: dict[str, Constant] = {
        "T": x.dtype,
        "In": given.dtype,
        "Sum": step["incoming"].dtype,
        "Out": result,
        "FirstInputs": input_list(before.inputs, vector),
        "first_epilogue_of": function_of(
            before.expression, before.rounding, step["incoming"].dtype
        ),
        "Inputs": input_list(after.inputs, vector),
        **epilogue_constants(after, result),
        "CENTRED": step["centred"],
        "OF_WEIGHT": bool(of_weights),
        "OF_BIAS": bool(of_weights and of_weights["of_bias"]),
        "NormAffine": affine_type(step),
        "RANK": rank,
        "VECTOR": vector,
        "ITEMS": items,
        "TEAM": team,
        "THREADS": threads,
        "RESIDENT": resident,
    }
    params |= dict(zip(("of_weight", "of_bias"), pieces or (None, None), strict=True))
    params |= {"width": width, "affine": affine_params(step)}
    launch = Launch("portable/norm_gradients", constants, params, blocks, threads, choice=choice)
    return [launch, plan_sum_of_partials(pieces, sums, 1, blocks)] if sums else [launch]


enter(
    [ops.norm_gradient],
    Kernel(lambda step, device: plan_norm_gradients(step, None, device), takes_epilogue=True),
)
enter(
    [ops.norm_weight_gradients],
    Kernel(lambda step, device: plan_norm_gradients(None, step, device)),
)
