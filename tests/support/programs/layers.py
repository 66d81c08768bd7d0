"""Recipes for products, norms and what lies between them. Each returns its result's name."""

from support.programs.writer import NAMES
from support.tensors import BF16, F32

ACTIVATIONS = [
    *("F.relu({})", "F.silu({})", "F.gelu({})", "F.gelu({}, approximate='tanh')", "{}.tanh()"),
    *("{}.sigmoid()", "{}.relu().square()", "{0} * {0}.sigmoid()", "F.silu({}, inplace=True)"),
    *("{0} * torch.sigmoid(1.702 * {0})", "0.5 * {0} * (1 + torch.erf({0} / 2**0.5))"),
]
NEAR_ACTIVATIONS = ["{0} * torch.sigmoid(1.5 * {0})", "F.leaky_relu({})", "{}.clamp(min=0.1)"]
POINTWISE = [
    *("{x} + {y}", "{y} - {x}", "{x} * {y}", "{x} / ({y}.abs() + 1)", "{x}.maximum({y})"),
    *("torch.where({y} > 0, {x}, 0.5)", "{x}.add({y}, alpha=0.5)", "{x}.mul_({y})", "-{x}"),
    *("{x}.add_({y})", "{x}.cos()", "{x} * 0.3 + 1", "{x}.clamp(-1, 0.5)", "(-{x}.abs()).exp()"),
    *("{x}.masked_fill({y} < 0, 2)", "{x}.softmax(-1)", "{x} - {x}.amax(-1, True)", "{x} ** 2"),
    *("{x}.sum(0)", "{x}.mean(-1, keepdim=True)", "{x} + {x}.mean()", "{x}.cumsum(-1) / 4"),
    *("{x} * ({y} > 0)", "{x}.mean((0, -1), True) + {y}", "torch.cat(({x}, {x} * {y}), -1)"),
]
VIEWS = [
    *("{}.mT", "{}.transpose(0, 1)", "{}.transpose(0, 1).contiguous()", "{}.flatten(0, 1)"),
    *(
        "{}[..., 1:]",
        "{}[..., ::2]",
        "{}[..., -1:, :]",
        "{}[1:]",
        "{}[0]",
        "{}[None]",
        "{}.flip(0)",
    ),
    *("{}.chunk(2, -1)[1]", "{}.unflatten(-1, (2, -1))", "{0}[None].expand(2, *{0}.shape)"),
    *("{0}[..., :1].expand_as({0})", "{}.flatten(-2)", "{}.movedim(0, -1)", "{}.detach()"),
    *("{}.float()", "{}.bfloat16()", "{}.half().float()"),
]


def glue(w, x):
    y = w.like(w.broadcastable(w[x].shape), w.usually(w[x].dtype, F32))
    return w.let(w.pick(*POINTWISE).format(x=x, y=y))


def view(w, x):
    return w.let(w.pick(*VIEWS).format(x))


def combine(w, a, operator, b):
    in_place = f"{a}.{ {'+': 'add_', '*': 'mul_'}[operator] }({b})"
    return w.let(
        in_place if w[a].ndim >= w[b].ndim and w.chance(0.15) else w.either_way(a, operator, b)
    )


def product(w, x, outputs):
    width, dtype = w[x].shape[-1], w[x].dtype
    if w.chance(0.25):
        weight = w.like((width, outputs), dtype, width**-0.5)
        if w[x].ndim == 2 and w.chance(0.5):
            scales = w.usually("", ", beta=0.5", ", alpha=2", ", beta=0")
            return w.let(f"torch.addmm({w.like((outputs,), dtype)}, {x}, {weight}{scales})")
        return w.let(w.pick(f"{x} @ {weight}", f"torch.einsum('...i,io->...o', {x}, {weight})"))
    weight = w.like((outputs, width), dtype, width**-0.5)
    if w.chance(0.25):
        return w.let(f"F.linear({x}, {weight}, {w.like((outputs,), dtype)})")
    return w.let(w.pick(*[f"F.linear({x}, {weight})"] * 2, f"{x} @ {weight}.T"))


def activation(w, x):
    return w.let(w.usually(w.pick(*ACTIVATIONS), *NEAR_ACTIVATIONS).format(x))


