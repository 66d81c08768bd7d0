"""Plans for the kernels of cpu/routing.h that choose each token's experts."""

from fusedk.lowering import ops
from fusedk.lowering.kernels.cpu.operands import dtype_code, launch_over_rows, row_of, rows_of
from fusedk.lowering.kernels.records import Launch, Step
from fusedk.lowering.kernels.table import Kernel, enter, on_cpus
from fusedk.lowering.ops.expert_choice import choice_numbers, score_dtype
from fusedk.lowering.runtime.platform import Device


def plan_top_k(step: Step, device: Device) -> list[Launch]:
    weights, ids = step.results
    width = step["scores"].shape[-1]
    rows = rows_of(scores=step["scores"], weights=weights, ids=ids)
    params = {"width": width, "k": step["k"], "normalise": step["normalise"]}
    return [launch_over_rows("top_k", rows, width, params)]


def plan_choice(step: Step, device: Device) -> list[Launch]:
    shares, bias, (weights, ids) = step["shares"], step["bias"], step.results
    names = ("k", "groups", "kept_groups", "group_terms", "normalise")
    params = {
        "bias": row_of(bias),
        "score_dtype": dtype_code(score_dtype(shares, bias)),
        "width": shares.shape[-1],
        **{name: step[name] for name in names},
        **choice_numbers(step.arguments),
    }
    rows = rows_of(shares=shares, weights=weights, ids=ids)
    return [launch_over_rows("choose_experts", rows, shares.shape[-1], params)]


enter([ops.top_k_routing], Kernel(plan_top_k, runs_on=on_cpus))
enter([ops.choose_experts], Kernel(plan_choice, runs_on=on_cpus))
