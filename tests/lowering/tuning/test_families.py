"""Each family's declared space."""

from dataclasses import replace
from typing import get_args

import pytest
import torch

from fusedk import templates, tuning
from fusedk.lowering import ops
from fusedk.lowering.configs.choice import Family
from fusedk.lowering.library.indexer.logits import indexer_logits
from fusedk.lowering.library.prenorm import prenorm_product
from fusedk.lowering.tuning import search
from support.planning import meta, planner_of
from support.targets import TARGETS


def of_template(kernel, *args):
    return lambda device: kernel.plan(args, None, device)[1]


def of_gradients(heads):
    sums = meta(*heads.shape[:3], 2, dtype=torch.float32)
    given = dict.fromkeys(("incoming", "result", "query", "key", "value"), heads)
    return planner_of(ops.attention_gradients, log_sum_exp=sums, **given)


X, HEADS, CHOSEN = meta(2048, 2048), meta(2, 8, 2048, 64), meta(2, dtype=torch.int64)
PROBLEMS = {
    "attention": lambda: planner_of(ops.attention, HEADS, HEADS, HEADS),
    "attention gradients": lambda: of_gradients(HEADS),
    "decode attention": lambda: planner_of(ops.attention, HEADS[:, :, :1], HEADS, HEADS),
    "elementwise 1-D": lambda: of_template(templates.elementwise(torch.mul), X, X),
    "elementwise 2-D": lambda: of_template(templates.elementwise(torch.mul), X, X.T),
    "few columns": lambda: planner_of(ops.chosen_linear, X[:2], CHOSEN, meta(4, 2048, 512).mT),
    "few rows": lambda: planner_of(ops.linear, X[:2], X),
    "gemm": lambda: planner_of(ops.linear, X[:256], X),
    "indexer": lambda: planner_of(
        indexer_logits, meta(8, 8, 64), X[:, :64], None, X[:8, :8].float()
    ),
    "norm": lambda: planner_of(ops.rms_norm, X, None, 1e-5),
    "pre-norm product": lambda: planner_of(prenorm_product, X, X[:8].float()),
    "product": lambda: of_template(templates.product(), X, X),
    "reduce 1-D": lambda: of_template(templates.reduce(torch.mul), X, X),
    "reduce columns": lambda: of_template(templates.reduce(torch.mul, dim=0), X, X),
    "reduce rows": lambda: of_template(templates.reduce(torch.mul, dim=1), X, X),
    "skinny gemm": lambda: planner_of(ops.linear, X[:48], X),
}
ONLY_HOPPER = ("attention", "attention gradients", "indexer", "skinny gemm")


@pytest.mark.parametrize("family", sorted(set(get_args(Family)) - {"contest"}))
def test_each_candidate_has_launches_of_its_own(family):
    planned = PROBLEMS[family]()
    for device, _ in map(TARGETS.get, ["sm_90a"] if family in ONLY_HOPPER else ["sm_90a", "apple"]):
        choice = next(x.choice for x in planned(device) if x.choice)
        assert (choice.family, choice.reason(choice.default)) == (family, None)
        configs, plans = search.first_generation(choice), set()
        for config in configs:
            forced = replace(device, forced=((choice.key, tuple(vars(config).items())),))
            plans.add(
                repr([(x.source, x.blocks, x.block_groups, x.fields) for x in planned(forced)])
            )
        assert len(plans) == len(configs) > 1


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU's clock")
def test_a_search_with_real_times(runtime, own):
    a, b = torch.randn(2, 512, 512, dtype=torch.bfloat16)
    with tuning.search(seconds=0) as findings:
        results = ops.linear(a, b), templates.product()(a, b.T)
    assert [x.family for x in findings] == ["gemm", "product"]
    assert all(x.tried > 1 and 0 < x.microseconds_after <= x.microseconds_before for x in findings)
    for y in results:
        torch.testing.assert_close(y, (a.double() @ b.double().T).bfloat16(), rtol=0.01, atol=0.01)