def epilogue(w, y):
    shape, dtype = w[y].shape, w[y].dtype
    if w.chance(0.4):
        bias = w.usually(shape[-1:], (*shape[-2:-1], 1), (), (2, *[1] * len(shape)))
        y = combine(w, y, w.usually("+", "*"), w.like(bias, w.usually(dtype, F32)))
    if w.chance(0.4):
        y = activation(w, y)
    if w.chance(0.4):
        y = combine(w, y, "+", w.like(w.usually(shape, shape[1:]), w.usually(dtype, F32)))
    return y


def linear(w, x):
    return epilogue(w, product(w, x, w.pick(w.width(), w[x].shape[-1])))


def gated_mlp(w, x):
    hidden = w.width()
    if w.chance(0.5):
        gate = activation(w, product(w, x, hidden))
        other = w.usually(x, None) or w.like(w[x].shape, w[x].dtype)
        y = combine(w, gate, "*", product(w, other, hidden))
    elif w.chance(0.2):
        y = w.let(f"F.glu({product(w, x, 2 * hidden)})")
    else:
        packed = product(w, x, 2 * hidden)
        parts = w.pick((".chunk(2, -1)[0]", ".chunk(2, -1)[1]"), ("[..., ::2]", "[..., 1::2]"))
        gate, up = (w.let(packed + w.usually(part, parts[0])) for part in w.rng.sample(parts, 2))
        y = combine(w, activation(w, gate), "*", up)
    return epilogue(w, product(w, y, w[x].shape[-1])) if w.chance(0.6) else y


def norm(w, x):
    width, dtype, centred = w[x].shape[-1], w[x].dtype, w.chance(0.35)
    eps = w.pick(1e-5, 1e-2, 0.5)
    if w.chance(0.3):
        shape = w.usually([width], list(w[x].shape[-2:]))
        affine = [w.like(shape, dtype) for _ in range(w.rng.randint(0, 1 + centred))]
        operands = ", ".join([x, f"{x}.shape[-{len(shape)}:]", *affine])
        return w.let(f"F.{'layer' if centred else 'rms'}_norm({operands}, eps={eps})")
    h = source = w.let(f"{x}.float()") if w.chance(0.7) else x
    axis = w.usually(-1, -2, 0)
    if centred:
        h = w.let(f"{h} - {w.let(f'{h}.mean({axis}, keepdim=True)')}")
    if centred and w.chance(0.5):
        spread = w.let(f"{source}.var({axis}, keepdim=True, correction={w.usually(0, 1)})")
    else:
        squares = w.let(w.usually(w.pick("{0}.pow(2)", "{0} * {0}"), "{0}.abs()").format(h))
        divisor = w.usually(width, width + 1)
        spread = w.let(squares + w.pick(f".mean({axis}, True)", f".sum({axis}, True) / {divisor}"))
    usual = w.pick(f"* torch.rsqrt({spread} + {eps})", f"/ ({eps} + {spread}).sqrt()")
    y = w.let(f"{h} {w.usually(usual, f'/ ({spread}.sqrt() + {eps})')}")
    for step in (
        w.rng.sample(["cast", "weight", "bias"], 3) if w.chance(0.3) else ["cast", "weight"]
    ):
        if step == "cast":
            y = w.let(f"{y}.to({NAMES[dtype]})")
        elif w.chance(0.8):
            factor = w.like(w.usually([width], [], w[x].shape[-2:]), w.usually(dtype, F32))
            factor = w.let(f"1 + {factor}") if w.chance(0.2) else factor
            y = combine(w, y, "*" if step == "weight" else "+", factor)
    return y


def einsum(w, x):
    sizes = dict(zip("abcdefgh", w[x].shape, strict=False))
    terms, operands = ["".join(sizes)], [x]
    sizes |= {"y": w.width(), "z": w.pick(1, 2, 3)}
    for _ in range(w.pick(1, 1, 2)):
        term = w.rng.sample(list(sizes), w.pick(1, 2, 2, 3))
        term = w.usually(term, [*term, term[0]])
        terms.append("".join(term))
        operands.append(w.like([w.usually(sizes[i], 1) for i in term], w[x].dtype, 0.3))
    used = sorted(set("".join(terms)))
    kept = "".join(w.rng.sample(used, w.rng.randint(max(len(used) - 2, 0), len(used))))
    return w.let(f"torch.einsum('{','.join(terms)}->{kept}', {', '.join(operands)})")


