"""Something is written that Inductor still has to read."""

import networkx as nx
import pytest
import torch
import torch.nn.functional as F
import transformers

from support.decoding import check_steps
from support.formulas import attention
from support.tables import each
from support.tensors import embedded


def small_llama(device):
    config = transformers.LlamaConfig(
        vocab_size=256,
        hidden_size=256,
        intermediate_size=256,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        initializer_range=0.06,
    )
    return transformers.AutoModelForCausalLM.from_config(config).to(device).eval()


def test_decoding_with_products_left_to_torch(t):
    check_steps(t, small_llama(t.device), batch=64)
    assert t.fused["kv_write"] == 4


def test_decoding_with_a_hook_between_layers(t):
    model = small_llama(t.device)
    model.model.layers[0].register_forward_hook(lambda _, inputs, y: y + 0.01 * y.flip(-1))
    check_steps(t, model, batch=1)
    assert t.fused["kv_write"] == 4


@torch.library.custom_op("faults::advance", mutates_args=["position"])
def advance(position: torch.Tensor) -> None:
    position += 1


def test_a_value_computed_before_a_users_op_writes(t):
    def f(position, x):
        angle = position * 0.5
        advance(position)
        return (x * position).sum(0) + angle

    t.run(f, t.tensor([3]), t.randn(9, 8))


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_copy_of_a_cache_that_a_list_writes(t, dynamic):
    def f(x, w, cache, position):
        old, halved = cache.clone(), cache * 0.5
        new = F.linear(x, w)
        cache.index_copy_(2, position, new)
        return attention(new, old, cache) + halved[:, :, :1]

    t.run(
        f,
        t.randn(1, 1, 1, 16),
        t.randn(16, 16),
        t.randn(1, 1, 6, 16),
        t.tensor([0]),
        dynamic=dynamic,
    )
    assert t.fused["kv_write"] == 1


def shifted(window):
    window[1:] = window[:-1].clone()
    return window


def pushed(window):
    shifted(window)[0] = 1
    return window.sum(0)


def shifted_product(window):
    return shifted(window @ window.mT) @ window


def permuted(x):
    order = torch.arange(len(x), device=x.device)
    x[order] = x[order.flip(0)] * 2
    return x + 1


def written_then_transposed(x):
    x[torch.arange(2, device=x.device)] = 1.0
    x.copy_(x.mT.clone())
    return x + 1


def written_then_copied(x):
    x[torch.arange(2, device=x.device)] = 1.0
    copy = x.clone()
    x.mul_(2)
    return copy, copy[0]


def scattered_onto_itself(x):
    order = torch.arange(len(x), device=x.device)
    return x.index_add_(0, order.roll(1), x.clone()).sum(0)


def two_views(x):
    view = (x * 2).transpose(0, 1)
    other = view[None]
    return view.add_(1), other


@each(
    two_views=two_views,
    shifted=shifted,
    pushed=pushed,
    shifted_product=shifted_product,
    permuted=permuted,
    transposed=lambda x: x.copy_(x.mT.clone()),
    written_then_transposed=written_then_transposed,
    written_then_copied=written_then_copied,
    scattered_onto_itself=scattered_onto_itself,
    copied_twice=lambda x: x.clone().mT.clone(),
    split_and_joined=lambda x: torch.cat(x.split([3, 4])),
)
def test_a_tensor_and_its_copy(t, row):
    t.run(row, t.randn(7, 8, 8))


def test_a_slice_assigned_in_a_transposed_cache(t):
    def f(cache, new):
        cache[0] = new
        return cache.clone()

    t.run(f, t.randn(2, 8, 7).mT, t.randn(7, 8))
    assert t.fused == {"kv_write": 1}


def test_a_cache_reordered_for_beams(t):
    def step(keys, position, new, beams):
        keys.index_copy_(1, position, new)
        out = attention(new, keys, keys)
        keys.copy_(keys[beams])
        return out

    t.run(step, t.randn(3, 6, 16), t.tensor([4]), t.randn(3, 1, 16), t.tensor([2, 0, 0]))


def saved_before_it_advances(position, last):
    old = position.clone()
    position += 1
    return last.copy_(old)


def swapped(a, b):
    old = a.clone()
    a.copy_(b)
    b.copy_(old)
    return a + 2 * b


def saved_between_two_writes(a, b):
    a[torch.arange(1, device=a.device)] = 7
    b.copy_(a)
    a += 1
    return a + 2 * b


@each(advanced=saved_before_it_advances, swapped=swapped, between=saved_between_two_writes)
def test_one_input_saved_in_another(t, row):
    state = t.tensor([3, 4]), t.tensor([0, 1])
    for _ in range(2):
        t.run(row, *state)


def attends_to_old_memory(q, memory):
    old = memory.clone()
    out = attention(q, old, old)
    memory.copy_(q.detach())
    return out


def scales_by_old_memory(q, memory):
    out = q * (memory * 2).sin()
    memory.add_(1)
    return out


def reads_between_two_writes(q, memory):
    memory[:, :, torch.arange(2, device=q.device)] = 1.0
    out = q @ memory.clone().mT
    memory.mul_(2)
    return out


@each(copied=attends_to_old_memory, computed=scales_by_old_memory, between=reads_between_two_writes)
def test_the_gradient_after_a_write_to_an_input(t, row):
    t.run(row, t.randn(1, 2, 8, 16, grad=True), t.randn(1, 2, 8, 16))


