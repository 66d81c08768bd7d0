"""The gradient of linear attention, which saves only its arguments."""

import torch
from torch import Tensor

from fusedk.lowering import ops
from fusedk.lowering.training.formula import FormulaCall

_LEARNED = ("query", "key", "value", "log_decay", "beta", "state")


def backward(call: FormulaCall, incoming: tuple[Tensor, Tensor]) -> dict[str, Tensor]:
    of_output, of_last_state = incoming[0].to(call["value"].dtype), incoming[1]
    given = {name: x for name, x in call.arguments.items() if name != "dtype"}
    gradients = call.run(ops.linear_attention_gradients, of_output, of_last_state, **given)
    found = dict(zip(_LEARNED, gradients, strict=True))
    groups, heads = call["key"].shape[2], call["value"].shape[2]
    for name in ("query", "key") if groups != heads else ():
        found[name] = torch.unflatten(found[name], 2, (groups, heads // groups)).sum(3)
    return {name: found[name].to(call[name].dtype) for name in call.wanted}
