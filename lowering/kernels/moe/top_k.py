"""Plans for portable/top_k.cu and choose_experts.cu, which choose each token's experts."""

from fusedk.lowering import ops
from fusedk.lowering.codegen.source import Constant
from fusedk.lowering.kernels.layouts import as_rows, strided
from fusedk.lowering.kernels.records import Launch, Step, supported
from fusedk.lowering.kernels.table import Kernel, enter
from fusedk.lowering.ops.expert_choice import choice_numbers, score_dtype
from fusedk.lowering.ops.routing import MOST_EXPERTS
from fusedk.lowering.runtime.platform import Device
from fusedk.lowering.shapes import ceil_div


def plan_top_k(step: Step, device: Device) -> list[Launch]:
    scores, (weights, ids) = step["scores"], step.result
    experts = scores.shape[-1]
    supported(experts <= MOST_EXPERTS, f"there are over {MOST_EXPERTS} experts")
    rank, params = as_rows(scores=scores, weights=weights, ids=ids)
    threads = 32 * ceil_div(experts, 32)
    constants: dict[str, Constant] = {
        "T": scores.dtype,
        "Out": weights.dtype,
        "Id": ids.dtype,
        "EXPERTS": experts,
        "K": step["k"],
        "NORMALISES": step["normalise"],
        "RANK": rank,
        "THREADS": threads,
    }
    return [Launch("portable/top_k", constants, params, params["shape"]["rows"], threads)]


def plan_choice(step: Step, device: Device) -> list[Launch]:
    shares, bias, (weights, ids) = step["shares"], step["bias"], step.result
    experts = shares.shape[-1]
    supported(experts <= MOST_EXPERTS, f"there are over {MOST_EXPERTS} experts")
    rank, params = as_rows(shares=shares, weights=weights, ids=ids)
    params |= {"bias": strided(bias, ["step"])} | choice_numbers(step.arguments)
    threads = 32 * ceil_div(experts, 32)
    constants: dict[str, Constant] = {
        "T": shares.dtype,
        "Bias": (shares if bias is None else bias).dtype,
        "Score": score_dtype(shares, bias),
        "Out": weights.dtype,
        "EXPERTS": experts,
        "K": step["k"],
        "GROUPS": step["groups"],
        "KEPT_GROUPS": step["kept_groups"],
        "GROUP_TERMS": step["group_terms"],
        "NORMALISES": step["normalise"],
        "RANK": rank,
        "THREADS": threads,
    }
    return [Launch("portable/choose_experts", constants, params, params["shape"]["rows"], threads)]


enter([ops.top_k_routing], Kernel(plan_top_k))
enter([ops.choose_experts], Kernel(plan_choice))
