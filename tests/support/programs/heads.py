"""Recipes for what happens to heads: rotation, caches and attention."""

from support.programs.layers import combine, epilogue, norm, product
from support.programs.writer import NAMES
from support.tensors import F32

TURNS = [
    "torch.cat((-{x}[..., {half}:], {x}[..., :{half}]), -1)",
    "torch.cat(({x}.chunk(2, -1)[1], -{x}.chunk(2, -1)[0]), -1)",
    "torch.stack((-{x}[..., 1::2], {x}[..., ::2]), -1).flatten(-2)",
]
NEAR_TURNS = [
    "torch.cat((-{x}[..., :{half}], {x}[..., {half}:]), -1)",
    "torch.cat((-{x}[..., 1:], {x}[..., :1]), -1)",
    "torch.cat((-{x}[..., 1::2], {x}[..., ::2]), -1)",
]


def tables_for(w, x, width):
    shape = w.usually((w[x].shape[-2], width), (width,), (*w[x].shape[:-1], width), (1,))
    dtype = w.usually(w[x].dtype, F32)
    if w.chance(0.7):
        return [w.like(shape, dtype) for _ in "cs"]
    positions = w.given(f"t.ints(9, *{w.sizes(w[x].shape[-2:-1])}){w.usually('', ' - 4')}")
    return [w.let(f"{w.fresh((9, width), dtype)}[{positions}]") for _ in "cs"]


