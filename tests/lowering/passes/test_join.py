"""Launch lists must keep the order of writes, and every value that is seen outside them."""

import pytest
import torch
import torch.nn.functional as F
from torch._dynamo.utils import counters
from torch.utils._pytree import tree_map

from fusedk import ops
from fusedk.lowering.runtime.platform import runtime_for


def norm(x):
    return F.rms_norm(x, x.shape[-1:], eps=1e-5)


def agrees(function, *inputs, remainder="aten", **settings):
    compiled = torch.compile(
        function, backend="fusedk", options={"remainder": remainder}, **settings
    )
    ours, eager = (tree_map(torch.clone, inputs) for _ in range(2))
    results = (compiled(*ours), ours), (function(*eager), eager)
    torch.testing.assert_close(*results, atol=1e-4, rtol=1e-4)


def entries(launches):
    return [launch.entry for launch in launches]


def test_a_norm_that_is_also_returned_is_stored(launches):
    def model(x, weight):
        rows = norm(x)
        return F.linear(rows, weight), rows.t()

    agrees(model, torch.randn(2, 16), torch.randn(8, 16))
    assert entries(launches) == ["few_rows"] and launches[0].fields["input.rows.y.data"] is not None


@pytest.mark.parametrize("remainder", ["aten", "inductor"])
def test_a_write_between_two_ops_keeps_its_place(launches, remainder):
    def model(x, weight):
        first = F.linear(x, weight)
        x[0].mul_(2)
        return first, F.linear(x, weight)

    agrees(model, torch.randn(2, 16), torch.randn(8, 16), remainder=remainder)
    assert entries(launches) == ["few_rows", "few_rows"]


def test_a_cache_is_read_before_and_after_its_write(launches):
    def model(x, weight, cache, position):
        old = F.linear(cache, weight)
        cache.index_copy_(0, position, F.linear(x, weight))
        return old, F.linear(cache, weight)

    agrees(model, torch.randn(1, 16), torch.randn(16, 16), torch.randn(4, 16), torch.tensor([2]))
    assert entries(launches).count("few_rows") == 3


def test_weights_that_the_list_computes_are_not_loaded_early(launches):
    agrees(lambda x, w: F.linear(x, F.linear(x, w)), torch.randn(4, 16), torch.randn(16, 16))
    assert [launch.dependent for launch in launches] == [False, False]


def test_a_mask_is_summarised_again_after_its_bias_is_written(launches, own):
    def model(x, bias, position):
        first = ops.attention(x, x, x, bias=bias)
        ops.cache_write(bias, 0, position, x[0, 0, :1])
        return first, ops.attention(x, x, x, bias=bias)

    agrees(model, torch.randn(1, 1, 32, 32), torch.zeros(32, 32), torch.tensor([3]))
    assert entries(launches)[:5].count("summarise_mask") == 2


@pytest.mark.parametrize("remainder", ["aten", "inductor"])
def test_each_size_gets_its_own_plan_from_one_graph(launches, remainder):
    def model(x, weight):
        return F.silu(F.linear(norm(x), weight))

    counters.clear()
    compiled = torch.compile(model, backend="fusedk", options={"remainder": remainder})
    weight = torch.randn(8, 16)
    # With many float32 rows the vendor's product is faster.
    for rows, kernels in [(3, ["few_rows"]), (7, ["few_rows"]), (40, ["norm_rows"])]:
        x = torch.randn(rows, 16)
        torch._dynamo.mark_dynamic(x, 0)
        launches.clear()
        torch.testing.assert_close(compiled(x, weight), model(x, weight))
        assert entries(launches) == kernels
    assert counters["stats"]["unique_graphs"] == 1


def test_an_input_that_is_no_longer_aligned(launches):
    def model(x, weight):
        return F.linear(x, weight)

    compiled = torch.compile(model, backend="fusedk", options={"remainder": "aten"})
    memory, weight = torch.randn(33), torch.randn(8, 16)
    for x in (memory[:32].view(2, 16), memory[1:].view(2, 16)):
        torch.testing.assert_close(compiled(x, weight), model(x, weight))
    assert entries(launches) == ["few_rows"]


@pytest.mark.parametrize(
    ("table_shape", "pairing", "kernels"),
    [
        ((2, 1, 70, 16), "halves", ["gemm"]),
        ((70, 32), "halves", ["gemm"]),
        ((3, 70, 32), "halves", ["gemm", "rotary"]),
        ((70, 16), "adjacent", ["gemm"]),
        ((2, 1, 70, 32), "adjacent", ["gemm"]),
        ((70, 16), "adjacent_to_halves", ["gemm", "rotary"]),
    ],
)
def test_a_rotation_joins_the_product_where_the_heads_share_it(
    launches, table_shape, pairing, kernels
):
    def model(x, weight, bias, cos, sin):
        heads = F.linear(x, weight, bias).view(2, 70, 3, 32).transpose(1, 2)
        return ops.rotary(heads, cos, sin, pairing)

    inputs = [torch.randn(shape).half() for shape in [(2, 70, 16), (96, 16), 96]]
    inputs += torch.randn(2, *table_shape)
    got = torch.compile(model, backend="fusedk", options={"remainder": "aten"})(*inputs)
    assert entries(launches) == kernels
    assert launches[-1].steps[-1].op is ops.rotary
    torch.testing.assert_close(got, model(*inputs), atol=3e-2, rtol=3e-3)


@pytest.mark.parametrize("proven", [True, False])
def test_a_size_that_one_op_refuses_leaves_the_rest_of_its_list_joined(
    launches, monkeypatch, caplog, proven
):
    def model(x, weight, cos, sin):
        hidden = F.linear(norm(x), weight)
        total = hidden + norm(hidden)
        return ops.rotary(norm(total), cos, sin), total

    monkeypatch.setattr(runtime_for(torch.empty(0).device), "proven", proven)
    compiled = torch.compile(model, backend="fusedk", options={"remainder": "aten"})
    constants = torch.randn(16, 16), *torch.randn(2, 8)
    for rows in (3, 40, 40):  # With many float32 rows the vendor's product is faster.
        x = torch.randn(rows, 16)
        torch._dynamo.mark_dynamic(x, 0)
        wanted = model(x, *constants)
        launches.clear()
        with caplog.at_level("INFO", "fusedk"):
            torch.testing.assert_close(compiled(x, *constants), wanted)
    served = [[step.op.name for step in launch.steps] for launch in launches]
    assert served == [["rms_norm"], ["rms_norm", "map_expression", "rms_norm"], ["rotary"]]
    assert caplog.text.count("linear is left to stock ops here: the vendor's product") == 1
