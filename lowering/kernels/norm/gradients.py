"""Plans for portable/norm_gradients.cu."""

from fusedk.lowering import ops
from fusedk.lowering.kernels.layouts import as_rows, ceil_div, power_of_two_above, widest_vector
from fusedk.lowering.kernels.norm.affine import affine_params, affine_tensors, affine_type
from fusedk.lowering.kernels.norm.teams import MOST_THREADS, MOST_VALUES, team_choice
from fusedk.lowering.kernels.pointwise.partials import plan_sum_of_partials
from fusedk.lowering.kernels.records import Launch, Step, supported
from fusedk.lowering.kernels.table import Kernel, enter
from fusedk.lowering.runtime.platform import Device


def plan_norm_gradients(step: Step, device: Device) -> list[Launch]:
    x, incoming, (of_x, *sums) = step["x"], step["incoming"], step.results
    supported(x.numel(), "its tensors are empty")
    width, vector = x.shape[-1], widest_vector([x, incoming, of_x, *affine_tensors(step)])
    most, kind = MOST_THREADS // 2, {"gradients": True, "reads": x.dtype, "vector": vector}
    default = min(power_of_two_above(ceil_div(width, 2 * vector)), most)
    choice = team_choice(kind, x.numel() // width, width, default, most, device)
    team = choice.config.threads
    items, threads = ceil_div(width, vector * team), team if team > 32 else 128
    supported(items * vector <= MOST_VALUES, "the rows are too wide for their gradient")
    rank, params = as_rows(x=x, incoming=incoming, of_x=of_x)
    resident = device.multiprocessors * (most // threads)
    blocks = min(ceil_div(params["shape"]["rows"], threads // team), resident)
    pieces = [total.new_empty(blocks * threads // team, width) for total in sums]
    constants = {
        "T": x.dtype,
        "Incoming": incoming.dtype,
        "CENTRED": step["centred"],
        "NormAffine": affine_type(step),
        "RANK": rank,
        "VECTOR": vector,
        "ITEMS": items,
        "TEAM": team,
        "THREADS": threads,
    }
    params |= {"of_weight": pieces[0], "of_bias": pieces[1], "width": width}
    params["affine"] = affine_params(step)
    first = Launch("portable/norm_gradients", constants, params, blocks, threads, choice=choice)
    return [first, plan_sum_of_partials(pieces, sums, 1, len(pieces[0]))]


enter([ops.norm_gradients], Kernel(plan_norm_gradients))
