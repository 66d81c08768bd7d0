"""Following the axes of an indexer's scores from their product to the sum over the heads.

Each axis has a letter, or `ONE` if its size is 1. Only the sum shows which letter is the heads'.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from string import ascii_letters
from typing import Any

import torch
from torch import Tensor

from fusedk.lowering.library.indexer.logits import indexer_logits
from fusedk.lowering.shapes import example_size, same, same_shape
from fusedk.patterns.matcher import require
from fusedk.patterns.pieces.equations import Labelled
from fusedk.patterns.spellings import as_dtype, as_shape, expanded, specialised

ONE = "_"
_PARTS = "#$%&"  # Labels that no equation has.
_MOST_HEADS = _MOST_WIDTH = 256  # Beyond, it is more likely a layer of a perceptron.


def labelled(x: Tensor, labels: str) -> Labelled:
    """`x` under the last of the labels, as it would broadcast."""
    own = zip(labels[len(labels) - x.ndim :], x.shape, strict=True)
    return Labelled(x, "".join(ONE if same(size, 1) else label for label, size in own))


def matmul_labels(a: Tensor, b: Tensor) -> tuple[Labelled, Labelled, str, str]:
    """What `equations.parse` gives for an einsum."""
    require(a.ndim > 1 and b.ndim > 1)
    leading = ascii_letters[3 : 1 + max(a.ndim, b.ndim)]
    return labelled(a, leading + "ac"), labelled(b, leading + "cb"), "c", leading + "ab"


def viewed(x: Labelled, view: Tensor) -> Labelled:
    """The labels of a view that only reorders axes, or adds or drops those of size 1."""
    unused = dict(zip(x.labels, zip(x.tensor.shape, x.tensor.stride(), strict=True), strict=True))
    unused.pop(ONE, None)
    labels = ""
    for axis in zip(view.shape, view.stride(), strict=True):
        label = next((c for c, own in unused.items() if all(map(same, axis, own))), ONE)
        require(unused.pop(label, None) or same(axis[0], 1))
        labels += label
    require(not unused)
    return Labelled(view, labels)


def cut_labels(product: Labelled, view: Tensor) -> tuple[str, dict[str, Any]] | None:
    """If the view cuts one axis into several: its label, and new labels with their sizes."""
    old, extra = product.tensor, view.ndim - product.tensor.ndim
    if 0 < extra < len(_PARTS) and old.is_contiguous() and view.is_contiguous():
        for axis, label in enumerate(product.labels):
            parts = view.shape[axis : axis + extra + 1]
            joined = [*view.shape[:axis], math.prod(parts), *view.shape[axis + extra + 1 :]]
            if label != ONE and same_shape(joined, old.shape):
                return label, dict(zip(_PARTS, parts, strict=False))
    return None


def unflattened(x: Labelled, label: str, parts: dict[str, Any]) -> Labelled:
    if label not in x.labels:
        return x
    tensor = x.tensor.unflatten(x.labels.index(label), list(parts.values()))
    return labelled(tensor, x.labels.replace(label, "".join(parts)))


def _letters(x: Labelled) -> set[str]:
    return set(x.labels) - {ONE}


def _grouped(x: Labelled, groups: Sequence[str], sizes: dict[str, Any]) -> Tensor:
    """`x` with one axis for each group of labels, expanded along those that it lacks."""
    order = "".join(groups)
    kept = [size for size, label in zip(x.tensor.shape, x.labels, strict=True) if label != ONE]
    bare = Labelled(as_shape(x.tensor, kept), x.labels.replace(ONE, ""))
    whole = expanded(bare.arranged(order), [sizes[label] for label in order])
    return as_shape(whole, [math.prod(sizes[label] for label in group) for group in groups])


def _factors(
    factors: Sequence[Labelled], by_head: list[str], by_key: list[str], sizes: dict[str, Any]
) -> tuple[Tensor | None, Tensor | None]:
    """The product of the factors that belong to heads, and that of those that belong to keys."""
    found: dict[bool, Tensor] = {}
    for x in factors:
        of_keys = not _letters(x).isdisjoint(by_key[-1])
        groups = by_key if of_keys else by_head
        fits = _letters(x) <= set("".join(groups))
        require(fits, "a factor varies both with the keys and with the queries or heads")
        value = _grouped(Labelled(as_dtype(x.tensor, torch.float32), x.labels), groups, sizes)
        found[of_keys] = found[of_keys] * value if of_keys in found else value
    return found.get(False), found.get(True)


@dataclass
class HeadSum:
    """`relu((a · b) * inner factors) * outer factors`, built up step by step."""

    a: Labelled
    b: Labelled
    depth: str
    scores: Labelled
    score_dtype: torch.dtype
    inner: list[Labelled] = field(default_factory=list)
    outer: list[Labelled] = field(default_factory=list)
    number: float = 1.0

    def follow(self, step: dict[str, Any], rectified: bool) -> None:
        result, labels = step["result"], self.scores.labels
        require(same(result.numel(), self.scores.tensor.numel()))
        if "view" in step:
            self.scores = viewed(self.scores, result)
            return
        self.scores = Labelled(result, labels.rjust(result.ndim, ONE))
        if "factors" in step:
            factors = labelled(step["factors"], self.scores.labels)
            (self.outer if rectified else self.inner).append(factors)
        elif "factor" in step or "divisor" in step:
            number = specialised(step.get("factor", step.get("divisor")), *self.a.tensor.shape)
            require(number > 0 or (rectified and number < 0), "the scores' scale is not positive")
            self.number *= number if "factor" in step else 1 / number

    def logits(self, head: str, result: Labelled) -> Tensor:
        """The sum over `head`, with the axes of `result`."""
        query, keys = (self.a, self.b) if head in self.a.labels else (self.b, self.a)
        order = result.labels.replace(ONE, "")
        batch, rows, columns = (
            "".join(c for c in order if (c in query.labels, c in keys.labels) == owners)
            for owners in ((True, True), (True, False), (False, True))
        )
        require(head in _letters(query) - _letters(keys) and query.tensor.ndim > 2)
        require(self.depth in _letters(query) & _letters(keys) and len(columns) <= 1)
        sizes = {c: n for x in (query, keys) for c, n in zip(x.labels, x.tensor.shape, strict=True)}
        heads, width = (example_size(sizes[c]) or math.inf for c in (head, self.depth))
        require(heads <= _MOST_HEADS and width <= _MOST_WIDTH)
        require(any(head in x.labels for x in self.outer))
        leading = [batch] if batch else []
        by_head, by_key = [*leading, rows, head], [*leading, columns]

        head_scales, key_scales = _factors(self.inner, by_head, by_key, sizes)
        weights, last_scales = _factors(self.outer, by_head, by_key, sizes)
        assert weights is not None
        q = _grouped(query, [*by_head, self.depth], sizes)
        if head_scales is not None:  # Only its size can be taken out of the relu.
            q = (q.float() * head_scales.sign().unsqueeze(-1)).to(q.dtype)
            weights = weights * head_scales.abs()
        weights = weights if self.number == 1 else weights * self.number
        scale_last = key_scales is None and last_scales is not None
        logits = indexer_logits(
            q,
            _grouped(keys, [*by_key, self.depth], sizes),
            last_scales if scale_last else key_scales,
            weights,
            scale_last=scale_last,
            score_dtype=self.score_dtype,
        )
        if last_scales is not None and not scale_last:
            logits = logits * last_scales.unsqueeze(-2)
        own = batch + rows + columns
        if own != order:
            logits = Labelled(as_shape(logits, [sizes[c] for c in own]), own).arranged(order)
        return as_dtype(as_shape(logits, result.tensor.shape), result.tensor.dtype)
