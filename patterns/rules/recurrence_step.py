"""One token of linear attention that stores its state: the gated delta rules, and Mamba-2.

With one token, the views between the steps only add, drop or regroup axes. So an operand is known
by the shape in which it meets the state, and is then taken from before those views.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, fx

from fusedk.lowering import ops
from fusedk.lowering.checks import FLOATS
from fusedk.lowering.graph.nodes import aten, is_tensor, named_arguments, readers_of, value_of
from fusedk.lowering.ops.recurrence import NORM_EPS
from fusedk.lowering.shapes import same, same_shape
from fusedk.patterns.direct_calls import LINEAR_ATTENTION
from fusedk.patterns.language import ANYTHING, Match, Pattern, call, number, one_of, tensor
from fusedk.patterns.layout import RELAYOUT
from fusedk.patterns.matcher import require, rule
from fusedk.patterns.spellings import as_shape, in_one_dtype, is_last, specialised, square, stored

_CASTS = (aten.to.dtype, aten.to.device)
_REGROUPINGS = (
    *(aten.view.default, aten.reshape.default, aten.flatten.using_ints, aten.unflatten.int),
    *(aten.unsqueeze.default, aten.squeeze.dim, aten.select.int, aten.slice.Tensor),
    *(aten.contiguous.default, aten.clone.default, RELAYOUT),
)


def _keeps_elements(node: Any, rounds: bool) -> bool:
    """Whether it has the elements of its first operand, in their order."""
    if not (is_tensor(node) and node.args and is_tensor(node.args[0])):
        return False
    before, after = value_of(node.args[0]), value_of(node)
    if node.target in _CASTS:
        dtypes = FLOATS if rounds else (torch.float32,)
        return before.dtype in FLOATS and after.dtype in dtypes and before.device == after.device
    if node.target is aten.transpose.int:
        low, high = sorted(axis % before.ndim for axis in node.args[1:])
        return sum(not same(size, 1) for size in before.shape[low : high + 1]) <= 1
    return node.target in _REGROUPINGS and same(before.numel(), after.numel())


def _regrouped(source: Pattern, rounds: bool = False) -> Pattern:
    """`source`, then any nodes that keep its elements. The longest run of those comes first."""

    def match(node: Any, so_far: Match) -> Iterator[Match]:
        if _keeps_elements(node, rounds):
            yield from match(node.args[0], so_far.including(node))
        yield from source.match(node, so_far)

    return Pattern(match, source.roots and source.roots | {*_CASTS, *_REGROUPINGS})


def _operand(name: str) -> Pattern:
    return _regrouped(tensor(name).where(lambda node: not _keeps_elements(node, rounds=False)))


def _repeats_rows(node: fx.Node) -> bool:
    """Whether it repeats along the axis before the last."""
    before, after = value_of(node.args[0]), value_of(node)
    if node.target is aten.expand.default:
        return before.ndim > 1 and same_shape(before.shape, [*after.shape[:-2], 1, after.shape[-1]])
    return named_arguments(node)["dim"] in (-2, before.ndim - 2)


def _shared_heads(name: str) -> Pattern:
    """Queries or keys, which consecutive heads may share."""
    repeated = one_of(
        call(
            aten.repeat_interleave.self_int,
            _operand(name),
            ANYTHING,
            ANYTHING,
            output_size=ANYTHING,
        ),
        call(aten.expand.default, _operand(name), ANYTHING),
    )
    return _regrouped(repeated.where(_repeats_rows).named(f"{name}_rows")) | _operand(name)


def _normalised(name: str) -> Pattern:
    rows = tensor(f"{name}_before_norm")
    squares = call(aten.sum.dim_IntList, square(rows), ANYTHING, True)
    squares = squares.where(lambda node: is_last(node.args[1], value_of(node)))
    heads = _shared_heads(name).named(f"{name}_before_norm")
    return _regrouped(heads * call(aten.rsqrt.default, squares + NORM_EPS)) | _shared_heads(name)


def _spread(name: str) -> Pattern:
    """A number for each head, expanded along that head's channels."""
    expanded = call(aten.expand.default, _operand(name).named(f"{name}_lone"), ANYTHING)
    return _regrouped(expanded).named(f"{name}_spread")


def _over_rows(x: Pattern) -> Pattern:
    summed = call(aten.sum.dim_IntList, x, ANYTHING)
    return summed.where(lambda node: value_of(node).ndim == 3 and node.args[1] in ([2], [-2]))


def _heads_of(given: dict[str, Any], name: str, state: Tensor) -> Tensor:
    """As the op takes queries or keys."""
    batch, heads, width, _ = state.shape
    x = given[name]
    rows = (given.get(f"{name}_{stage}") for stage in ("rows", "before_norm"))
    require(all(stage is None or same(stage.shape[-1], width) for stage in rows))
    groups = x.numel() // (batch * width)
    require(same(groups * batch * width, x.numel()) and same(heads % groups, 0))
    return as_shape(x, [batch, groups, width])


def _of_heads(x: Tensor | None, heads: Any) -> Tensor | None:
    require(x is None or same(x.numel(), heads), "a gate's parameter is not one number a head")
    return None if x is None else as_shape(x, [heads])


def _step(
    state: Tensor, value: Tensor, result: Tensor, given: dict[str, Any], **rest: Any
) -> Tensor:
    require(not (result.requires_grad or state.requires_grad), "a gradient flows through its state")
    batch, heads, _, width = state.shape
    query, key = (_heads_of(given, name, state) for name in ("query", "key"))
    query, key, value = in_one_dtype(query, key, as_shape(value, [batch, heads, width]))
    rest |= {name: _of_heads(given.get(name), heads) for name in ("log_rate", "gate_bias", "skip")}
    output = ops.linear_attention_step(state, query, key, value, **rest, dtype=result.dtype)
    return as_shape(output, result.shape)


