"""Boosted trees as plain arrays: their predictions, and the file that holds them."""

import gzip
import json
import math
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fusedk.lowering.runtime.disk_cache import note_use

# Raise the version when a feature changes its meaning: trees fitted before would misread it.
_FORMAT, _VERSION = "fusedk tuning predictor", 1
_MOST_BYTES = 2**22  # Once unpacked.
_MOST_TREES, _MOST_NODES = 2048, 255
_COLUMNS: Sequence[np.dtype[Any]] = np.dtype("<f8"), np.dtype("<i2"), np.dtype("u1")
LEAF = -1


@dataclass(frozen=True, eq=False)
class Trees:
    """The arrays have a row for each tree and a column for each node, the root first.

    A node leads to the next if the feature that it tests is at most its number, and otherwise to
    its right child. A leaf's number is its part of the prediction.
    """

    problems: int  # That they learnt from.
    ranges: Mapping[str, Sequence[int]]  # The least and the most of each size among those.
    features: int
    baseline: float
    numbers: NDArray[np.float64]
    tested: NDArray[np.int16]  # A feature, or `LEAF`.
    right: NDArray[np.uint8]

    def predict(self, samples: Sequence[Sequence[float]]) -> list[float]:
        count, width = self.numbers.shape
        numbers, tested, right = self.numbers.ravel(), self.tested.ravel(), self.right.ravel()
        features = np.array(samples, dtype=np.float64).reshape(len(samples), self.features)
        # Each sample walks down each tree, and all that are not yet at a leaf step together.
        roots = np.tile(np.arange(count) * width, len(samples))
        nodes, walking = roots.copy(), np.arange(len(roots))
        while len(walking := walking[tested[nodes[walking]] != LEAF]):
            at = nodes[walking]
            goes_left = features[walking // count, tested[at]] <= numbers[at]
            nodes[walking] = np.where(goes_left, at + 1, roots[walking] + right[at])
        return [*map(float, self.baseline + numbers[nodes].reshape(-1, count).sum(axis=1))]

    def as_bytes(self) -> bytes:
        """A line of JSON and then the arrays, in gzip, whose checksum shows any damage."""
        head = {"format": _FORMAT, "version": _VERSION, "shape": self.numbers.shape}
        head |= {x: getattr(self, x) for x in ("problems", "ranges", "features", "baseline")}
        columns = zip((self.numbers, self.tested, self.right), _COLUMNS, strict=True)
        body = b"".join(np.asarray(column, dtype).tobytes() for column, dtype in columns)
        return gzip.compress(json.dumps(head).encode() + b"\n" + body, mtime=0)


def read_trees(path: Path) -> Trees:
    """Raises `OSError` or `ValueError` unless the trees are safe to evaluate."""
    try:
        if path.stat().st_size > _MOST_BYTES:
            raise ValueError(f"it has over {_MOST_BYTES} bytes")
        with gzip.open(path) as file:
            contents = file.read(_MOST_BYTES + 1)
        if len(contents) > _MOST_BYTES:
            raise ValueError(f"it unpacks to over {_MOST_BYTES} bytes")
        head, _, body = contents.partition(b"\n")
        trees = _decoded(json.loads(head), body)
        note_use(path, path.read_bytes())
        return trees
    except (EOFError, RecursionError, zlib.error) as error:
        raise ValueError(f"it is damaged: {error}") from None


def _decoded(head: Any, body: bytes) -> Trees:
    if not isinstance(head, dict) or head.get("format") != _FORMAT:
        raise ValueError("fusedk did not write it")
    if head.get("version") != _VERSION:
        raise ValueError(f"its version is {head.get('version')!r}, not {_VERSION}")
    match head:
        case {
            "shape": [int(count), int(width)],
            "problems": int(problems),
            "ranges": dict(ranges),
            "features": int(features),
            "baseline": float(baseline),
        } if (
            0 < count <= _MOST_TREES
            and 0 < width <= _MOST_NODES
            and 0 < problems < 2**63
            and len(body) == count * width * sum(dtype.itemsize for dtype in _COLUMNS)
            and all(map(_is_range, ranges.values()))
        ):
            columns: list[NDArray[Any]] = []
            for dtype in _COLUMNS:
                start = sum(column.nbytes for column in columns)
                flat = np.frombuffer(body, dtype, count * width, start)
                columns.append(flat.reshape(count, width))
            if _is_sound(trees := Trees(problems, ranges, features, baseline, *columns)):
                return trees
    raise ValueError("it is damaged")


def _is_range(value: Any) -> bool:
    return isinstance(value, list) and list(map(type, value)) == [int, int]


def _is_sound(trees: Trees) -> bool:
    """A child lies after its parent and in the same tree, so every walk ends at a leaf."""
    width = trees.numbers.shape[1]
    leads_on = (np.arange(width) + 1 < trees.right) & (trees.right < width)
    return bool(
        math.isfinite(trees.baseline)
        and (np.abs(trees.numbers) < 1e9).all()  # Features are logarithms, and speeds are shares.
        and LEAF <= int(trees.tested.min()) <= int(trees.tested.max()) < trees.features
        and leads_on[trees.tested != LEAF].all()
    )
