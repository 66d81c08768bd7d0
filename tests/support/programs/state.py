"""Recipes for what outlives a call: counters, caches, saved copies and weights that are updated."""

from support.programs.heads import TURNS
from support.programs.layers import combine, glue, norm, product
from support.programs.program import STEPS
from support.programs.writer import NAMES, Refused

COPIES = [
    *("{}.clone()", "{}.clone()", "{}.clone()", "{} * 1", "{} + 0", "{} * 2", "{}.clone().mT.mT"),
    *("{0}.to({0}.dtype, copy=True)", "torch.cat([{}])", "torch.empty_like({0}).copy_({0})"),
]
WRITES = [
    "{s}.mul_(0.5)",
    "{s}.copy_({s}.flip(0))",
    "{s}[1:] = {s}[:-1].clone()",
    "{s}[..., :-1] = {s}[..., 1:] * 1",
    "{s}.copy_({s}.roll(1, -2))",
    "{s}.copy_({s}[{rows}])",
    "{s}[{order}] = {s}[{rows}] * 0.5",
    "{s}[{order}[:1]] = {x}[:1]",
    "{s}.index_copy_(0, {order}[:1], {x}[:1])",
    "{s}.index_add_(0, {order}, {s}.clone(), alpha=-0.25)",
    "{s}[0] = {x}[-1]",
    "{s}.copy_({x})",
    "{s}.lerp_({x}, 0.25)",
    "{s}.masked_fill_({x} > 0, 0.5)",
]
UPDATES = [
    "{w}.add_({slope}, alpha=-0.05)",
    "{w}.sub_({slope}, alpha=0.05)",
    "{w}.copy_({slope}.add_({w}, alpha=8) / 16)",
    "{w}.addmm_({y}.T, {x}, beta=0.9, alpha=-0.05)",
    "{w}.addcmul_({slope}, {w}.tanh(), value=-0.05)",
    "torch._foreach_add_([{w}], [{slope}], alpha=-0.05)",
]


def _state(w, shape, dtype, scale=1):
    return w.fresh(shape, dtype, scale, learned=False)


def saved_copy(w, x):
    """A state is copied, written once or twice, and then both it and the copies are read."""
    shape, dtype = w[x].shape, w[x].dtype
    if not w[x].numel():
        raise Refused
    state = _state(w, shape, dtype)
    state = w.let(f"{state}.tanh()") if w.chance(0.15) else state
    count = w.sizes(shape[:1])
    names = {
        "s": state,
        "x": f"{x}.detach()",
        "order": w.given(f"t.randn(*{count}).argsort()"),
        "rows": w.given(f"t.ints({count}[0], *{count})"),
    }
    y = x
    for _ in range(w.pick(1, 2, 2, 3)):
        old = w.let(w.pick(*COPIES).format(state)) if w.chance(0.6) else None
        if w.chance(0.3):
            y = combine(w, product(w, state, shape[-1]), "+", y)
        w.do(w.pick(*WRITES).format(**names))
        if old and w.chance(0.3):
            w.do(f"{_state(w, shape, dtype)}.copy_({old})")
        elif old and w.chance(0.3):
            w.results.append(old)
        elif old:
            y = w.let(f"{y} * {old}.cos()")
    return w.let(f"{y} + {state}") if w.chance(0.7) or y == x else y


def update(w, x):
    """A step of descent on the weights of a layer."""
    width, outputs = w[x].shape[-1], w.width()
    weight = _state(w, (outputs, width), w[x].dtype, width**-0.5)
    rows = w.let(f"{x}.detach().flatten(0, -2)")
    y = w.let(f"F.linear({rows}, {weight}).tanh()")
    slope = w.let(f"{y}.T @ {rows}")
    w.do(w.pick(*UPDATES).format(w=weight, slope=slope, x=rows, y=y))
    return w.let(f"F.linear({x}, {weight})") if w.chance(0.5) else y


def decoder(w, x):
    """Layers that each advance a counter, and share what was computed from the first one."""
    batch, tokens, heads, size = w.pick(1, 2, 40), w.pick(1, 1, 2), w.pick(1, 2), w.pick(8, 16)
    slots, dtype = 2 + STEPS * tokens + w.pick(0, 12), w[x].dtype
    x = w.like((batch, tokens, heads * size), dtype)
    lengths = [w.given("t.tensor(2)") for _ in range(w.pick(2, 2, 3))]
    arange = f"torch.arange({{}}, device={x}.device)".format
    now = w.let(f"{arange(tokens)} + {lengths[0]}")
    angles = w.let(f"{now}[:, None] * {w.given(f't.randn({size})')}")
    cos, sin = (w.let(f"{angles}.{name}().to({NAMES[dtype]})") for name in ("cos", "sin"))
    keep = w.let(f"{arange(slots)} <= {now}[:, None]")
    for length in lengths:
        h = w.let(f"{norm(w, x)}.type_as({x})") if w.chance(0.5) else x
        split = f"{{}}.unflatten(-1, (-1, {size})).transpose(1, 2)".format
        q, k, v = (w.let(split(product(w, h, heads * size))) for _ in "qkv")
        turned = TURNS[0].replace("{half}", str(size // 2)).format
        q, k = (w.let(f"{y} * {cos} + {turned(x=y)} * {sin}") for y in (q, k))
        positions = w.let(f"{arange(tokens)} + {length}")
        w.do(f"{length}.add_({tokens})")
        caches = [_state(w, (batch, heads, slots, size), dtype) for _ in "kv"]
        for cache, new in zip(caches, (k, v), strict=True):
            w.do(f"{cache}.index_copy_(2, {positions}, {new}.detach())")
        y = w.let(f"F.scaled_dot_product_attention({q}, {', '.join(caches)}, attn_mask={keep})")
        x = combine(w, product(w, w.let(f"{y}.transpose(1, 2).flatten(2)"), heads * size), "+", x)
        x = glue(w, x) if w.chance(0.3) else x
    return x
