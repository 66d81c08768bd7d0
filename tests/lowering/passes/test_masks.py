"""A term of a mask that holds everywhere does not make it square."""

import pytest
import torch
import torch.nn.functional as F

from support.tables import each

TOKENS = 72


def overwritten(queries, padding):
    everywhere = queries.new_ones(TOKENS, 1, dtype=torch.bool)
    everywhere[5:9] = False
    return everywhere & padding


@pytest.mark.parametrize("dynamic", [False, True])
@each(
    as_in_transformers=(lambda q, p: q.new_ones((), dtype=torch.bool) & (q >= 0) & p, 1),
    expanded=(lambda q, p: (p & (q >= -1)).expand(2, 1, len(q), len(q)), 1),
    two_terms_stay=(lambda q, p: (q >= 0) & p & (q.mT != 3), 1),
    nothing_stays=(lambda q, p: (q >= 0).expand(2, 1, len(q), len(q)), None),
    not_everywhere=(lambda q, p: (q >= 1) & p, TOKENS),
    shifted_queries=(lambda q, p: (q - 1 >= 0) & p, TOKENS),
    windowed=(lambda q, p: (q >= 0) & (q >= q.mT) & p, TOKENS),
    overwritten=(overwritten, TOKENS),
)
def test_rows_of_the_mask(lists, launches, row, dynamic):
    mask_of, rows = row

    def model(query, key, value, padding):
        mask = mask_of(
            torch.arange(query.shape[2], device=query.device)[:, None], padding[:, None, None]
        )
        return F.scaled_dot_product_attention(query, key, value, mask)

    padding = torch.arange(TOKENS) < torch.tensor([[50], [9]])
    lists(model, *torch.randn(3, 2, 2, TOKENS, 32).bfloat16(), padding, dynamic=dynamic)
    mask = launches[-1].steps[0]["mask"]
    assert (None if mask is None else mask.shape[-2]) == rows


@pytest.mark.parametrize("padding", [(9,), (2, 1, 1, 9)])
def test_stock_attention_takes_the_narrow_mask_in_training(t, padding):
    def model(query, key, value, keep):
        mask = (torch.arange(9, device=keep.device)[:, None] >= 0) & keep
        return F.scaled_dot_product_attention(query, key, value, mask)

    t.run(model, *t.randns(3, 2, 2, 9, 8, grad=True), t.keep_mask(*padding))
    assert t.fused == {"attention": 1}
