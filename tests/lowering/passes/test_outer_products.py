import pytest
import torch

from fusedk.lowering.graph.nodes import aten
from fusedk.lowering.passes.outer_products import spell_outer_products
from fusedk.patterns.respell import respell


@pytest.mark.parametrize(
    ("left", "right", "autocast", "spelt"),
    [
        ((3, 1, 4), (1, 1, 5), False, True),
        ((1, 4), (2, 1, 5), False, True),
        ((2, 4), (2, 5), False, False),
        ((1, 4), (1,), False, False),
        ((1, 4), (1, 5), True, False),
    ],
)
def test_only_a_float32_product_with_nothing_to_sum(left, right, autocast, spelt):
    def backend(module, _):
        respell(module.graph)
        spell_outer_products(module)
        assert spelt != any(node.target is aten.matmul.default for node in module.graph.nodes)
        return module.forward

    a, b = torch.randn(left).mT, torch.randn(right)
    with torch.autocast("cpu", enabled=autocast):
        result = torch.compile(lambda: a @ b, backend=backend)()
        torch.testing.assert_close(result, a @ b, check_stride=True)
