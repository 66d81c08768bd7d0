"""Taking `cat` into the launch list, where kernels store their results straight into its slices."""

import operator
from functools import partial

from torch import fx

from fusedk.lowering import ops
from fusedk.lowering.checks import FLOATS
from fusedk.lowering.graph.building import add_call, replace_with_equal
from fusedk.lowering.graph.effects import all_writes, erase_unused, scopes_of
from fusedk.lowering.graph.nodes import (
    aten,
    base_of,
    is_tensor,
    is_view,
    named_arguments,
    readers_of,
    storages,
    value_of,
)
from fusedk.lowering.graph.sites import fused_sites, set_fused_sites
from fusedk.lowering.kernels import table
from fusedk.lowering.ops.definition import OPS
from fusedk.lowering.ops.policy import Policy
from fusedk.lowering.ops.rotary_options import RotaryOptions
from fusedk.lowering.passes.op_nodes import device_of, is_joinable, maker_of
from fusedk.lowering.passes.select import accept_like, select_like
from fusedk.lowering.shapes import (
    axis_order,
    example_size,
    inverse_order,
    same,
    same_layout,
    same_shape,
)

_MOST_PIECES = 8
_STACK_AND_COPY = [aten.reshape.default, aten.permute.default, aten.clone.default]


def _cats(graph: fx.Graph) -> list[fx.Node]:
    """The contiguous `cat`s of floats that need no gradient, and whose tensors nothing writes."""
    cats = graph.find_nodes(op="call_function", target=aten.cat.default)
    written = all_writes(graph.nodes) if cats else set()

    def is_plain(cat: fx.Node) -> bool:
        if not all(map(is_tensor, (cat, *_pieces(cat)))) or len(_pieces(cat)) > _MOST_PIECES:
            return False
        y = value_of(cat)
        alike = all((x.dtype, x.ndim) == (y.dtype, y.ndim) for x in value_of(_pieces(cat)))
        known = all(example_size(n) is not None for n in y.shape)
        plain = alike and known and y.dtype in FLOATS and not y.requires_grad and y.is_contiguous()
        return bool(plain) and written.isdisjoint(storages([cat, *_pieces(cat)]))

    return list(filter(is_plain, cats))


def _pieces(cat: fx.Node) -> list[fx.Node]:
    return list(named_arguments(cat)["tensors"])


def _axis(cat: fx.Node) -> int:
    return int(named_arguments(cat)["dim"] % value_of(cat).ndim)


def simplify_cats(graph: fx.Graph, policy: Policy) -> None:
    returned, scopes = storages(graph.output_node().all_input_nodes), scopes_of(graph)
    for cat in _cats(graph):
        whole = _whole_of(cat)
        if whole and returned.isdisjoint(storages([cat])) and _has_one_scope(cat, scopes):
            replace_with_equal(cat, whole)
        elif len(cat.users) == 1 and _has_one_scope(cat, scopes):
            _rotate_pieces(cat, next(iter(cat.users)), policy)
    for cat in _cats(graph):
        _join_in_memory_order(cat)


def _has_one_scope(cat: fx.Node, scopes: dict[fx.Node, int]) -> bool:
    """Whether no barrier parts it from its users: a hook there could tell two tensors apart."""
    return all(scopes.get(user, scopes[cat]) == scopes[cat] for user in cat.users)


def _whole_of(cat: fx.Node) -> fx.Node | None:
    """The tensor that the pieces are the slices of, in order."""
    y, axis = value_of(cat), _axis(cat)
    whole = _parent(_pieces(cat)[0])
    if whole is None or not same_layout(value_of(whole), y):
        return None
    offset = value_of(whole).storage_offset()
    for piece in _pieces(cat):
        x = value_of(piece)
        in_place = same(x.storage_offset(), offset) and all(map(same, x.stride(), y.stride()))
        if _parent(piece) is not whole or not in_place:
            return None
        offset = offset + x.shape[axis] * y.stride(axis)
    return whole


def _parent(view: fx.Node) -> fx.Node | None:
    if not is_view(view):
        return None
    source = view.all_input_nodes[0]
    return source.all_input_nodes[0] if view.target is operator.getitem else source


