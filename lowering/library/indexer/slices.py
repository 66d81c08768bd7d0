"""How the oracle computes the indexer's logits on stock ops, a slice at a time."""

from fusedk.lowering.library.indexer.logits import indexer_logits, paged_indexer_logits
from fusedk.lowering.ops.definition import Arguments
from fusedk.lowering.oracle.slices import SLICERS, Results, Slices, boxes, parts_of


def _indexer(given: Arguments, results: Results) -> Slices:
    *rows, heads, _ = given["query"].shape
    for box in boxes(rows, heads * max(given["keys"].shape[-2], given["max_keys"])):
        sliced = parts_of(given, box, "query", "weights", "starts", "ends")
        yield given | sliced | parts_of(given, box[:-1], "keys", "key_scales"), [results[0][box]]


def _paged_indexer(given: Arguments, results: Results) -> Slices:
    batch, queries, heads, width = given["query"].shape
    weights, logits = (x.unflatten(0, (batch, queries)) for x in (given["weights"], results[0]))
    for box in boxes((batch, queries), (heads + width) * given["max_context"]):
        sliced = parts_of(given, box, "query", "lengths") | parts_of(given, box[:1], "table")
        if given["lengths"].ndim == 1:
            sliced["lengths"] = sliced["lengths"] - (queries - box[1].stop)
        sliced["weights"] = weights[box].flatten(0, 1)
        yield given | sliced, [logits[box].flatten(0, 1)]


SLICERS[indexer_logits] = _indexer
SLICERS[paged_indexer_logits] = _paged_indexer