def rotator(w, example):
    """A function that rotates tensors like this one, all with the same tables."""
    size = w[example].shape[-1]
    half = max(size // w.pick(2, 2, 2, 4), 1)
    turn, by_pairs = w.usually(w.pick(*TURNS), *NEAR_TURNS), w.chance(0.35)
    cos, sin = tables_for(w, example, half if by_pairs else 2 * half)

    def rotate(whole):
        x = whole if 2 * half == size else w.let(f"{whole}[..., :{2 * half}]")
        if not by_pairs:
            turned = w.let(turn.format(x=x, half=half))
            terms = w.let(w.either_way(x, "*", cos)), w.let(w.either_way(turned, "*", sin))
            y = w.let(f"{terms[0]} {w.usually('+', '-')} {terms[1]}")
        elif w.chance(0.2):
            pairs = w.let(f"torch.view_as_complex({x}.float().unflatten(-1, (-1, 2)))")
            phases = w.let(f"torch.complex({cos}.float(), {sin}.float())")
            y = w.let(f"torch.view_as_real({pairs} * {phases}).flatten(-2).type_as({x})")
        else:
            halves = w.chance(0.5)
            parts = (f":{half}", f"{half}:") if halves else ("::2", "1::2")
            a, b = (w.let(f"{x}[..., {part}]") for part in parts)
            low = w.let(f"{a} * {cos} - {b} * {sin}")
            high = w.let(f"{b} * {cos} {w.usually('+', '-')} {a} * {sin}")
            joined = "cat({}, -1)" if w.usually(halves, not halves) else "stack({}, -1).flatten(-2)"
            y = w.let("torch." + joined.format(f"({low}, {high})"))
        y = w.let(f"{y}.type_as({x})") if w[y].dtype != w[x].dtype else y
        return y if x == whole else w.let(f"torch.cat(({y}, {whole}[..., {2 * half}:]), -1)")

    return rotate


def rotary(w, x):
    return rotator(w, x)(x)


def cache_writer(w, tokens):
    """A function that puts new slots in a cache, and gives what attention then reads."""
    slots = tokens + w.pick(0, 1, 6, 40, 130)
    count = "n" if tokens == w.length else tokens
    positions = w.given(f"t.randn(*{w.sizes([slots])}).argsort()[:{count}]")
    start = w.rng.randint(0, slots - tokens)
    write = w.pick(
        f"{{cache}}.index_copy_(-2, {positions}, {{new}})",
        f"{{cache}}[..., {w.usually(positions, f'{positions} - {slots}')}, :] = {{new}}",
        f"{{cache}}[..., {start} : {start} + {{new}}.shape[-2], :] = {{new}}",
        "{cache}.copy_(torch.cat(({cache}[..., {new}.shape[-2] :, :], {new}), -2))",
        None,
    )

    def store(new):
        shape = (*w[new].shape[:-2], slots, w[new].shape[-1])
        cache = w.fresh(shape, w[new].dtype, learned=False)
        if write is None:
            w.results.append(w.let(f"torch.cat(({cache}, {new}), -2)"))
            return w.results[-1]
        w.results += [w.let(f"{cache}.sum(-2)")] if w.chance(0.1) else []
        w.do(write.format(cache=cache, new=new))
        return cache

    return store


def cache_write(w, x):
    x = x if w[x].ndim > 2 else w.let(f"{x}[None]")
    return cache_writer(w, w[x].shape[-2])(x)


def _repeated(w, x, groups):
    spellings = (
        f"{x}.repeat_interleave({groups}, 1)",
        f"{x}[:, :, None].expand(-1, -1, {groups}, -1, -1).flatten(1, 2)",
    )
    return w.let(w.usually(w.pick(*spellings), f"{x}.repeat(1, {groups}, 1, 1)"))


def _masked(w, scores):
    shape, dtype = w[scores].shape, NAMES[w[scores].dtype]
    if w.chance(0.3):
        return combine(w, scores, "+", w.like(w.broadcastable(shape), w[scores].dtype))
    keep = w.given(f"t.keep_mask(*{w.sizes([*w.broadcastable(shape[:-1]), shape[-1]])})")
    if w.chance(0.3):
        keep = w.let(f"torch.ones({scores}.shape[-2:], device={scores}.device).tril() > 0")
    fill = w.pick("-INF", "-1e4", f"torch.finfo({dtype}).min", -3)
    if w.chance(0.25):
        zero = f"torch.tensor({w.usually(0.0, 1.0)}, dtype={dtype}, device={scores}.device)"
        return w.let(f"{scores} + torch.where({keep}, {zero}, {fill})")
    in_place = f"{scores}.masked_fill{w.pick('', '_')}(~{keep}, {fill})"
    return w.let(w.pick(in_place, f"torch.where({keep}, {scores}, {fill})"))


def attend(w, q, k, v):
    groups, stock = w[q].shape[1] // w[k].shape[1] if w[q].ndim == 4 else 1, w.chance(0.4)
    options = ", enable_gqa=True" * (groups > 1 and stock and w.chance(0.5))
    if groups > 1 and not options:
        k, v = _repeated(w, k, groups), _repeated(w, v, groups)
    if stock:
        shape = (*w.broadcastable(w[q].shape[:-2]), w[q].shape[-2], w[k].shape[-2])
        if w.chance(0.3):
            options += ", is_causal=True"
        elif w.chance(0.5):
            options += f", attn_mask={w.given(f't.ints(3, *{w.sizes(shape)}) > 0')}"
        elif w.chance(0.5):
            options += f", attn_mask={w.like(shape, w[q].dtype)}"
        options += w.pick("", "", ", scale=0.2")
        return w.let(f"F.scaled_dot_product_attention({q}, {k}, {v}{options})")
    q = w.let(f"{q} * 0.5") if w.chance(0.2) else q
    s = w.let(w.pick(f"{q} @ {k}.mT", f"torch.einsum('...qd,...kd->...qk', {q}, {k})"))
    steps = ["scale", *["cap"] * w.chance(0.2), *["mask"] * w.pick(0, 1, 1, 2)]
    for step in w.usually(steps, steps[::-1]):
        scale = w.pick(f"{s} / {q}.shape[-1] ** 0.5", f"{w.usually(0.125, -0.125)} * {s}")
        cap = f"({s} / 3).tanh() * {w.usually(3, 2)}"
        s = _masked(w, s) if step == "mask" else w.let(scale if step == "scale" else cap)
    if sink := w[s].ndim == 4 and w.chance(0.15):
        column = f"{w.like(w[s].shape[1:2], w[s].dtype)}.view(1, -1, 1, 1)"
        s = w.let(f"torch.cat(({s}, {column}.expand(*{s}.shape[:-1], 1)), -1)")
    p = w.let(f"{s}.softmax({w.usually(-1, -2)}{w.pick('', ', dtype=F32')})")
    p = w.let(f"{p}[..., {w.usually(':-1', '1:')}]") if sink else p
    return w.let(f"{p}.type_as({v}) @ {v}")


def attention(w, q):
    *batch, queries, size = w[q].shape
    keys = w.pick(queries, w.length, w.width())
    k = w.like((*batch, keys, size), w[q].dtype)
    return attend(w, q, k, w.like((*batch, keys, w.pick(size, size, w.width())), w[q].dtype))


def block(w, x):
    """The half of a transformer's layer whose ops share the most launches."""
    if w[x].ndim != 3:
        x = w.like((w.pick(1, 1, 2), w.tokens(), w.pick(32, 64, 72)), w[x].dtype)
    size, key_heads = w.pick(8, 16, 32, 64, 6), w.pick(1, 2)
    heads = [key_heads * w.pick(1, 2, 3), key_heads, key_heads]
    h = w.let(f"{norm(w, x)}.type_as({x})") if w.chance(0.7) else x
    if w.chance(0.3):
        packed, widths = product(w, h, size * sum(heads)), [size * count for count in heads]
        flat = [w.let(f"{packed}.split({widths}, -1)[{index}]") for index in range(3)]
    else:
        flat = [product(w, h, size * count) for count in heads]
    q, k, v = (w.let(f"{y}.unflatten(-1, (-1, {size})).transpose(1, 2)") for y in flat)
    if w.chance(0.3):
        q, k = (w.let(f"{norm(w, y)}.type_as({y})") for y in (q, k))
    if w.chance(0.7):
        q, k = map(rotator(w, k), (q, k))
    if w.chance(0.7):
        k, v = map(cache_writer(w, w[k].shape[-2]), (k, v))
    y = w.let(f"{attend(w, q, k, v)}.transpose(1, 2).flatten(2)")
    y = product(w, y, w[x].shape[-1])
    return combine(w, y, "+", x) if w.chance(0.7) else epilogue(w, y)


def indexer(w, x):
    queries, heads, size, keys = w.tokens(), w.pick(2, 4, 8), w.pick(8, 32, 12), w.width()
    q, k = w.like((queries, heads, size), w[x].dtype, 0.5), w.like((keys, size), w[x].dtype, 0.5)
    s = w.let(f"torch.einsum('shd,td->sht', {q}.float(), {k}.float())")
    s = w.let(w.usually(f"{s}.relu()", f"{s}.abs()"))
    s = w.let(f"{s} * {w.like((queries, heads), F32)}[..., None]")
    y = w.let(f"{s}.sum({w.usually(1, 0)})")
    return combine(w, y, "*", w.like([keys], F32)) if w.chance(0.4) else y
