"""Reading an einsum's equation, and choosing the order in which its operands are contracted."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from itertools import combinations

Order = list[tuple[int, int]]
_MOST_SEARCHED = 6  # With more operands, the cheapest pair is taken first.
_PRODUCTS_PER_ELEMENT = 256  # That take as long as moving one element through memory.


def labels_of(
    equation: str, shapes: Sequence[Sequence[int]]
) -> tuple[list[list[str]], list[str], dict[str, int]]:
    """The labels of each operand and of the result, and their sizes. The equation is valid."""
    inputs, arrow, output = equation.replace(" ", "").replace("...", ".").partition("->")
    written = inputs.split(",")
    spans = [
        len(shape) - len(term.replace(".", "")) for term, shape in zip(written, shapes, strict=True)
    ]
    if not arrow:
        once = sorted(label for label, n in Counter(inputs).items() if n == 1 and label.isalpha())
        output = "." + "".join(once)

    def spelled_out(term: str, span: int) -> list[str]:
        """The axes of an ellipsis are numbered from the last, as they broadcast."""
        before, _, after = term.partition(".")
        return [*before, *(map(str, range(span, 0, -1)) if "." in term else ()), *after]

    terms = list(map(spelled_out, written, spans))
    sizes: dict[str, int] = {}
    for term, shape in zip(terms, shapes, strict=True):
        sizes |= {n: size for n, size in zip(term, shape, strict=True) if sizes.get(n, 1) == 1}
    return terms, spelled_out(output, max(spans)), sizes


def contraction_order(terms: list[set[str]], output: set[str], sizes: Mapping[str, int]) -> Order:
    """Pairs of places in the list of operands. A pair leaves the list, and its product joins it.

    Left to right is the order that the author chose, so it stays unless another is clearly cheaper.
    """

    def elements(labels: set[str]) -> int:
        return math.prod(sizes[label] for label in labels)

    def contract(terms: list[set[str]], pair: tuple[int, int]) -> tuple[int, list[set[str]]]:
        a, b = (terms[i] for i in pair)
        rest = [term for i, term in enumerate(terms) if i not in pair]
        product = (a | b) & output.union(*rest)
        moved = sum(map(elements, (a, b, product)))
        return elements(a | b) + _PRODUCTS_PER_ELEMENT * moved, [*rest, product]

    def search(terms: list[set[str]]) -> tuple[int, Order]:
        pairs = list(combinations(range(len(terms)), 2))
        if len(terms) > _MOST_SEARCHED:
            pairs = [min(pairs, key=lambda pair: contract(terms, pair)[0])]
        orders = []
        for pair in pairs:
            cost, left = contract(terms, pair)
            later_cost, later = search(left)
            orders.append((cost + later_cost, [pair, *later]))
        return min(orders, default=(0, []))

    least, cheapest = search(terms)
    as_written, total = left_to_right(len(terms)), 0
    for pair in as_written:
        cost, terms = contract(terms, pair)
        total += cost
    return cheapest if least < 0.8 * total else as_written


def left_to_right(operands: int) -> Order:
    return [(0, 1), *((0, last) for last in range(operands - 2, 0, -1))]