def test_the_gradient_after_a_write_to_an_input_that_needs_one(t):
    def write(h, w):
        out = w * (h * 2).sin()
        h.mul_(3)
        return out

    def f(run, x, w):
        h = x + 1
        return torch.autograd.grad((run(h, w) + h).sum(), (x, w))

    x, w = t.randns(2, 4, 8, grad=True)
    got = f(lambda *args: t.call(write, *args), x, w)
    torch.testing.assert_close(got, f(write, x, w))


@pytest.mark.parametrize("donating", [False, True], ids=["switched off", "retained"])
def test_a_cached_backward_pass_that_overwrites_what_it_saved(t, donating):
    """It must not be served to a graph that is differentiated twice."""

    def loss(x, w, labels):
        return F.cross_entropy(F.linear(x, w), labels)

    x, w = t.randn(43, 64, grad=True), t.randn(1031, 64, scale=0.2, grad=True)
    labels = t.ints(1031, 43)
    t.run(lambda *args: loss(*args), x, w, labels)
    with torch._functorch.config.patch(donated_buffer=donating, enable_autograd_cache=False):
        losses = t.call(loss, x, w, labels), loss(x, w, labels)
        for factor in (3.0, -0.5):
            found = (torch.autograd.grad(y * factor, (x, w), retain_graph=True) for y in losses)
            torch.testing.assert_close(*found)


def latest_first(nodes):
    """An order of Inductor's kernels that keeps only the dependencies that it knows of."""
    makers = {name: node for node in nodes for name in node.get_buffer_names()}
    order = nx.DiGraph()
    order.add_nodes_from(nodes)
    for node in nodes:
        order.add_edges_from((makers[x.name], node) for x in node.unmet_dependencies)
    order.remove_edges_from(list(nx.selfloop_edges(order)))
    return list(nx.lexicographical_topological_sort(order, lambda node: -nodes.index(node)))


@torch._inductor.config.patch(_post_fusion_custom_pass=latest_first, force_disable_caches=True)
@pytest.mark.filterwarnings("ignore:dynamo_pgo force disabled")
def test_a_loop_that_is_reshaped_to_be_fused_still_follows_its_list(t):
    """On a CPU, the flat loop for `y` takes the two axes of the sum after it."""

    def f(x, w, shift):
        y = F.linear(x, w).cos()
        return y, F.linear(y + shift, w)

    t.run(f, t.randn(1, 2, 8), t.randn(8, 8), t.randn(8))
    assert t.fused == {"linear": 2}


def _shift_rows(x, w, cache, order):
    """The list writes a copy of the reordered cache, since its rows have gaps."""
    y = F.linear(x, w)
    cache.copy_(cache[order])
    cache[1:] = cache[:-1].clone()
    return y, cache + 1


def _fill_a_product(x, w, cache, order):
    y = x @ w.T
    shifted = y[1:] * 2
    y[y > 0] = 0
    return shifted + y[:-1], y


def _advance_a_copy(x, w, cache, order):
    cache.copy_(cache[order])
    first = cache[0].clone()
    advance(cache)
    return cache * first


@pytest.mark.parametrize("f", [_shift_rows, _fill_a_product, _advance_a_copy])
def test_a_view_of_a_temporary_is_read_as_it_was_before_a_write(t, f):
    # Inductor stores a custom op's operands early only once it has lowered that op before.
    for rows in (5, 7):
        cache, order = embedded(t.randn(2, rows, 16), offset=0, gap=8), t.ints(2, 2)
        torch.compiler.reset()
        t.run(f, t.randn(3, 8), t.randn(8, 8), cache, order)


@pytest.mark.parametrize(
    "idle",
    [
        lambda x, other: other.copy_(x[1:, :8]),
        lambda x, other: x[1:].clone(),
        lambda x, other: x[1:, ::2] * 1,
        lambda x, other: x[:, 1:] + 0,
    ],
    ids=["copied", "cloned", "times one", "plus zero"],
)
def test_a_copy_that_is_addressed_by_its_strides_keeps_them(t, idle):
    """Inductor drops the idle op, and its operand has another offset or other strides."""

    def f(x, other):
        written = idle(x, other)
        advance(written[1:])
        return written * 2, idle(x + 0, other.clone()).as_strided((5,), (3,), 1) * 2

    t.run(f, embedded(t.randn(5, 8)), t.randn(4, 8))


@pytest.mark.parametrize("grad", [False, True])
@pytest.mark.parametrize("layout", [{"offset": 0, "gap": 3}, {"offset": 5}], ids=str)
def test_a_view_of_a_written_input_is_returned_with_its_strides(t, layout, grad):
    def f(x, step):
        view = x[None].expand(2, *x.shape)
        x.add_(step)
        return view, x.split(2)[1].mT

    values, step = t.randn(4, 6), t.randn(6, grad=grad)
    calls = (lambda *args: t.call(f, *args, dynamic=True)), f
    got, wanted = (call(embedded(values, **layout), step) for call in calls)
    torch.testing.assert_close(got, wanted, check_stride=True)


def test_two_views_of_a_value_that_was_written_share_it(t):
    def f(x, w):
        y = x @ w
        heads, columns = y.unflatten(-1, (-1, 8)).transpose(1, 2).mT, y.mT
        columns[..., -1] = 0.5
        return heads, columns

    t.run(f, t.randn(40, 2, 16), t.randn(16, 16))


def test_a_copy_between_two_writes_is_returned_apart(t):
    def f(x):
        advance(x)
        between = x.clone()
        x[0] = 0.5
        advance(x)
        return between

    def twice(x):
        advance(x)
        between = x.clone()
        advance(x)
        return between

    for function in (f, twice):
        t.run(function, t.randn(3, 4))
