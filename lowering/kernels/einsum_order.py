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
    """Pairs of places in the list of operands. A pair leaves the list, and its product joins it."""

    def elements(labels: set[str]) -> int:
        return math.prod(sizes[label] for label in labels)

    def search(terms: list[set[str]]) -> tuple[int, Order]:
        options = []
        for pair in combinations(range(len(terms)), 2):
            a, b = (terms[i] for i in pair)
            rest = [term for i, term in enumerate(terms) if i not in pair]
            product = (a | b) & output.union(*rest)
            moved = sum(map(elements, (a, b, product)))
            options.append(
                (elements(a | b) + _PRODUCTS_PER_ELEMENT * moved, pair, [*rest, product])
            )
        if len(terms) > _MOST_SEARCHED:
            options = [min(options, key=lambda option: option[0])]
        orders = []
        for cost, pair, left in options:
            later_cost, later = search(left)
            orders.append((cost + later_cost, [pair, *later]))
        return min(orders, default=(0, []))

    return search(terms)[1]
