"""Where the number of tokens varies, the lengths of a span share their kernels."""

from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
import transformers

from fusedk.lowering import ops
from fusedk.lowering.runtime import cuda
from support.accuracy import assert_accurate
from support.planning import meta, planner_of
from support.tables import each
from support.zoo import ZOO

H100 = cuda.describe((9, 0), 132, "NVIDIA H100 80GB HBM3")  # By name, it has a predictor.
SPANS = [
    range(17, 33),
    range(33, 65, 3),
    range(65, 129, 7),
    range(129, 257, 9),
    range(257, 1025, 37),
    range(1025, 20_000, 501),
]


@each(
    wide=(ops.linear, lambda n: (meta(n, 1024), meta(6144, 1024))),
    deep=(ops.linear, lambda n: (meta(n, 8192), meta(2048, 8192))),
    norm=(ops.rms_norm, lambda n: (meta(n, 2048), meta(2048), 1e-5)),
    attention=(ops.attention, lambda n: (*meta(3, 1, 8, n, 64), meta(n, n, dtype=torch.bool))),
)
def test_a_span_has_one_set_of_kernels(row):
    op, operands = row

    def kernels(length, device):
        return tuple(launch.source for launch in planner_of(op, *operands(length))(device))

    def sets_in_each_span(device):
        return [len({kernels(length, device) for length in span}) for span in SPANS]

    assert sets_in_each_span(replace(H100, tokens_vary=True)) == [1] * len(SPANS)
    assert max(sets_in_each_span(H100)) > 1


def test_a_long_sum_with_few_tiles_is_still_split():
    operands = meta(1100, 16384), meta(192, 16384)
    launches = planner_of(ops.linear, *operands)(replace(H100, tokens_vary=True))
    assert [launch.entry for launch in launches] == ["gemm", "sum_splits"]


@pytest.mark.parametrize(("axis_of", "tokens_vary"), [("x", True), ("keys", False), (None, False)])
def test_only_symbolic_tokens_are_planned_by_span(launches, axis_of, tokens_vary):
    def model(x, weight, keys):
        return F.scaled_dot_product_attention(F.linear(x, weight), keys, keys)

    shapes = {"x": (1, 1, 20, 32), "weight": (32, 32), "keys": (1, 1, 136, 32)}
    given = {name: torch.randn(shape, dtype=torch.bfloat16) / 3 for name, shape in shapes.items()}
    if axis_of:
        torch._dynamo.mark_dynamic(given[axis_of], 2)
    got = torch.compile(model, backend="fusedk", options={"remainder": "aten"})(**given)
    assert_accurate(got, model(*(x.double() for x in given.values())), slack=4)
    chosen = [(x.entry, x.choice.device.tokens_vary) for x in launches if x.choice]
    assert chosen == [("gemm", tokens_vary), ("flash_attention", tokens_vary)]


@torch.no_grad()
def test_a_step_of_any_batch_is_one_list_with_the_kernels_of_its_span(lists, launches):
    model, _ = ZOO["llama"].build("sdpa", torch.empty(0).device, torch.bfloat16)

    def step(tokens, cache):
        return model(tokens, past_key_values=cache).logits

    compiled = torch.compile(step, backend="fusedk", dynamic=True, options={"remainder": "aten"})
    kernels = []
    for batch in (17, 24, 32):
        caches = [transformers.StaticCache(config=model.config, max_cache_len=48) for _ in range(2)]
        for cache in caches:
            cache.early_initialization(batch, 2, 32, torch.bfloat16, model.device)
            for layer in cache.layers:  # Their shapes would be static.
                layer.keys, layer.values = layer.keys.clone(), layer.values.clone()
        tokens = torch.randint(3, 99, (batch, 1))
        launches.clear()
        got, wanted = compiled(tokens, caches[0]), step(tokens, caches[1])
        assert (got - wanted).norm() < 0.02 * wanted.norm()
        kernels.append([launch.source for launch in launches])
    assert kernels[0] == kernels[1] == kernels[2]
    assert [launch.entry for launch in launches].count("gemm") == 5
    assert "rotary" not in [launch.entry for launch in launches]
