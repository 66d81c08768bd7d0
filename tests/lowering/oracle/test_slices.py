"""Stock ops give the same a slice at a time, and in bounded memory."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from fusedk.lowering import ops
from fusedk.lowering.library.indexer.logits import indexer_logits
from fusedk.lowering.library.rotary.paged import paged_attention
from fusedk.lowering.ops.definition import results_in
from fusedk.lowering.oracle import slices
from fusedk.lowering.oracle.reference import stock_ops
from support.every_op import EVERY_OP
from support.indexer import FP8, ints, paged_cache, small_integers
from support.paged import caches
from support.planning import meta
from support.tables import each

randn = torch.randn


def heads(queries=9, keys=11):
    return {
        "query": randn(2, 4, queries, 8),
        "key": randn(2, 2, keys, 8),
        "value": randn(2, 2, keys, 6),
    }


def scores():
    return {
        "mask": randn(2, 1, 1, 11) > -1,
        "bias": randn(4, 9, 11),
        "causal": True,
        "soft_cap": 2.0,
    }


def gradients(given, **more):
    result, sums, _ = ops.attention_for_backward.reference(**given)
    return (
        given | more | {"incoming": torch.randn_like(result), "result": result, "log_sum_exp": sums}
    )


def paged(shuffled):
    keys, values = caches(torch.float32, shuffled, width=8, page=4)
    return {
        "query": randn(2, 4, 3, 8),
        "key_cache": keys,
        "value_cache": values,
        "window": 4,
        "block_table": ints([2, 0], [1, 2]),
        "lengths": ints(7, 3),
        "sinks": randn(4),
    }


def indexer(*batch):
    starts = torch.randint(4, (*batch, 5)).int()
    return {
        "query": randn(*batch, 5, 3, 8),
        "keys": randn(*batch, 12, 8),
        "starts": starts,
        "key_scales": randn(*batch, 12),
        "weights": randn(*batch, 5, 3),
        "ends": starts + 6,
    }


def paged_indexer(lengths):
    cache = paged_cache(small_integers(3, 64, 8), torch.rand(3, 64))
    return {
        "query": small_integers(2, 3, 2, 8),
        "cache": cache,
        "weights": randn(6, 2),
        "lengths": lengths,
        "table": ints([2, 0], [1, 2]),
        "max_context": 100,
        "clean": False,
    }


def pair():
    return {
        "x": randn(2, 5, 16),
        "gate_weight": randn(9, 16),
        "up_weight": randn(9, 16),
        "up_bias": randn(9),
    }


def fp8_layer(scales, *experts):
    given = {"x": small_integers(7, 16), "x_scales": randn(7, 2), "dtype": torch.float32}
    return given | {"weight": small_integers(*experts, 21, 16), "scales": randn(*experts, *scales)}


def mxfp4_layer():
    weight, scales = torch.randint(256, (9, 2, 16)).byte(), torch.randint(120, 128, (9, 2)).byte()
    return {"x": randn(3, 64), "x_scales": None, "weight": weight, "scales": scales}


def mixture():
    given = {"x": randn(9, 8), "ids": torch.randint(3, (9, 2)), "weights": randn(9, 2)}
    return given | {
        "up_weight": randn(3, 6, 8),
        "down_weight": randn(3, 8, 6),
        "residual": randn(9, 8),
    }


def logits():
    return {"logits": randn(2, 5, 13), "labels": torch.randint(13, (2, 5))}


CASES = {
    "attention": lambda: heads() | {"causal": True},
    "attention with everything": lambda: heads() | scores() | {"sinks": randn(4)},
    "attention_for_backward": lambda: heads() | scores(),
    "attention_gradients": lambda: gradients(heads() | {"causal": True}),
    "attention_gradients of a bias": lambda: gradients(heads() | scores(), of_bias=True),
    "sink_attention": lambda: {
        "query": randn(5, 4, 8),
        "cache": randn(2, 12, 2, 8),
        "sinks": randn(4),
        "past": 6,
        "window": 4,
    },
    "paged_attention": lambda: paged(False),
    "paged_attention shuffled": lambda: paged(True),
    "indexer_logits": indexer,
    "indexer_logits compact": lambda: indexer(2) | {"max_keys": 7, "clean": False},
    "paged_indexer_logits": lambda: paged_indexer(ints(90, 5)),
    "paged_indexer_logits for each query": lambda: paged_indexer(ints([3, 70, 90], [1, 2, 9])),
    "linear": lambda: {
        "x": randn(2, 5, 16),
        "weight": randn(9, 16),
        "bias": randn(9),
        "residual": randn(2, 5, 9),
    },
    "linear of a vector": lambda: {"x": randn(16), "weight": randn(9, 16)},
    "accumulate_linear": lambda: {"y": randn(5, 9), "x": randn(5, 16), "weight": randn(9, 16)},
    "gated_linear": pair,
    "gated_linear_for_backward": pair,
    "gradients_through_gate": lambda: {
        "incoming": randn(7, 8),
        "weight": randn(8, 9),
        "up": randn(7, 9),
        "gate": randn(7, 9),
        "activation": "silu",
    },
    "apply_gate": lambda: {"h": randn(7, 9), "separate_gate": randn(7, 9), "activation": "silu"},
    "scaled_linear in blocks": lambda: fp8_layer((3, 2)),
    "scaled_linear with one scale": lambda: fp8_layer((1, 1)) | {"x_scales": randn(1, 1)},
    "scaled_linear of MXFP4": mxfp4_layer,
    "scaled_expert_linear": lambda: fp8_layer((3, 2), 3) | {"offsets": ints(0, 4, 4, 6)},
    "experts": mixture,
    "cross_entropy": logits,
    "cross_entropy_for_backward": logits,
    "cross_entropy_in_place": logits,
    "rms_norm": lambda: {"x": randn(3, 5, 8), "weight": randn(8)},
    "layer_norm": lambda: {"x": randn(3, 5, 8), "bias": randn(8)},
}


@pytest.mark.parametrize("name", CASES)
def test_slices_give_the_whole(monkeypatch, name):
    op = EVERY_OP[name.split()[0]]
    given = op.bind(**CASES[name]())
    for most in (1, 50, 250, 500, 2**24):
        monkeypatch.setattr(slices, "MOST_ELEMENTS", most)
        ours, theirs = (tree_map_only(torch.Tensor, torch.clone, given) for _ in range(2))
        got = [x.fill_(torch.nan) for x in results_in(op.layout(ours))]
        with stock_ops():
            slices.compute_in_slices(op, ours, got)
            wanted = [*results_in(op.fallback(theirs)), *map(theirs.get, op.writes)]
        torch.testing.assert_close([*got, *map(ours.get, op.writes)], wanted, rtol=1e-4, atol=1e-4)


class LargestTemporary(TorchDispatchMode):
    size = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        if not any(returned.alias_info for returned in function._schema.returns):
            self.size = max(
                [self.size, *(x.nbytes for x in tree_leaves(result) if torch.is_tensor(x))]
            )
        return result


Q, K, TERMS = meta(1, 4, 4096, 64), meta(1, 2, 4096, 64), meta(1, 4, 4096, 2, dtype=torch.float32)
PAGES, TABLE, LENGTHS = (
    meta(4096, 16, 2, 64),
    meta(8, 4096, dtype=torch.int32),
    meta(8, dtype=torch.int32),
)
ROWS, WEIGHT = meta(2048, 2048), meta(2**15, 2048)


@each(
    attention=(ops.attention, Q, K, K, None, None, meta(4), None, None, True),
    forward=(ops.attention_for_backward, Q, K, K),
    backward=(ops.attention_gradients, Q, Q, TERMS, Q, K, K),
    paged=(paged_attention, meta(8, 4, 1, 64), PAGES, PAGES, TABLE, LENGTHS),
    indexer=(indexer_logits, meta(1024, 16, 64), K[0, 0], None, meta(1024, 16).float()),
    linear=(ops.linear, ROWS.float(), WEIGHT),
    quantised=(ops.scaled_linear, ROWS, None, WEIGHT.to(FP8), meta(256, 16).float()),
    loss=(ops.cross_entropy, WEIGHT, meta(2**15, dtype=torch.int64)),
)
def test_no_temporary_is_larger_than_a_slice(row):
    op, given = row[0], row[0].bind(*row[1:])
    results = results_in(op.layout(given))
    with LargestTemporary() as whole:
        op.fallback(given)
    with LargestTemporary() as sliced:
        slices.compute_in_slices(op, given, results)
    assert sliced.size <= 4 * slices.MOST_ELEMENTS <= whole.size / 4