def _rotate_pieces(cat: fx.Node, rotary: fx.Node, policy: Policy) -> None:
    """Move RoPE on joined tokens to each piece, where it can join the piece's kernel."""
    if OPS.get(rotary.target) is not ops.rotary or not device_of(rotary).architecture.is_gpu:
        return
    given, y, axis = named_arguments(rotary), value_of(rotary), _axis(cat)
    lengths = [x.shape[axis] for x in value_of(_pieces(cat))]
    plain = RotaryOptions.of(value_of(given)).is_plain and given["x"] is cat and not y.requires_grad
    fixed = all(isinstance(n, int) for n in lengths) and axis < y.ndim - 1
    if not (
        plain and fixed and y.is_contiguous() and all(_is_storable(x, cat) for x in _pieces(cat))
    ):
        return

    def rows(table: fx.Node, start: int, length: int) -> fx.Node:
        own = axis - y.ndim
        if value_of(table).ndim < -own or same(value_of(table).shape[own], 1):
            return table
        return add_call(rotary, rotary, aten.narrow.default, table, own, start, length)

    turned = []
    for index, (piece, length) in enumerate(zip(_pieces(cat), lengths, strict=True)):
        tables = {name: rows(given[name], sum(lengths[:index]), length) for name in ("cos", "sin")}
        arguments = (given | tables | {"x": piece}).values()
        turned.append(add_call(rotary, rotary, ops.rotary.opaque, *arguments))
        set_fused_sites(turned[-1], fused_sites(rotary))
        select_like(turned[-1], rotary, policy)
    set_fused_sites(rotary, ())
    rotary.target, rotary.args, rotary.kwargs = aten.cat.default, (turned, axis), {}
    erase_unused([cat])


def _join_in_memory_order(cat: fx.Node) -> None:
    """Join heads that were split from tokens as their GEMMs store them. Attention reads either."""
    pieces, is_attended = _pieces(cat), all(OPS.get(x.target) is ops.attention for x in cat.users)
    order, *others = (axis_order(value_of(piece)) for piece in pieces)
    is_permuted = order != sorted(order) and order[-1] == max(order)
    alike = is_permuted and all(other == order for other in others)
    if is_attended and alike and all(_is_storable(piece, cat) for piece in pieces):
        add = partial(add_call, cat, cat)
        stored = [add(aten.permute.default, piece, order) for piece in pieces]
        joined = add(aten.cat.default, stored, order.index(_axis(cat)))
        cat.replace_all_uses_with(add(aten.permute.default, joined, inverse_order(order)))
        erase_unused([cat])


def _is_storable(piece: fx.Node, cat: fx.Node) -> bool:
    """Whether a GPU kernel gives the piece, and nothing else reads it."""
    maker, result = maker_of(piece), base_of(piece)
    if not (is_joinable(maker) and table.stores_anywhere(OPS[maker.target])):
        return False
    whole = readers_of(result) == [cat] and same(value_of(result).numel(), value_of(piece).numel())
    return whole and device_of(maker).architecture.is_gpu


def stack_in_final_order(graph: fx.Graph) -> None:
    """Turn a contiguous copy of a permuted stack into one `cat`, as of packed heads' gradients."""
    for cat in _cats(graph):
        chain = [cat]
        while len(chain) < 4 and len(chain[-1].users) == 1:
            chain += chain[-1].users
        if [x.target for x in chain[1:]] != _STACK_AND_COPY:
            continue
        _, stack, permuted, copy = chain
        pieces, axis = _pieces(cat), _axis(cat)
        shapes = [[*x.shape[:axis], len(pieces), *x.shape[axis:]] for x in value_of(pieces)]
        is_stack = all(same_shape(value_of(stack).shape, shape) for shape in shapes)
        if (
            is_stack
            and value_of(copy).is_contiguous()
            and all(_is_storable(x, cat) for x in pieces)
        ):
            order = [dim % value_of(stack).ndim for dim in named_arguments(permuted)["dims"]]
            add = partial(add_call, copy, copy)
            turned = [
                add(aten.permute.default, add(aten.unsqueeze.default, x, axis), order)
                for x in pieces
            ]
            copy.target, copy.args, copy.kwargs = aten.cat.default, (turned, order.index(axis)), {}
            erase_unused([permuted])


def claim_cats(graph: fx.Graph, policy: Policy) -> None:
    """Make an op of each `cat` that is mostly pieces which our kernels can store in place.

    Inductor would compute the other pieces in the pass that copies them, so they must be few. It
    also does the whole for nothing within the pass of its own readers.
    """
    for cat in _cats(graph):
        if not any(reader.target in OPS or reader.op == "output" for reader in readers_of(cat)):
            continue
        stored = [piece for piece in _pieces(cat) if _is_storable(piece, cat)]
        if stored and 2 * sum(map(_elements, stored)) >= _elements(cat):
            cat.args, cat.kwargs = (_pieces(cat), _axis(cat)), {}
            cat.target = ops.concatenate.opaque
            accept_like(cat, maker_of(stored[0]), policy)


def _elements(node: fx.Node) -> int:
    return example_size(value_of(node).numel()) or 0
