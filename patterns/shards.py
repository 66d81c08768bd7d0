"""Linear layers on DTensors are respelt as plain ones on each rank's shards, which rules can match.

Layers that split one input alike sum its gradient with one collective. All others stay as they are.
"""

import inspect
import sys
from dataclasses import dataclass, field
from typing import Any

import torch.nn.functional as F
from torch import Tensor, fx

from fusedk.lowering.graph.effects import is_barrier, note_reads_only
from fusedk.lowering.graph.nodes import VALUE, is_tensor, value_of
from fusedk.lowering.graph.sites import missed_sites, origin_of, site_at
from fusedk.lowering.shapes import same
from fusedk.lowering.torch_internals import is_erased, local_shard, start_of
from fusedk.patterns.matcher import Miss, require
from fusedk.patterns.spellings import linear_operands

_MODULE = "torch.distributed.tensor"  # It is slow to import, and not in every build of torch.
_PLACING = {"device_mesh", "placements", "async_op"}


@dataclass(frozen=True)
class _Split:
    """How a layer is split along one axis of the mesh. Each part is a `Shard`'s axis, or None."""

    operands: tuple[int | None, ...]
    summed_gradients: tuple[str, ...] = ()  # The operands of whose gradient a rank has a term.
    gives_terms: bool = False


@dataclass
class _Region:
    """Nodes with no change of grad mode or other state between them."""

    start: fx.Node
    shards: dict[Any, fx.Node] = field(default_factory=dict)  # Those of inputs, which layers share.


def respell_sharded_layers(graph: fx.Graph) -> None:
    if _MODULE not in sys.modules:
        return
    layers: dict[fx.Node, list[_Split]] = {}
    for node in graph.find_nodes(op="call_function", target=F.linear):
        if type(value_of(node)) is sys.modules[_MODULE].DTensor:
            try:
                layers[node] = _splits_of(node)
            except Miss as refusal:
                missed_sites(node)["linear"] = site_at(node, "linear", str(refusal))
    inputs = graph.find_nodes(op="placeholder")
    unchanging = {node for node in inputs if node.users.keys() <= layers.keys()}
    region = _Region(start_of(graph))
    for node in list(graph.nodes):
        if node in layers:
            _respell(node, layers[node], unchanging, region)
        elif node.op == "placeholder" or (not is_erased(node) and is_barrier(node)):
            region = _Region(node)
    for node in filter(_leaves_its_operands, graph.nodes):
        note_reads_only(node)


def _splits_of(layer: fx.Node) -> list[_Split]:
    types = sys.modules[_MODULE]
    operands, result = value_of(list(linear_operands(layer).values())), value_of(layer)
    mesh = result.device_mesh
    on_mesh = all(type(x) is types.DTensor and x.device_mesh == mesh for x in operands)
    require(on_mesh, "its operands are not all DTensors on one mesh")
    require(mesh.get_coordinate() is not None, "this rank is not in its mesh")
    require(operands[1].ndim == 2, "its weight is not a matrix")
    require(all(map(_is_even, (result, *operands))), "its shards are not equal slices")
    last, whole = result.ndim - 1, types.Replicate()
    known = {
        whole: _Split((None, None, None)),
        types.Partial(): _Split((last, 1, None), gives_terms=True),
        types.Shard(last): _Split((None, 0, 0), ("input",)),
        **{types.Shard(n): _Split((n, None, None), ("weight", "bias")) for n in range(last)},
    }
    for axis, placement in enumerate(result.placements):
        require(placement in known, f"its result is placed as {placement!r}")
        wanted = [whole if n is None else types.Shard(n) for n in known[placement].operands]
        in_place = [x.placements[axis] for x in operands] == wanted[: len(operands)]
        require(in_place, "DTensor must first redistribute its operands")
    return [known[placement] for placement in result.placements]


def _is_even(x: Any) -> bool:
    types, parts = sys.modules[_MODULE], [1] * x.ndim
    for placement, ranks in zip(x.placements, x.device_mesh.shape, strict=True):
        if type(placement) is types.Shard:
            parts[placement.dim] *= ranks
        elif type(placement) not in (types.Replicate, types.Partial):
            return False
    return all(same(size % n, 0) for size, n in zip(x.shape, parts, strict=True))


def shard_of(x: Any, summed_gradients: list[bool], terms: int = 1) -> Tensor:
    """This rank's part. With `terms`, it is added on so many ranks, whose results are summed."""
    partial = sys.modules[_MODULE].Partial()
    pairs = zip(x.placements, summed_gradients, strict=True)
    shard: Tensor = x.to_local(grad_placements=[partial if summed else p for p, summed in pairs])
    if terms == 1:
        return shard
    term = shard.detach() / terms
    # Every rank keeps the whole gradient, as with DTensor's own layer.
    return term + (shard - shard.detach()) if shard.requires_grad else term


