"""A write through a view whose elements share memory. AOTAutograd alone gets the base wrong."""

import torch
import torch.nn.functional as F

import fusedk
from support.tables import each


def expanded(x):
    return x[..., :1].expand_as(x)


def assigned(x):
    expanded(x)[1, :, 2] = 5


def incremented(x):
    column = expanded(x)[..., 1]
    column += 1


@each(
    part_of_an_expansion=lambda x: expanded(x).mT[..., :1].zero_(),
    whole_expansion=lambda x: expanded(x).fill_(3),
    assignment=assigned,
    operator=incremented,
    inplace_flag=lambda x: F.relu(expanded(x).unbind(-1)[2], True),
    out=lambda x: torch.neg(x[0, 0, :1] * 2, out=x[0, 0, :1].expand(3, 1)[2]),
    windows=lambda x: x.unfold(-1, 2, 1)[:, :, 1].mul_(2),
)
def test_the_base_sees_the_write(t, row):
    def program(a, b):
        total = a + b
        row(total)
        return total, total * 2

    t.run(program, *t.randns(2, 3, 4, 5))


def test_an_input_that_is_expanded(t):
    def program(x):
        x[0].add_(1)
        return x * 2

    t.run(program, t.randn(4).expand(3, 4))


def test_writes_before_an_expansion_or_after_a_copy_leave_the_graph_compiled(t):
    def program(x, keep):
        wide = x.sin().add_(1)[None].expand(3, -1)
        return wide.contiguous().mul_(2), keep.expand(3, -1) & keep, F.relu(wide, False)

    assert not fusedk.explain(program, t.randn(4), t.keep_mask(4)).to_dict()["untouched_graphs"]


def test_a_view_of_an_output_beside_written_inputs_that_overlap(t):
    """The outputs are alike in shape, so a view of the wrong one would raise no error."""

    def model(x, table, row, weight):
        row.zero_()
        y = F.linear(x, weight) + table
        return weight * 2, weight * 3, weight * 4, y, y[1:]

    table = t.randn(4, 4)
    t.run(model, t.randn(4, 4), table, table[0], t.randn(4, 4, grad=True))
