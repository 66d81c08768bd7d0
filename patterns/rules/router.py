"""Routers: a softmax and a top-k in either order, perhaps renormalised."""

from typing import Any

import torch
from torch import Tensor

from fusedk.lowering import ops
from fusedk.lowering.graph.nodes import aten
from fusedk.lowering.ops.routing import MOST_EXPERTS
from fusedk.lowering.shapes import example_size
from fusedk.patterns.language import ANYTHING, Call, Pattern, argument, call, tensor
from fusedk.patterns.matcher import SEVERAL, require, rule
from fusedk.patterns.spellings import cast, is_last, item, maybe_cast, maybe_upcast, require_floats

scores = tensor("scores")


def _softmax(of: Pattern) -> Pattern:
    return call(aten.softmax.int, of, argument("softmax_axis"), ANYTHING).named("softmax")


def _top(of: Pattern) -> Pattern:
    return item(call(aten.topk.default, of, argument("k"), argument("axis")).named(SEVERAL), 0)


def _router(normalise: bool, scores: Tensor, softmax: Tensor, result: Tensor, **found: Any) -> Any:
    require(
        scores.ndim and is_last(found["axis"], scores) and is_last(found["softmax_axis"], scores)
    )
    # Sampling from a vocabulary is spelt the same, and is no router.
    require(0 < (example_size(scores.shape[-1]) or 0) <= MOST_EXPERTS and found["k"] > 0)
    require_floats(scores, softmax)
    require(softmax.dtype in (scores.dtype, torch.float32), "the softmax rounds its scores first")
    return ops.top_k_routing(scores, found["k"], normalise, result.dtype, torch.int64, False)


@rule(_top(maybe_cast(_softmax(maybe_upcast(scores)).shared())), site="router")
def recognise_softmax_first(**found: Any) -> Any:
    return _router(False, **found)


@rule(_softmax(maybe_upcast(_top(scores))), site="router")
def recognise_top_k_first(**found: Any) -> Any:
    return _router(True, **found)


_weights = item(call(ops.top_k_routing, keep="router").named(SEVERAL), 0)
_total = call(aten.sum.dim_IntList, tensor("weights"), argument("axes"), True)


@rule(_weights.named("weights") / _total)
def absorb_normalisation(router: Call, axes: Any, result: Tensor) -> Any:
    require(is_last(axes, result))
    return router(normalise=True, dtype=result.dtype)


@rule(cast(_weights))
def absorb_cast(router: Call, result: Tensor) -> Any:
    return router(dtype=result.dtype)


RECOGNISE = (recognise_softmax_first, recognise_top_k_first, absorb_normalisation, absorb_cast)