def _ends_here(node: fx.Node) -> bool:
    """A cast that follows will be the root instead."""
    return not any(reader.target in _CASTS for reader in readers_of(node))


_state = tensor("state")
_store = call(aten.copy_.default, _state, _regrouped(tensor("stored"), rounds=True), ANYTHING)
_rate = -call(aten.exp.default, _operand("log_rate"))
_time = call(
    aten.softplus.default,
    _operand("gate").named("gate_term") + _operand("gate_bias").named("bias_term"),
)
_log_decay = _regrouped(_rate.named("rate") * _time) | _operand("gate")
_decay = _regrouped(call(aten.exp.default, _log_decay)).named("decay")
_decayed = (call(aten.to.dtype, _state, torch.float32, ANYTHING) | _state) * _decay
_beta = _regrouped(call(aten.sigmoid.default, _operand("beta")).meaning("sigmoid_beta", True))
_predicted = _over_rows(tensor("decayed") * _regrouped(tensor("key_source")).named("read_key"))
_written = (_operand("value").named("values") - _predicted) * (_beta | _operand("beta")).named(
    "betas"
)
_key = _regrouped(_normalised("key").named("key_source")).named("keys")
_updated = _decayed.named("decayed") + _key * _regrouped(_written).named("written")
_query = one_of(
    _regrouped(_normalised("query") / number("divisor")),
    _regrouped(_normalised("query") * number("scale")),
    _normalised("query"),
)
_read = _over_rows(stored(_updated, _store) * _query.named("queries"))


@rule(_regrouped(_read, rounds=True).where(_ends_here), site=LINEAR_ATTENTION)
def recognise_delta_rule(
    state: Tensor, value: Tensor, gate: Tensor, beta: Tensor, result: Tensor, **given: Any
) -> Tensor:
    require(state.ndim == 4)
    batch, heads, key_width, width = state.shape
    shapes: dict[str, Any] = dict.fromkeys(
        ("keys", "read_key", "queries"), (batch, heads, key_width, 1)
    )
    shapes |= {"written": (batch, heads, 1, width), "values": (batch, heads, width)}
    shapes |= {"betas": (batch, heads, 1), "stored": state.shape}
    require(all(same_shape(given[name].shape, shape) for name, shape in shapes.items()))
    by_channel = not same(given["decay"].shape[-2], 1)
    require(same_shape(given["decay"].shape, [batch, heads, key_width if by_channel else 1, 1]))
    if "log_rate" in given:
        require(not by_channel and same(gate.numel(), batch * heads))
        require(
            all(same(given[name].shape[-1], heads) for name in ("gate_term", "bias_term", "rate"))
        )
    normalised = {f"{name}_before_norm" in given for name in ("query", "key")}
    require(len(normalised) == 1)
    return _step(
        state,
        value,
        result,
        given,
        gate=as_shape(gate, [batch, heads, key_width][: 2 + by_channel]),
        beta=as_shape(beta, [batch, heads]),
        scale=specialised(given.get("scale", 1), key_width)
        / specialised(given.get("divisor", 1), key_width),
        normalise=normalised.pop(),
        sigmoid_beta="sigmoid_beta" in given,
    )


_mamba_time = call(aten.softplus.default, _spread("gate") + _spread("gate_bias"))
_rates = call(aten.expand.default, _regrouped(_rate).named("rate"), ANYTHING)
_mamba_decay = call(
    aten.exp.default,
    _regrouped(_mamba_time.named("time")).named("times") * _regrouped(_rates).named("rates"),
)
_mamba_value = _regrouped(tensor("values").where(lambda node: value_of(node).ndim == 3))
_mamba_write = (
    _regrouped(tensor("time")).named("write_times") * _shared_heads("key").named("keys")
) * _mamba_value.named("written")
_mamba_state = stored(
    _state * _regrouped(_mamba_decay).named("decay") + _regrouped(_mamba_write).named("write"),
    _store,
)
_mamba_read = _regrouped(
    call(
        aten.bmm.default,
        _regrouped(_mamba_state, rounds=True).named("matrices"),
        _shared_heads("query").named("queries"),
    )
)
_skipped = tensor("values") * _spread("skip")


@rule(_mamba_read.named("read") + _skipped, site=LINEAR_ATTENTION)
def recognise_mamba(
    state: Tensor, values: Tensor, gate: Tensor, result: Tensor, **given: Any
) -> Tensor:
    """Its state is transposed."""
    require(state.ndim == 4)
    batch, heads, width, key_width = state.shape
    shapes = dict.fromkeys(("stored", "decay", "write"), tuple(state.shape))
    shapes |= dict.fromkeys(("times", "write_times", "written"), (batch, heads, width, 1))
    shapes |= dict.fromkeys(("gate_spread", "read"), (batch, heads, width))
    shapes |= dict.fromkeys(("gate_bias_spread", "skip_spread"), (heads, width))
    shapes |= dict.fromkeys(("gate_bias_lone", "skip_lone"), (heads, 1))
    shapes |= {"gate_lone": (batch, heads, 1), "keys": (batch, heads, 1, key_width)}
    shapes |= {"rate": (heads, 1, 1), "rates": (heads, width, key_width)}
    shapes |= {
        "matrices": (batch * heads, width, key_width),
        "queries": (batch * heads, key_width, 1),
    }
    require(all(same_shape(given[n].shape, shape) for n, shape in shapes.items()))
    require(same_shape(values.shape, [batch, heads, width]))
    gate = as_shape(gate, [batch, heads])
    return _step(state.mT, values, result, given, gate=gate, scale=1.0, delta=False)


RECOGNISE = (recognise_delta_rule, recognise_mamba)
