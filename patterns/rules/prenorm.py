"""A narrow float32 GEMM of bfloat16 rows, and the squares of the same rows."""

from collections.abc import Iterator

import torch
from torch import Tensor, fx

from fusedk.lowering import ops
from fusedk.lowering.graph.effects import erase_unused, is_barrier, writes
from fusedk.lowering.graph.nodes import VALUE, aten, between, is_tensor, is_view, storages, value_of
from fusedk.lowering.graph.sites import fused_sites, set_fused_sites, site_at
from fusedk.lowering.graph.sizes import Inexpressible, Sizes
from fusedk.lowering.library.prenorm import MOST_COLUMNS, prenorm_product
from fusedk.lowering.shapes import example_size, same_layout
from fusedk.patterns.language import Call, Match, call, one_of, tensor
from fusedk.patterns.matcher import require, rule
from fusedk.patterns.recorder import adopt, emit, record
from fusedk.patterns.spellings import is_last, maybe_upcast, square, upcast


def _is_narrow(node: fx.Node) -> bool:
    return 0 < (example_size(value_of(node).shape[0]) or 0) <= MOST_COLUMNS


_a = tensor("a").where(lambda node: value_of(node).dtype == torch.bfloat16)
_b = tensor("b").where(lambda node: value_of(node).dtype == torch.float32).where(_is_narrow)
_PRODUCT = call(ops.linear, upcast(_a), _b)
_SQUARES = one_of(
    *(call(op, square(upcast(_a)), keep="total") for op in (aten.sum.dim_IntList, aten.mean.dim))
)


@rule(
    call(ops.linear, call(ops.rms_norm, maybe_upcast(_a), weight=None, keep="norm"), _b),
    site="prenorm",
)
def recognise_normed_product(a: Tensor, b: Tensor, norm: Call, result: Tensor) -> Tensor:
    """A norm with no weight only scales each row, which can as well come after the GEMM."""
    require(not result.requires_grad and norm.result.dtype == torch.float32)
    require(norm["rounding"] in (None, torch.float32) and not norm["weight_offset"])
    product, squares = prenorm_product(a, b)
    return product * torch.rsqrt(squares / a.shape[-1] + norm["eps"]).unsqueeze(-1)


def join_products_and_squares(graph: fx.Graph) -> None:
    """This is no rule, since neither of its two results leads to the other."""
    for product in graph.find_nodes(op="call_function", target=ops.linear.opaque):
        if first := next(_PRODUCT.match(product, Match()), None):
            for squares in list(_descendants(first.captures["a"], depth=3)):
                both = next(_SQUARES.match(squares, first), None)
                if both and _join(product, squares, both):
                    break


def _descendants(node: fx.Node, depth: int) -> Iterator[fx.Node]:
    for user in node.users:
        yield from _descendants(user, depth - 1) if depth > 1 else [user]


def _join(product: fx.Node, squares: fx.Node, match: Match) -> bool:
    """One op takes the place of the earlier, if nothing between them could tell."""
    a, b, total = (match.captures[name] for name in ("a", "b", "total"))
    rows, olds = value_of(a), [value_of(product), value_of(squares)]
    if not is_last(total["dim"], rows) or any(x.requires_grad for x in olds):
        return False
    earlier = min(product, squares)
    late = _making(b, after=earlier)
    touched = storages([a, b, *match.nodes, *(x for n in late or () for x in n.all_input_nodes)])
    crossed = between(min(match.nodes), max(match.nodes))
    if late is None or any(is_barrier(node) or writes(node) & touched for node in crossed):
        return False

    def build() -> list[Tensor]:
        new, sums = prenorm_product(rows, value_of(b))
        sums = sums / rows.shape[-1] if total.target is aten.mean.dim else sums
        return [new, sums.view(olds[1].shape)]

    news, calls = record(build, rows.fake_mode)
    if not all(map(same_layout, news, olds)):
        return False
    for node in late:
        earlier.prepend(node)
    try:
        added = emit(calls, [a, b], earlier, Sizes(product.graph))
    except Inexpressible:
        return False
    finals = [next(node for node in added if value_of(node) is new) for new in news]
    op = added[0]
    set_fused_sites(op, (*fused_sites(product), site_at(product, "prenorm")))
    for old, final in zip((product, squares), finals, strict=True):
        adopt(added, final, value_of(old))
        old.replace_all_uses_with(final)
    op.meta[VALUE] = tuple(value_of(added[1:3]))
    erase_unused([product, squares])
    return True


def _making(node: fx.Node, after: fx.Node) -> list[fx.Node] | None:
    """The views and casts that lead to `node` and stand too late. None if other nodes do."""
    if node < after:
        return []
    movable = is_tensor(node) and (is_view(node) or node.target is aten.to.dtype)
    parts = [_making(operand, after) for operand in node.all_input_nodes] if movable else [None]
    return None if None in parts else sorted({node, *(x for part in parts for x in part or ())})


RECOGNISE = (recognise_normed_product,)
