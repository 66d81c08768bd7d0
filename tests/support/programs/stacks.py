"""Deep programs with large temporaries, whose peak memory is compared with Inductor's."""

from support.programs.layers import activation, norm
from support.tensors import BF16, F32

MOST_ELEMENTS = 2**21


def _weight(w, outputs, width):
    """How a layer's weight may be computed in the graph."""
    shape, scale = (outputs, width), width**-0.5
    match w.pick("cast", "dequantised", "merged", "masked", "picked", "stored"):
        case "cast":
            return lambda: f"{w.given(f't.randn(*{shape}, dtype=BF16, scale={scale})')}.float()"
        case "dequantised":
            codes, scales = f"t.ints(16, *{shape}).byte()", f"t.randn({outputs}, 1) * {scale / 8}"
            return lambda: f"({w.given(codes)}.float() - 8) * {w.given(scales)}"
        case "merged":
            low = [w.fresh(part, F32, scale) for part in ((outputs, 4), (4, width))]
            return lambda: f"{w.fresh(shape, F32, scale)} + {low[0]} @ {low[1]}"
        case "masked":
            return lambda: f"{w.fresh(shape, F32, scale)} * {w.given(f't.keep_mask(*{shape})')}"
        case "picked":
            at = w.given("t.ints(2, 1)")
            return lambda: f"{w.fresh((2, *shape), BF16, scale)}.float()[{at}][0]"
    return lambda: w.fresh(shape, F32, scale)


def stack(w):
    w.most_elements, w.learns, w.unrest, w.oddness = MOST_ELEMENTS, False, 0, 0
    width, tokens = w.pick(512, 768), w.pick(1, 4, 16, 16, 256)
    x, weight = w.fresh((tokens, width), F32), _weight(w, width, width)
    head = w.fresh((min(2**20 // tokens, 2048), width), F32, width**-0.5) if w.chance(0.5) else None
    is_normalised, is_activated = w.chance(0.5), w.chance(0.5)
    for _ in range(w.pick(8, 12)):
        h = w.let(f"{norm(w, x)}.float()") if is_normalised else x
        h = w.let(f"F.linear({h}, {weight()})")
        x = w.let(f"{x} + {activation(w, h) if is_activated else h}")
        if head:
            w.results.append(w.let(f"F.linear({x}, {head}).amax(-1)"))
    w.results.append(x)
