"""Writes to a tensor that nothing else can see are spelt as plain ops, which rules can match."""

import operator
from functools import partial
from typing import Any

import torch
from torch import Tensor, fx

from fusedk.lowering.graph.effects import Scopes, all_writes, erase_unused, is_factory, scopes_of
from fusedk.lowering.graph.nodes import (
    VALUE,
    aten,
    base_of,
    between,
    is_tensor,
    is_view,
    storages,
    value_of,
)
from fusedk.lowering.graph.sites import origin_of
from fusedk.lowering.graph.sizes import Inexpressible, Sizes
from fusedk.lowering.shapes import axis_order, example_size, same, same_shape, same_strides
from fusedk.lowering.torch_internals import OpOverload
from fusedk.patterns.layout import RELAYOUT
from fusedk.patterns.recorder import adopt, below_autograd, emit, record, replay, set_requires_grad
from fusedk.patterns.spellings import as_dtype, channels_of, expanded

_OUT_OF_PLACE: dict[Any, Any] = {
    aten.add_.Tensor: aten.add.Tensor,
    aten.clamp_.default: aten.clamp.default,
    aten.div_.Tensor: aten.div.Tensor,
    aten.exp_.default: aten.exp.default,
    aten.index_copy_.default: aten.index_copy.default,
    aten.index_put_.default: aten.index_put.default,
    aten.masked_fill_.Scalar: aten.masked_fill.Scalar,
    aten.masked_fill_.Tensor: aten.masked_fill.Tensor,
    aten.mul_.Tensor: aten.mul.Tensor,
    aten.relu_.default: aten.relu.default,
    aten.rsqrt_.default: aten.rsqrt.default,
    aten.scatter_.src: aten.scatter.src,
    aten.scatter_.value: aten.scatter.value,
    aten.sigmoid_.default: aten.sigmoid.default,
    aten.silu_.default: aten.silu.default,
    aten.sqrt_.default: aten.sqrt.default,
    aten.sub_.Tensor: aten.sub.Tensor,
    aten.tanh_.default: aten.tanh.default,
}
# With other indices these may write to a cache, whose rules want them in place.
_ONLY_BY_RANK = (aten.index_copy_.default, aten.scatter_.src, aten.scatter_.value)
_ARGSORTS = (aten.argsort.default, aten.argsort.stable)
_RANKINGS = (aten.sort.default, aten.sort.stable, aten.topk.default)


def drop_writes_to_temporaries(graph: fx.Graph) -> None:
    scopes, sizes = scopes_of(graph), Sizes(graph)
    for node in list(graph.nodes):
        if node.target in _OUT_OF_PLACE and (node.target not in _ONLY_BY_RANK or _by_rank(node)):
            _spell_out_of_place(node, scopes)
    for node in list(graph.nodes):
        is_blank = is_tensor(node) and (is_factory(node) or node.target is aten.clone.default)
        if is_blank and not _spell_only_slice(node, scopes, sizes):
            _spell_assembly(node, scopes, sizes)


def _spell_out_of_place(node: fx.Node, scopes: Scopes) -> None:
    """Spell `t.add_(y)` as `t = t + y` where no other name could see `t` change."""
    target = node.args[0]
    assert isinstance(target, fx.Node)
    views = _private_views(target, node)
    if not views or scopes[views[0]] != scopes[node]:
        return
    written, in_place = value_of(target), node.target
    if in_place in (aten.exp_.default, aten.rsqrt_.default) and written.dtype != torch.float32:
        return  # Autocast would widen the plain op's result.
    node.target = _OUT_OF_PLACE[in_place]
    node.meta[VALUE] = written
    result = replay(node, written.fake_mode)
    if not (same_shape(result.shape, written.shape) and same_strides(result, written)):
        node.target = in_place
        return
    if result.dtype != written.dtype:
        node, result = _rounded(node, result, scopes)
    target.replace_all_uses_with(node, lambda user: user > node)
    # Later views share the written value's storage, so that value goes to the new result.
    made = value_of(views[0])
    with below_autograd(written.fake_mode):
        fresh = (
            result if views[0] is target else result.new_empty_strided(made.shape, made.stride())
        )
    set_requires_grad(fresh, made.requires_grad)
    views[0].meta[VALUE] = fresh
    if views[0].target is operator.getitem:
        maker = views[0].all_input_nodes[0]
        maker.meta[VALUE] = tuple(fresh if x is made else x for x in value_of(maker))
    for view in views[1:]:
        view.meta[VALUE] = replay(view, written.fake_mode)


def _rounded(node: fx.Node, wide: Tensor, scopes: Scopes) -> tuple[fx.Node, Tensor]:
    """A write rounds to the dtype of its target, where the plain op would promote."""
    written = value_of(node)
    with node.graph.inserting_after(node):
        cast = node.graph.call_function(aten.to.dtype, (node, written.dtype))
    node.replace_all_uses_with(cast, lambda user: user is not cast)
    cast.meta, node.meta[VALUE] = origin_of(node) | {VALUE: written}, wide
    scopes[cast] = scopes[node]
    return cast, replay(cast, written.fake_mode)


def _private_views(tensor: fx.Node, write: fx.Node) -> list[fx.Node]:
    """A fresh tensor and the views that lead to `tensor`, if nothing before `write` keeps it."""
    earlier = [user for user in tensor.users if user < write]
    if not all(isinstance(n.target, OpOverload) for n in earlier):
        return []
    views = [tensor]
    while is_view(views[0]) and len((base := views[0].all_input_nodes[0]).users) == 1:
        if not is_tensor(base):
            return []
        views.insert(0, base)
    is_fresh = _is_fresh(views[0], write)
    return views if is_fresh and not storages([tensor]) & storages(earlier) else []


