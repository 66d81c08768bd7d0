"""Giving an op's absorbed operands back to the graph, where pointwise work computes one.

As a residual, a weight or a bias it would need a launch of its own. As nodes after the op, it and
the work that gives it become one epilogue.
"""

from functools import partial
from typing import Any

import torch
from torch import fx

from fusedk.lowering.graph.building import add_call
from fusedk.lowering.graph.nodes import VALUE, aten, named_arguments, value_of
from fusedk.lowering.ops.definition import OPS
from fusedk.lowering.regions.epilogues import NORMS


def absorbed_operands(core: fx.Node) -> list[fx.Node]:
    names = ("weight", "bias") if OPS[core.target] in NORMS else ("residual",)
    return [x for name, x in named_arguments(core).items() if name in names and x is not None]


def release_operands(core: fx.Node) -> None:
    given, result, users = named_arguments(core), value_of(core), list(core.users)
    add = partial(add_call, core.next, core)

    def cast(x: fx.Node, dtype: torch.dtype) -> fx.Node:
        return x if value_of(x).dtype == dtype else add(aten.to.dtype, x, dtype)

    is_norm = OPS[core.target] in NORMS
    bare: dict[str, Any] = {"residual": None}
    if is_norm:
        bare = {"weight": None, "bias": None, "weight_offset": 0.0, "rounding": None}
        bare["dtype"] = given["rounding"] or torch.float32
    core.args, core.kwargs = tuple(bare.get(name, x) for name, x in given.items()), {}
    with result.fake_mode:
        core.meta[VALUE] = torch.empty_like(result, dtype=bare.get("dtype"))

    y = cast(core, torch.float32) if is_norm else add(aten.add.Tensor, core, given["residual"])
    if is_norm and given["weight"] is not None:
        weight = cast(given["weight"], torch.float32)
        if given["weight_offset"]:
            weight = add(aten.add.Tensor, weight, given["weight_offset"])
        y = add(aten.mul.Tensor, y, weight)
    if is_norm and given.get("bias") is not None:
        y = add(aten.add.Tensor, y, given["bias"])
    y = cast(y, result.dtype)
    y.meta[VALUE] = result  # Later views share its storage.
    for user in users:
        user.replace_input_with(core, y)
