"""The memory that joining costs.

A launch list runs in one call, so all that is computed for it is alive at once, and so is each
result that something else reads. Run one by one, its ops would free each after its last use.
"""

from collections import Counter
from dataclasses import dataclass, field
from itertools import accumulate

from torch import fx

from fusedk.lowering.graph.nodes import is_part, is_stored, is_view, tensors_in, value_of
from fusedk.lowering.ops.definition import OPS
from fusedk.lowering.passes.op_nodes import is_result, maker_of
from fusedk.lowering.shapes import example_size
from fusedk.lowering.torch_internals import storage_of

_NEGLIGIBLE_BYTES = 2**19
_SPARE_SHARE = 0.02
_FREED = "fusedk_freed"


@dataclass(frozen=True)
class Footprint:
    """The memory that a launch list's ops hold so far."""

    held: dict[fx.Node, tuple[int, fx.Node]] = field(default_factory=dict)  # Bytes and last reader.
    inner: frozenset[fx.Node] = frozenset()  # The results that only ops read.
    needed: int = 0  # The most of what is held that is wanted at one time.
    largest_inner: int = 0

    def with_op(self, op: fx.Node) -> "Footprint":
        held, inner, largest = dict(self.held), self.inner, self.largest_inner
        for node in {op, *map(maker_of, op.all_input_nodes)} - inner - held.keys():
            if (is_stored(node) and _FREED not in node.meta) or not (readers := _readers(node)):
                continue
            if node is op and all(reader.target in OPS for reader in readers):
                inner, largest = inner | {op}, max(largest, _bytes(op))
            else:
                held[node] = _bytes(node), max(readers)
        wanted = sum(size for size, last_reader in held.values() if not last_reader < op)
        return Footprint(held, inner, max(self.needed, wanted), largest)

    def is_wasteful(self, spare_bytes: float) -> bool:
        """A list may keep as much for too long as one of its own intermediates takes anyway."""
        surplus = sum(size for size, _ in self.held.values()) - self.needed
        return surplus > max(self.largest_inner, spare_bytes, _NEGLIGIBLE_BYTES)


def note_freed(placeholder: fx.Node) -> None:
    """The input is freed after its last use, as what a forward pass has saved is."""
    placeholder.meta[_FREED] = True


def headroom_in(graph: fx.Graph) -> dict[fx.Node, int]:
    """At each node, how much more could be alive before the graph's peak grew by a small share.

    Only what ops read or the graph returns is counted, since Inductor stores little else.
    """
    changes: Counter[fx.Node] = Counter()
    for node in graph.nodes:
        readers = [] if is_view(node) or is_result(node) else _readers(node)
        stays = (node.op == "placeholder" or is_part(node)) and _FREED not in node.meta
        if is_stored(node) or any(x.target in OPS or x.op == "output" for x in readers):
            changes[node] += _bytes(node) * bool(readers)
            if readers and not stays:
                changes[max(readers).next] -= _bytes(node)
    alive = list(accumulate(changes[node] for node in graph.nodes))
    most = int(max(alive) * (1 + _SPARE_SHARE))
    return {node: most - size for node, size in zip(graph.nodes, alive, strict=True)}


def _readers(node: fx.Node) -> list[fx.Node]:
    passes_on = [user for user in node.users if is_view(user) or is_result(user)]
    others = [user for user in node.users if user not in passes_on]
    return others + [reader for user in passes_on for reader in _readers(user)]


def _bytes(node: fx.Node) -> int:
    sizes = {storage_of(x): x.untyped_storage().nbytes() for x in tensors_in(value_of(node))}
    return sum(example_size(size) or 0 for size in sizes.values())