def _is_fresh(node: fx.Node, write: fx.Node) -> bool:
    if is_factory(node):  # A cache or an assembly starts so too, and has its own rules.
        return not value_of(node).is_floating_point() or _by_rank(write)
    maker = node.all_input_nodes[0] if node.target is operator.getitem else node
    twins = [] if maker is node else [user for user in maker.users if user is not node]
    others = storages([*maker.all_input_nodes, *twins])
    return isinstance(maker.target, OpOverload) and not storages([node]) & others


def _by_rank(write: fx.Node) -> bool:
    """Whether the write's indices are those that a sort or a `topk` gave."""
    operands = [base_of(n) for n in write.all_input_nodes[1:] if is_tensor(n)]
    seconds = (n for n in operands if n.target is operator.getitem and n.args[1] == 1)
    is_paired = any(n.all_input_nodes[0].target in _RANKINGS for n in seconds)
    return is_paired or any(n.target in _ARGSORTS for n in operands)


def _spell_assembly(blank: fx.Node, scopes: Scopes, sizes: Sizes) -> None:
    """Spell `t[..., ::2] = a; t[..., 1::2] = b` as `stack`, and two runs of channels as `cat`."""
    slices = sorted(blank.users)[:2]
    copies = sorted(copy for part in slices for copy in part.users)
    if len(copies) != 2 or [copy.args[0] for copy in copies] != slices:
        return
    first, last = copies
    if not all(s.target is aten.slice.Tensor for s in slices) or not all(map(_is_fill, copies)):
        return
    if any(user < last for user in blank.users if user not in slices):
        return
    if scopes[blank] != scopes.get(last) or (
        storages(first.all_input_nodes) & all_writes(between(first, last))
    ):
        return
    whole = value_of(blank)
    if whole.requires_grad and not any(value_of(c.args[1]).requires_grad for c in copies):
        return  # A clone that is overwritten still has a gradient, of zeros.
    try:
        _, calls = record(
            partial(_assemble, whole, value_of([c.args for c in copies])), whole.fake_mode
        )
        added = emit(calls, [copy.all_input_nodes[1] for copy in copies], last, sizes)
    except Inexpressible:
        return
    _replace_blank(blank, added, [*copies, *slices], scopes, scopes[last])


def _spell_only_slice(blank: fx.Node, scopes: Scopes, sizes: Sizes) -> bool:
    """Spell `t[:, 0] = a`, as in a loop of one turn, as a copy of `a` if that is all of `t`."""
    part, *later = sorted(blank.users) or [blank]
    if part.target is not aten.select.int or len(part.users) != 1:
        return False
    (copy,), whole = part.users, value_of(blank)
    if not (_is_fill(copy) and copy.args[0] is part and all(user > copy for user in later)):
        return False
    values = value_of(copy.args[1])
    alike = values.dtype == whole.dtype and same_shape(values.shape, value_of(part).shape)
    fills = alike and same(values.numel(), whole.numel()) and whole.is_contiguous()
    if not fills or whole.requires_grad or scopes[blank] != scopes[copy]:
        return False
    _, calls = record(
        lambda: values.unsqueeze(part.args[1]).clone(memory_format=torch.contiguous_format),
        whole.fake_mode,
    )
    added = emit(calls, copy.all_input_nodes[1:], copy, sizes)
    _replace_blank(blank, added, [copy, part], scopes, scopes[copy])
    return True


def _replace_blank(
    blank: fx.Node, added: list[fx.Node], fills: list[fx.Node], scopes: Scopes, scope: int
) -> None:
    """The last of `added` takes the place of the tensor, and of the nodes that filled it."""
    adopt(added, added[-1], value_of(blank))
    scopes |= dict.fromkeys(added, scope)
    for node in fills:
        node.graph.erase_node(node)
    blank.replace_all_uses_with(added[-1])
    erase_unused([blank])


def _is_fill(node: fx.Node) -> bool:
    if node.target is not aten.copy_.default or node.users or not is_tensor(node.args[1]):
        return False
    part, values = value_of(node.args[:2])
    return bool(part.device == values.device and part.is_floating_point())


def _assemble(whole: Tensor, copies: list[list[Tensor]]) -> Tensor:
    found = [(channels_of(part, whole), part, values) for part, values, *_ in copies]
    if not same(found[0][1].storage_offset(), whole.storage_offset()):
        found.reverse()
    a, b = (channels for channels, _, _ in found)
    if a and b and a.step == b.step == 2 and example_size(whole.shape[-1]) is not None:
        int(whole.shape[-1])  # Fixes a symbolic width, or its parity would not be known.
    if not (a and b and same(a.start, 0) and same(a.count + b.count, whole.shape[-1])):
        raise Inexpressible("the parts do not cover the tensor")
    parts = [expanded(as_dtype(values, whole.dtype), part.shape) for _, part, values in found]
    if a.step == b.step == 1 and same(b.start, a.count):
        result = torch.cat(parts, -1)
    elif a.step == b.step == 2 and same(b.start, 1) and same(a.count, b.count):
        result = torch.stack(parts, -1).flatten(-2)
    else:
        raise Inexpressible("the parts overlap")
    return result if same_strides(result, whole) else RELAYOUT(result, axis_order(whole))