def from_shards(y: Tensor, weight: Any, axes: list[int | str | None]) -> Tensor:
    """The DTensor on the weight's mesh that is sharded on these axes, summed, or replicated."""
    types = sys.modules[_MODULE]
    others = {"sum": types.Partial(), None: types.Replicate()}
    placements = [types.Shard(axis) if isinstance(axis, int) else others[axis] for axis in axes]
    return types.DTensor.from_local(y, weight.device_mesh, placements)  # type: ignore[no-any-return]


def _respell(layer: fx.Node, splits: list[_Split], early: set[fx.Node], region: _Region) -> None:
    """The shards of `early` operands are taken at the region's start, so they part no two ops."""
    graph, result, operands = layer.graph, value_of(layer), linear_operands(layer)
    training = result.requires_grad

    def add(target: Any, args: tuple[Any, ...], value: Tensor, after: fx.Node) -> fx.Node:
        with graph.inserting_after(after):
            node = graph.call_function(target, args)
        node.meta = origin_of(layer) | {VALUE: value}
        return node

    def local(x: Any) -> Tensor:
        with local_shard(x).fake_mode:
            return local_shard(x).detach().requires_grad_(training and x.requires_grad)  # type: ignore[no-any-return]

    def shard(name: str, operand: fx.Node) -> fx.Node:
        terms = 1
        for split, ranks in zip(splits, result.device_mesh.shape, strict=True):
            terms *= ranks if name == "bias" and split.gives_terms else 1
        x, summed = value_of(operand), [name in split.summed_gradients for split in splits]
        source = operand.all_input_nodes[0] if terms == 1 and _only_wraps(operand) else None
        if source and not training:
            return source
        # Autograd forbids the use of a shard whose source has been written since it was taken.
        shared = source and len(operand.users) == 1 and not value_of(source)._version
        key = (source if shared else object(), x.device_mesh, x.placements, *summed)
        if key not in region.shards:
            after = region.start if operand in early and terms == 1 else layer.prev
            region.shards[key] = add(shard_of, (operand, summed, terms), local(x), after)
        return region.shards[key]

    shards = tuple(shard(*item) for item in operands.items())
    plain = add(F.linear, shards, local(result), layer.prev)
    axes = ["sum" if p.is_partial() else getattr(p, "dim", None) for p in result.placements]
    layer.target, layer.args, layer.kwargs = from_shards, (plain, operands["weight"], axes), {}
    if not training or "sum" not in axes:  # Versions of torch differ on the gradient of a term.
        _drop_unwrapping(layer, plain)
    if not (rows := operands["input"]).users and _only_wraps(rows):
        graph.erase_node(rows)


def _drop_unwrapping(wrapped: fx.Node, plain: fx.Node) -> None:
    """A result that is wrapped only to be unwrapped again stays plain."""
    steps = [wrapped]
    while len(steps[-1].users) == 1 and _only_renames(user := next(iter(steps[-1].users))):
        steps.append(user)
        if is_tensor(user):
            plain.meta[VALUE] = value_of(user)
            user.replace_all_uses_with(plain)
            for node in reversed(steps):
                node.graph.erase_node(node)
            return


def _converts(node: fx.Node, method: str) -> bool:
    """Whether the node calls DTensor's method, with no option that checks, casts or redirects."""
    target: Any = node.target
    options: Any = node.kwargs
    if inspect.isfunction(target) and target.__module__.startswith("torch."):
        # Older versions of Dynamo hide the options in closures, named such as `prim_to_local`.
        if hidden := inspect.getclosurevars(target).nonlocals:
            options = hidden.get("kwargs_as_value")
        target = target.__name__
    if not isinstance(target, str) or not target.endswith(method) or options is None:
        return False
    return node.op.startswith("call") and not any(options[x] for x in options.keys() - _PLACING)


def _leaves_its_operands(node: fx.Node) -> bool:
    """Redistributing an embedding's masked terms overwrites them."""
    if _converts(node, "redistribute"):
        return _is_even(value_of(node.all_input_nodes[0]))
    wraps = _converts(node, "from_local") or _converts(node, "to_local")
    return wraps or node.target in (shard_of, from_shards)


def _only_wraps(node: fx.Node) -> bool:
    if not _converts(node, "from_local") or not is_tensor(source := node.all_input_nodes[0]):
        return False
    return bool(value_of(node).device == value_of(source).device)


def _only_renames(node: fx.Node) -> bool:
    if not _converts(node, "redistribute"):
        return _converts(node, "to_local")
    return bool(value_of(node).placements == value_of(node.all_input_nodes[0]).placements)
