"""Experts whose weights the graph computes, as by a cast, and of which it picks only some.

The ops read whole tables, so every expert would be computed. If the picked ones are gathered
first, Inductor computes those alone.
"""

from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import guard_or_false

from fusedk.lowering import ops
from fusedk.lowering.graph.nodes import is_stored
from fusedk.patterns.language import Call, call, one_of, tensor
from fusedk.patterns.matcher import require, rule

_computed = tensor("table").where(lambda node: not is_stored(node))
_PER_EXPERT = ("weight", "bias", "scales")


@rule(
    one_of(
        call(ops.chosen_linear, weight=_computed, keep="layer"),
        *(
            call(ops.experts, out_of_range="wrap", keep="layer", **{f"{name}_weight": _computed})
            for name in ("up", "gate", "down")
        ),
    )
)
def gather_first(layer: Call, table: Tensor) -> Any:
    ids = layer["ids"]
    require(guard_or_false(ids.numel() < table.shape[0]))
    picks = ids.flatten()
    tables = {
        name: x[picks]
        for name, x in layer.arguments.items()
        if name.endswith(_PER_EXPERT) and x is not None
    }
    places = torch.arange(ids.numel(), dtype=ids.dtype, device=ids.device)
    return layer(ids=places.view(ids.shape), **tables)


RULES = (gather_first,)
