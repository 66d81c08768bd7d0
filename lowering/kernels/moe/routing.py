"""Plans for the kernels that sort tokens by expert, scatter their rows, and gather rows."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fusedk.lowering import ops
from fusedk.lowering.codegen.source import Constant
from fusedk.lowering.kernels.gemm.expert_choices import Choices, per_assignment
from fusedk.lowering.kernels.layouts import as_rows, strided, viewed_as_matrix, widest_vector
from fusedk.lowering.kernels.records import Launch, Step, supported
from fusedk.lowering.kernels.table import Kernel, enter
from fusedk.lowering.ops.grouped import ALIGNMENT
from fusedk.lowering.ops.routing import MOST_EXPERTS
from fusedk.lowering.runtime.platform import Device
from fusedk.lowering.shapes import ceil_div

_THREADS = 128
_FEW_ASSIGNMENTS = 1024  # With no more, each block can read them all.


@dataclass(frozen=True)
class Routes:
    """The `Routes` of portable/routing/choices.h. Without tables, the rows are not sorted."""

    choices: Choices
    offsets: Tensor | None = None
    rank: Tensor | None = None

    @property
    def params(self) -> dict[str, Any]:
        tables = {"offsets": self.offsets, "rank": self.rank}
        supported(all(x is None or x.is_contiguous() for x in tables.values()), "a table has gaps")
        return {"choices": self.choices.params, **tables, "rows": self.choices.ids.numel()}


def route(choices: Choices, launches: list[Launch], *tables: Tensor) -> Routes:
    """Sort the assignments by expert, into the given `offsets` and `rank` or into new ones."""
    supported(choices.experts <= MOST_EXPERTS, f"there are over {MOST_EXPERTS} experts")
    count = choices.ids.numel()
    offsets, rank = tables or (
        choices.ids.new_empty(n, dtype=torch.int32) for n in (choices.experts + 1, count)
    )
    threads = 1024 if count > 1024 else 128
    params = {"choices": choices.params, "assignments": count, "offsets": offsets, "rank": rank}
    constants = choices.constants | {"THREADS": threads}
    launches.append(
        Launch(
            "portable/rank_assignments", constants, params, choices.experts, threads, auxiliary=True
        )
    )
    return Routes(choices, offsets, rank)


def plan_metadata(step: Step, device: Device) -> list[Launch]:
    launches: list[Launch] = []
    ids = step["ids"]
    ids = ids.view(-1, 1) if ids.is_contiguous() else viewed_as_matrix(ids, "the ids")
    route(Choices(ids, step["experts"]), launches, *step.result)
    return launches


def _given_routes(step: Step) -> Routes:
    return Routes(Choices(step["ids"], len(step["offsets"]) - 1), step["offsets"], step["rank"])


def _vectors(*tensors: Tensor | None) -> tuple[dict[str, Constant], int]:
    """The constants and blocks of a kernel with a thread for each vector of the first tensor."""
    assert tensors[0] is not None
    rows, width = tensors[0].shape
    supported(0 < width < 2**31, "the rows are empty or too long")
    vector = widest_vector(tensors)
    constants: dict[str, Constant] = {
        "VECTORS": width // vector,
        "VECTOR": vector,
        "THREADS": _THREADS,
    }
    return constants, ceil_div(rows * width // vector, _THREADS)


def plan_scatter_rows(x: Tensor, routes: Routes, y: Tensor) -> Launch:
    constants, blocks = _vectors(x, y)
    rank, params = as_rows(x=x)
    constants |= routes.choices.constants | {"T": x.dtype, "RANK": rank}
    params |= {"routes": routes.params, "y": y}
    return Launch("portable/scatter_rows", constants, params, blocks, _THREADS, auxiliary=True)


def plan_sorting(x: Tensor, routes: Routes, y: Tensor, scheduling: Launch) -> Launch:
    """Plan one launch that finds the routes, scatters `x` to `y`, and does `scheduling` too."""
    supported(routes.choices.ids.numel() <= _FEW_ASSIGNMENTS, "there are too many assignments")
    rank, params = as_rows(x=x)
    constants = _vectors(x, y)[0] | routes.choices.constants | scheduling.constants
    constants |= {"T": x.dtype, "RANK": rank, "MOST_ASSIGNMENTS": _FEW_ASSIGNMENTS}
    params |= {"choices": routes.choices.params, "y": y}
    params |= {"offsets": routes.offsets, "rank": routes.rank} | scheduling.params
    threads = scheduling.threads
    return Launch("portable/sort_tokens", constants, params, len(x) + 1, threads, auxiliary=True)


def plan_scatter(step: Step, device: Device) -> list[Launch]:
    return [plan_scatter_rows(step["x"], _given_routes(step), step.result)]


def plan_gather_rows(
    z: Tensor,
    routes: Routes,
    y: Tensor,
    weights: Tensor | None = None,
    residual: Tensor | None = None,
    by_id: bool = False,
    early_routes: bool = False,
) -> Launch:
    """Plan `y` as the sum of each token's rows of `z`. `early_routes` are read before the wait."""
    supported(len(z), "there are no rows to take")
    constants, blocks = _vectors(y, z, residual)
    constants |= routes.choices.constants | {
        "T": z.dtype,
        "Out": y.dtype,
        "Weight": (z if weights is None else weights).dtype,
        "WEIGHTED": weights is not None,
        "ADDS": residual is not None,
        "ROUTED": routes.rank is not None,
        "BY_ID": by_id,
        "EARLY_ROUTES": early_routes,
    }
    axes = ("row_stride", "step")
    params = {
        "z": strided(z, axes),
        "routes": routes.params,
        "weights": per_assignment(weights),
        "residual": strided(residual, axes),
        "y": strided(y, axes),
        "tokens": len(y),
    }
    early = [routes.choices.ids, routes.offsets, routes.rank] if early_routes else []
    return Launch(
        "portable/gather_rows", constants, params, blocks, _THREADS, early=early, auxiliary=True
    )


