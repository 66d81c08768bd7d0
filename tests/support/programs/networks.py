"""Layers and norms of one width, with pointwise work, views and `cat`s between them at random."""

from contextlib import suppress

from support.programs.writer import NAMES, Refused

UNARY = [
    *("{}.tanh()", "F.softplus({})", "F.hardswish({})", "F.silu({})", "{}.sin()", "{}.abs()"),
    *("(1 + {})", "{} * 0.5", "{}.clamp(-1, 1)", "{}.float()", "{0} * {0}.sigmoid()"),
]
BINARY = ["{} + {}", "{} + {}", "{} * {}", "{} * {}", "{} - {}", "{} * (1 + {}.tanh())"]


def network(w):
    width = w.pick(8, 16, 24, 32, 64, 12)
    shape = (w.pick(1, 2, 2, 3), w.pick(1, 2, w.length, w.length, 67), width)
    values = [w.fresh(shape)]

    def recent():
        return values[-1] if w.chance(0.7) else w.pick(*values)

    def typed(x):
        return x if w[x].dtype == w.dtype else w.let(f"{x}.to({NAMES[w.dtype]})")

    def layer(x, outputs=width):
        depth = w[x].shape[-1]
        bias = w.fresh([outputs]) if w.chance(0.4) else None
        weight = w.fresh([outputs, depth], scale=depth**-0.5)
        return w.let(f"F.linear({typed(x)}, {weight}, {bias})")

    def other(x):
        if w.chance(0.5):
            return w.fresh(w.broadcastable(w[x].shape), w.pick(w.dtype, w.dtype, w[x].dtype))
        return w.pick("{}", "{}", "{}[:, :1]", "{}[0]", "{}[..., :1]", "{}[0, 0]").format(recent())

    def pointwise(x):
        if w.chance(0.4):
            return w.let(w.pick(*UNARY).format(x))
        return w.let(w.pick(*BINARY).format(*w.rng.sample([x, other(x)], 2)))

    def norm(x):
        size = [w[x].shape[-1]]
        weight = w.pick(None, f"{typed(recent())}[0, 0].tanh()", w.fresh(size))
        return w.let(f"F.{w.pick('layer_norm', 'rms_norm')}({typed(x)}, {size}, {weight})")

    def viewed(x):
        there, back = w.pick(
            ("{}.mT", "{}.mT"),
            ("{}.flatten(0, 1)", f"{{}}.reshape({x}.shape)"),
            (
                f"{{}}.reshape(*{x}.shape[:2], 2, -1).transpose(1, 2)",
                "{}.transpose(1, 2).flatten(2)",
            ),
        )
        return w.let(back.format(pointwise(w.let(there.format(x)))))

    def gate(x):
        if w.chance(0.5):
            a, b = layer(x), layer(x)
        else:
            y = layer(x, 2 * width)
            parts = w.pick((f":{width}", f"{width}:"), ("::2", "1::2"))
            a, b = (w.let(f"{y}[..., {part}]") for part in w.rng.sample(parts, 2))
        return w.let(w.pick(*BINARY).format(pointwise(a), b))

    def joined(x):
        axis = w.pick(0, 1, 1, 2)
        pieces = [typed(w.pick(layer, layer, norm, pointwise, str)(y)) for y in (x, recent())]
        both = w.let(f"torch.cat([{', '.join(pieces)}], {axis})")
        both = layer(both) if axis == 2 or w.chance(0.7) else both
        return both if axis == 2 else w.let(f"{both}.chunk(2, {axis})[{w.pick(0, 1)}]")

    steps = [layer, layer, layer, norm, pointwise, pointwise, pointwise, viewed, gate, joined]
    for step in [layer, *w.rng.choices(steps, k=w.rng.randint(3, 6))]:
        with suppress(Refused):
            if (w[y := step(recent())].abs() < 50).all() and w[y].shape == shape:
                values.append(y)
    w.operands += values
    w.results.append(values[-1])
    w.return_unused()
