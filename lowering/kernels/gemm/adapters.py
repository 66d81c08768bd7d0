"""Describing a weight's adapters to portable/adapters.h."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from fusedk.lowering.codegen.source import Constant
from fusedk.lowering.kernels.layouts import is_vectorised, row_stride
from fusedk.lowering.kernels.records import supported

# The `low`, `up` and `scale` of each `add_low_rank` that a layer's step has taken in.
Adapters = Sequence[Mapping[str, Any]]
_QUAD = 4
_NONE = {"low": None, "up": None, "low_stride": 0, "up_stride": 0, "up_step": 0, "rank": 0}


def for_outputs(adapters: Adapters, outputs: slice) -> Adapters:
    return [{**x, "up": x["up"][outputs]} for x in adapters]


def described(of_weights: Sequence[Adapters]) -> tuple[dict[str, Constant], list[dict[str, Any]]]:
    """Describe the adapters as a kernel's constants, and an `Adapters` struct for each weight."""
    adapters, most = [x for each in of_weights for x in each], max(map(len, of_weights))
    dtypes = {x["up"].dtype for x in adapters} or {torch.float32}
    supported(len(dtypes) == 1, "the adapters have several dtypes")

    def vector(name: str) -> int:
        return _QUAD if all(is_vectorised(x[name], _QUAD) for x in adapters) else 1

    constants: dict[str, Constant] = {
        "ADAPTERS": most,
        "MOST_RANK": max((x["up"].shape[1] for x in adapters), default=0),
        "Low": dtypes.pop(),
        "RANK_VECTOR": vector("low"),
        "UP_VECTOR": vector("up"),
    }
    spare = [_NONE | {"scale": 0.0}] * max(most, 1)
    return constants, [{"each": [*map(_params, each), *spare[len(each) :]]} for each in of_weights]


def _params(adapter: Mapping[str, Any]) -> dict[str, Any]:
    low, up = adapter["low"], adapter["up"]
    return {
        "low": low,
        "up": up,
        "low_stride": row_stride(low, "the adapter's rows"),
        "up_stride": up.stride(0),
        "up_step": up.stride(1),
        "rank": up.shape[1],
        "scale": float(adapter["scale"]),
    }