def plan_combine(step: Step, device: Device) -> list[Launch]:
    y = step["y"]
    return [plan_gather_rows(step["z"], _given_routes(step), y, step["weights"], y)]


def plan_embedding(step: Step, device: Device) -> list[Launch]:
    table, ids = step["table"], step["ids"]
    routes = Routes(Choices(viewed_as_matrix(ids[..., None], "the ids"), len(table)))
    return [
        plan_gather_rows(table, routes, viewed_as_matrix(step.result, "the result"), by_id=True)
    ]


def plan_picked_rows(
    table: Tensor,
    ids: Tensor,
    y: Tensor,
    weights: Tensor | None = None,
    residual: Tensor | None = None,
) -> Launch:
    """Plan `y` as the sum of the rows of `table` that `ids` name, skipping ids outside it."""
    routes = Routes(Choices(ids, len(table), "skip"))
    return plan_gather_rows(table, routes, y, weights, residual, by_id=True)


def _plan_picked(step: Step, device: Device) -> list[Launch]:
    table, ids, weights, residual, _ = step.arguments.values()
    return [plan_picked_rows(table, ids, step.result, weights, residual)]


def _plan_padding(step: Step, device: Device) -> list[Launch]:
    launches: list[Launch] = []
    choices = Choices(step["ids"], step["experts"], step["out_of_range"])
    routes, threads = route(choices, launches), launches[0].threads
    names = ("offsets", "lengths", "rows", "tokens", "assignments")
    params = {
        "routes": routes.params,
        **dict(zip(names, step.results, strict=True)),
        "padded_rows": len(step.results[-1]),
    }
    constants = choices.constants | {"ALIGNMENT": ALIGNMENT, "THREADS": threads}
    return [
        *launches,
        Launch("portable/pad_routes", constants, params, choices.experts + 1, threads),
    ]


enter([ops.pad_routes], Kernel(_plan_padding))
enter([ops.sum_picked_rows], Kernel(_plan_picked))
enter([ops.routing_metadata], Kernel(plan_metadata))
enter([ops.scatter_tokens], Kernel(plan_scatter))
enter([ops.combine_experts], Kernel(plan_combine))
enter([ops.embedding], Kernel(plan_embedding))