def dequantised(w, x):
    outputs, width, dtype = w.width(), w[x].shape[-1], NAMES[w[x].dtype]
    stored = w.pick("FP8", "torch.int8")
    weight = w.given(f"t.randn(*{w.sizes((outputs, width))}, scale=20).to({stored})")
    scale = 0.05 * width**-0.5
    if w.chance(0.3):
        y = w.let(f"F.linear({x}, {weight}.to({dtype}))")
        return epilogue(w, combine(w, y, "*", w.fresh([outputs], w[x].dtype, scale)))
    if width % 32 == 0 and w.chance(0.5):
        scales = w.fresh((outputs, width // 32, 1), F32, scale)
        wide = w.let(f"({weight}.unflatten(1, (-1, 32)).float() * {scales}).flatten(1)")
    else:
        scales = w.fresh(w.usually(w.pick((), (outputs, 1)), (width,)), F32, scale)
        wide = w.let(f"{weight}.float() * {scales}")
    return epilogue(w, w.let(f"F.linear({x}, {wide}.to({dtype}))"))


def prenorm(w, x):
    rows = w.like((w.tokens(), w.pick(64, 128, 72)), BF16)
    wide = w.let(f"{rows}.float()")
    squares = w.let(f"{wide}.square().{w.pick('sum', 'mean')}({w.usually(-1, 0)}, True)")
    y = w.let(f"{wide} @ {w.like((w.pick(4, 24, 40), w[rows].shape[-1]), F32, 0.1)}.T")
    return w.let(f"{y} * ({squares} + 1e-6).rsqrt()")


def mixture(w, x):
    width, dtype, experts, hidden = w[x].shape[-1], w[x].dtype, w.pick(3, 4, 8), w.pick(6, 8, 32)
    # Logits that are far apart, since any of tied experts may be chosen.
    ranks = f"t.randn(*{w.sizes((*w[x].shape[:-1], experts))}).argsort()"
    logits, chosen = w.given(f"({ranks} / 2).to({NAMES[dtype]})"), w.pick(1, 2, 3)
    ids, weights, early = f"ids{len(w.lines)}", f"weights{len(w.lines)}", w.chance(0.5)
    scores = w.let(f"{logits}.softmax(-1)") if early else logits
    w.do(f"{weights}, {ids} = {scores}.topk({chosen}{w.usually('', ', largest=False')})")
    weights = w.let(f"{weights} / {weights}.sum(-1, True)" if early else f"{weights}.softmax(-1)")
    w.results += [ids] * w.chance(0.2)
    up = w.fresh((experts, 2 * hidden, width), dtype, width**-0.5)
    down = w.fresh((experts, width, hidden), dtype, hidden**-0.5)
    by_einsum = f"torch.einsum('...koc,...c->...ko', {up}[{ids}], {x})"
    h = w.let(w.pick(by_einsum, f"({up}[{ids}] @ {x}[..., None, :, None]).squeeze(-1)"))
    if w.chance(0.3):
        h = w.let(f"{h} + {w.fresh((experts, 2 * hidden), dtype)}[{ids}]")
    gate, other = w.pick((f":{hidden}", f"{hidden}:"), ("::2", "1::2"))
    h = w.let(f"{activation(w, w.let(f'{h}[..., {gate}]'))} * {h}[..., {other}]")
    z = w.let(
        f"torch.einsum('...kco,...ko->...kc', {down}[{w.usually(ids, f'{ids}.flip(-1)')}], {h})"
    )
    by_einsum = f"torch.einsum('...kc,...k->...c', {z}, {weights})"
    y = w.let(w.pick(by_einsum, f"({weights}[..., None] * {z}).{w.usually('sum', 'mean')}(-2)"))
    return combine(w, y, "+", x) if w.chance(0.5) else y


def loss(w, x):
    classes = w.pick(2, 15, 50)
    logits = product(w, x, classes) if w.chance(0.8) else w.like((w.tokens(), classes), w[x].dtype)
    labels = w.given(f"t.ints({classes}, *{w.sizes(w[logits].shape[:-1])})")
    flat = w.let(f"{logits}{w.pick('', '.float()')}.flatten(0, -2)")
    options = w.pick("", ", reduction='sum'", ", ignore_index=1, reduction='sum'")
    options = w.usually(options, ", reduction='none'", ", label_smoothing=0.1")
    return w.let(f"F.cross_entropy({flat}, {labels}.flatten(){options})")
