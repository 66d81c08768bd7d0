"""The memory that joining costs.

A launch list runs in one call, so all that is computed for it is alive at once, and so is each
result that something else reads. Run one by one, its ops would free each after its last use.
"""

from dataclasses import dataclass, field

from torch import fx

from fusedk.lowering.graph.nodes import base_of, is_stored, is_view, tensors_in, value_of
from fusedk.lowering.ops.definition import OPS
from fusedk.lowering.passes.select import is_result
from fusedk.lowering.shapes import example_size
from fusedk.lowering.torch_internals import storage_of

_NEGLIGIBLE_BYTES = 2**19


@dataclass(frozen=True)
class Footprint:
    """The memory that a launch list's ops hold so far."""

    held: dict[fx.Node, tuple[int, fx.Node]] = field(default_factory=dict)  # Bytes and last reader.
    inner: frozenset[fx.Node] = frozenset()  # The results that only ops read.
    needed: int = 0  # The most of what is held that is wanted at one time.
    largest_inner: int = 0

    def with_op(self, op: fx.Node) -> "Footprint":
        held, inner, largest = dict(self.held), self.inner, self.largest_inner
        for node in {op, *map(_maker_of, op.all_input_nodes)} - inner - held.keys():
            if is_stored(node) or not (readers := _readers(node)):
                continue
            if node is op and all(reader.target in OPS for reader in readers):
                inner, largest = inner | {op}, max(largest, _bytes(op))
            else:
                held[node] = _bytes(node), max(readers)
        wanted = sum(size for size, last_reader in held.values() if not last_reader < op)
        return Footprint(held, inner, max(self.needed, wanted), largest)

    def is_wasteful(self) -> bool:
        """A list may keep as much for too long as one of its own intermediates takes anyway."""
        surplus = sum(size for size, _ in self.held.values()) - self.needed
        return surplus > max(self.largest_inner, _NEGLIGIBLE_BYTES)


def _maker_of(operand: fx.Node) -> fx.Node:
    base = base_of(operand)
    return base.all_input_nodes[0] if is_result(base) else base


def _readers(node: fx.Node) -> list[fx.Node]:
    passes_on = [user for user in node.users if is_view(user) or is_result(user)]
    others = [user for user in node.users if user not in passes_on]
    return others + [reader for user in passes_on for reader in _readers(user)]


def _bytes(node: fx.Node) -> int:
    sizes = {storage_of(x): x.untyped_storage().nbytes() for x in tensors_in(value_of(node))}
    return sum(example_size(size) or 0 for size in sizes.values())
