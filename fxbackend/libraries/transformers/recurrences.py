"""Linear attention as one op, in the place of the functions that spell it in plain PyTorch."""

import inspect
import math
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fusedk.compiled_methods import is_replaced_by_another, replace_method
from fusedk.libraries.globals import function_in, with_globals_replaced
from fusedk.libraries.unrolled import GATED_DELTA_RULE, KIMI_DELTA_RULE, MAMBA_SCAN
from fusedk.lowering import ops
from fusedk.lowering.checks import FLOATS
from fusedk.lowering.oracle.reference import stock_ops
from fusedk.lowering.torch_internals import tree_leaves, without_autocast, without_dispatch_modes
from fusedk.patterns.spellings import in_one_dtype
from fusedk.remarks import remark, run_while_tracing

Function = Callable[..., Any]
# The functions ignore these today. One that is given them runs as it is.
_PACKING_AND_GATING = ("cu_seqlens", "seq_idx", "z")


def _delta_rule(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    g: Tensor,
    beta: Tensor,
    chunk_size: int = 64,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    **kwargs: Any,
) -> Any:
    dtype = query.dtype
    query, key, value = in_one_dtype(query, key, value)
    output, state = ops.linear_attention(
        query, key, value, g, beta, initial_state, normalise=use_qk_l2norm_in_kernel, dtype=dtype
    )
    return output, state if output_final_state else None


def _mamba_scan(
    hidden_states: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    chunk_size: int,
    D: Tensor | None = None,
    dt_bias: Tensor | None = None,
    initial_states: Tensor | None = None,
    dt_softplus: bool = False,
    dt_limit: tuple[float, float] = (0.0, math.inf),
    return_final_states: bool = False,
    **kwargs: Any,
) -> Any:
    dt = dt if dt_bias is None else dt + dt_bias.to(dt.dtype)
    dt = (F.softplus(dt) if dt_softplus else dt).clamp(dt_limit[0], dt_limit[1]).float()
    query, key, value = in_one_dtype(C, B, hidden_states)
    first = None if initial_states is None else initial_states.mT
    output, state = ops.linear_attention(
        query, key, value, A.float() * dt, dt, first, scale=1.0, delta=False, dtype=torch.float32
    )
    if D is not None:
        output = output + D[..., None] * hidden_states.float()
    return (output, state.mT.contiguous()) if return_final_states else output


def _trials(name: str) -> list[dict[str, Any]]:
    """Arguments that reach into a second chunk, with every option and with none."""
    generator = torch.Generator().manual_seed(0)

    def draw(*shape: int) -> Tensor:
        return torch.rand(shape, generator=generator, dtype=torch.float32, device="cpu") - 0.5

    tokens, state = (2, 70, 2), draw(2, 2, 4, 4)
    if name == MAMBA_SCAN:
        plain = {"hidden_states": draw(*tokens, 4), "dt": draw(*tokens), "A": draw(2) - 1}
        plain |= {"B": draw(2, 70, 1, 4), "C": draw(2, 70, 1, 4)}
        options = {"D": draw(2), "dt_bias": draw(2), "initial_states": state, "dt_softplus": True}
        options |= {"dt_limit": (0.6, 0.9), "return_final_states": True}
    else:
        plain = {name: draw(*tokens, 4) for name in ("query", "key", "value")}
        channels = [4] if name == KIMI_DELTA_RULE else []
        plain |= {"g": draw(*tokens, *channels) - 0.5, "beta": draw(*tokens) + 0.5}
        options = {"initial_state": state, "output_final_state": True}
        options |= {"use_qk_l2norm_in_kernel": True}
    return [{**plain, "chunk_size": 64}, {**plain, **options, "chunk_size": 64}]


def _parameters_of(function: Function) -> list[tuple[str, Any]]:
    return [(x.name, x.default) for x in inspect.signature(function).parameters.values()]


def _objection(name: str, stock: Function | None, ours: Function) -> str | None:
    if stock is None:
        return "it is no plain function"
    if inspect.getclosurevars(stock).nonlocals.get("is_new_implementation"):
        return "an installed package has a kernel for it"
    if _parameters_of(stock) != _parameters_of(ours):
        return "it has other parameters than fusedk knows"
    try:
        with (
            torch.no_grad(),
            without_autocast(),
            without_dispatch_modes(),
            stock_ops(),
            torch.device("cpu"),
        ):
            for given in _trials(name):
                got, wanted = (tree_leaves(f(**given)) for f in (ours, inspect.unwrap(stock)))
                torch.testing.assert_close(got, wanted, rtol=1e-3, atol=1e-4)
    except Exception as error:
        return f"a trial gave {type(error).__name__}: {' '.join(str(error).split())}"
    return None


@cache
def _in_place_of(name: str, stock: Function) -> Function:
    ours = _mamba_scan if name == MAMBA_SCAN else _delta_rule
    objection = _objection(name, function_in(stock), ours)

    @run_while_tracing
    def tell_why_not() -> None:
        remark(f"optimize leaves {name} as it is: {objection}")

    def linear_attention(*args: Any, **kwargs: Any) -> Any:
        if objection:
            tell_why_not()
        is_plain = all(kwargs.get(option) is None for option in _PACKING_AND_GATING)
        suits = is_plain and args and args[0].dtype in FLOATS and torch.compiler.is_compiling()
        return (ours if suits and not objection else stock)(*args, **kwargs)

    return linear_attention


def _replaced(name: str, stock: Any) -> Any:
    is_known = name in (GATED_DELTA_RULE, KIMI_DELTA_RULE, MAMBA_SCAN) and callable(stock)
    return _in_place_of(name, stock) if is_known else stock


def replace_recurrences(model: nn.Module) -> None:
    """Give each layer that calls such a function a `forward` of its own."""
    replaced = cache(partial(with_globals_replaced, replace=_replaced))
    for module in model.modules():
        stock = inspect.getattr_static(type(module), "forward")
        if replaced(stock) is not stock and not is_replaced_by_another(module, "forward"):
            replace_method(module, "forward", replaced(stock))
