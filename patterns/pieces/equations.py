"""Reading a two-operand einsum as a batched GEMM."""

from dataclasses import dataclass

from torch import Tensor

from fusedk.patterns.matcher import require

_NOT_A_PRODUCT = "the einsum is not a batched matrix product"


@dataclass(frozen=True)
class Labelled:
    """A tensor with one character for each axis."""

    tensor: Tensor
    labels: str

    def arranged(self, order: str) -> Tensor:
        """The tensor with its axes in this order, and size 1 for those it lacks."""
        require(set(self.labels) <= set(order), _NOT_A_PRODUCT)
        x = self.tensor.permute([self.labels.index(c) for c in order if c in self.labels])
        for axis, label in enumerate(order):
            x = x if label in self.labels else x.unsqueeze(axis)
        return x


def parse(equation: str, a: Tensor, b: Tensor) -> tuple[Labelled, Labelled, str, str]:
    """The two operands, the label that is summed over, and the labels of the result."""
    inputs, arrow, output = equation.replace(" ", "").partition("->")
    require(arrow, "the einsum leaves its result implicit")
    terms = list(zip(inputs.split(","), (a, b), strict=True))
    spans = [x.ndim - len(term.replace("...", "")) for term, x in terms]
    spare = "0123456789"[: max(spans)]  # Digits name the axes that an ellipsis covers.
    first, second = (
        Labelled(x, term.replace("...", spare[len(spare) - span :]))
        for (term, x), span in zip(terms, spans, strict=True)
    )
    output = output.replace("...", spare)
    summed = set(first.labels + second.labels) - set(output)
    require(all(len(set(x.labels)) == x.tensor.ndim for x in (first, second)), _NOT_A_PRODUCT)
    require(len(summed) == 1 and summed <= set(first.labels) & set(second.labels), _NOT_A_PRODUCT)
    return first, second, summed.pop(), output
