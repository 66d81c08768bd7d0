"""Numbers that a graph holds: literals, symbolic numbers, and tensors made from literals."""

import math
from typing import Any

import torch
from torch import fx

from fusedk.lowering.graph.effects import writes
from fusedk.lowering.graph.nodes import SYMBOLIC, aten, is_tensor, storages, value_of
from fusedk.lowering.torch_internals import unset_fake_temporarily

_ARITHMETIC = {
    aten.div.Tensor,
    aten.mul.Tensor,
    aten.pow.Tensor_Scalar,
    aten.reciprocal.default,
    aten.rsqrt.default,
    aten.sqrt.default,
    aten.to.dtype,
}


def number_in(argument: Any) -> Any:
    """The number that the argument is on every call of this graph, or None.

    A symbolic number counts if Dynamo can specialise it, which `float()` then makes it do.
    """
    if is_tensor(argument):
        constant = _constant(argument)
        return None if constant is None else constant.item()
    value = value_of(argument)
    if isinstance(value, torch.SymInt | torch.SymFloat):
        return value if value.node.hint is not None else None
    return value if type(value) in (int, float) else None


def sizes_in(number: Any) -> set[Any]:
    """The symbolic sizes that a number depends on."""
    symbols = number.node.expr.free_symbols if isinstance(number, SYMBOLIC) else ()
    return {symbol for symbol in symbols if symbol.is_integer}


def is_near(number: Any, wanted: float) -> bool:
    """Whether a result of `number_in` is `wanted`, to six digits. If so, it is specialised."""
    if number is None or sizes_in(number):
        return False
    example = number.node.hint if isinstance(number, SYMBOLIC) else number
    return math.isclose(example, wanted, rel_tol=1e-6) and float(number) == example


def _constant(node: fx.Node) -> torch.Tensor | None:
    """The tensor of one element that the node makes from literals."""
    value, memory = value_of(node), storages([node])
    if not all(isinstance(n, int) and n == 1 for n in value.shape) or value.is_complex():
        return None
    if any(memory & (writes(user) | storages([user])) for user in node.users):
        return None  # It is changed, or could be through a view.
    with unset_fake_temporarily():
        if node.target in (torch.tensor, torch.scalar_tensor, torch.full):
            literal: Any = node.kwargs.get("fill_value", node.args[-1] if node.args else None)
            if literal is None or node.all_input_nodes:
                return None
            return torch.tensor(literal, dtype=value.dtype, device="cpu")
        if node.target not in _ARITHMETIC or not all(map(is_tensor, node.all_input_nodes)):
            return None
        inputs = {n: _constant(n) for n in node.all_input_nodes}
        if any(constant is None for constant in inputs.values()):
            return None
        arguments: Any = fx.map_arg((node.args, node.kwargs), inputs.get)
        return node.target(*arguments[0], **arguments[1])  # type: ignore[no-any-return]
