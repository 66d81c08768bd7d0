"""Reading an einsum's equation, and choosing the order in which its operands are contracted."""

import math
from collections.abc import Iterable, Mapping, Sequence
from functools import partial

from opt_einsum import DynamicProgramming
from opt_einsum.parser import parse_einsum_input
from opt_einsum.paths import greedy, optimal

Order = list[tuple[int, int]]
_PRODUCTS_PER_ELEMENT = 256  # So many multiplications take as long as moving one element.
# An intermediate is moved twice: it is written, and then read.
_WITH_TRAFFIC = DynamicProgramming(
    f"combo-{2 * _PRODUCTS_PER_ELEMENT}", cost_cap=False, search_outer=True
)
# Takes the pair that moves least. By default it would take the one that frees most memory.
_GREEDY = partial(greedy, cost_fn=lambda product, a, b, *_: product + a + b)
# Each with the most operands for which it is quick. The first takes a sum within one operand
# to be free, and the second does not but counts only products.
_SEARCHES = (_WITH_TRAFFIC, 8), (optimal, 6), (_GREEDY, math.inf)


def labels_of(
    equation: str, shapes: Sequence[Sequence[int]]
) -> tuple[list[list[str]], list[str], dict[str, int]]:
    """The labels of each operand and of the result, and their sizes. The equation is valid."""
    inputs, output, _ = parse_einsum_input([equation, *map(tuple, shapes)], shapes=True)
    terms = list(map(list, inputs.split(",")))
    sizes: dict[str, int] = {}
    for term, shape in zip(terms, shapes, strict=True):
        sizes |= {n: size for n, size in zip(term, shape, strict=True) if sizes.get(n, 1) == 1}
    return terms, list(output), sizes


def contraction_order(terms: list[set[str]], output: set[str], sizes: Mapping[str, int]) -> Order:
    """Choose the pairs of operands to contract, by index. Each product is appended to the list.

    Left to right is the order that the author chose, so it stays unless another is clearly cheaper.
    """
    as_written = left_to_right(len(terms))
    if len(terms) < 3:
        return as_written
    paths = (search(terms, output, sizes) for search, most in _SEARCHES if len(terms) <= most)
    cost = partial(_cost, terms, output, sizes)
    cheapest = min((_in_pairs(path, len(terms)) for path in paths), key=cost)
    return cheapest if cost(cheapest) < 0.8 * cost(as_written) else as_written


def left_to_right(operands: int) -> Order:
    return [(0, 1), *((0, last) for last in range(operands - 2, 0, -1))]


def _in_pairs(path: Iterable[Sequence[int]], operands: int) -> Order:
    """Turn opt_einsum's path into pairs. A sum over one operand joins its first product."""
    theirs, ours, order = list(range(operands)), list(range(operands)), []
    for product, places in enumerate(path, operands):
        taken = [theirs.pop(place) for place in sorted(places, reverse=True)]
        if len(taken) == 1:
            theirs += taken
            continue
        first, second = sorted(map(ours.index, taken))
        order.append((first, second))
        ours = [*(x for x in ours if x not in taken), product]
        theirs.append(product)
    return order


def _cost(terms: list[set[str]], output: set[str], sizes: Mapping[str, int], order: Order) -> int:
    """Estimate the cost in multiplications. Unlike opt_einsum's, it counts memory traffic."""

    def elements(labels: set[str]) -> int:
        return math.prod(sizes[label] for label in labels)

    terms, total = list(terms), 0
    for first, second in order:
        b, a = terms.pop(second), terms.pop(first)
        terms.append((a | b) & output.union(*terms))
        total += elements(a | b) + _PRODUCTS_PER_ELEMENT * sum(map(elements, (a, b, terms[-1])))
    return total
