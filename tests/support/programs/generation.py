"""From a seed to a program. The same seed gives the same text on every device."""

import random
from contextlib import suppress

import torch

from support.programs import heads, layers
from support.programs.program import Program
from support.programs.writer import LENGTHS, Refused, Writer

# With how often each is drawn.
RECIPES = {
    layers.linear: 5,
    layers.norm: 4,
    layers.gated_mlp: 3,
    layers.glue: 5,
    layers.view: 5,
    layers.einsum: 2,
    layers.dequantised: 1,
    layers.mixture: 1.5,
    layers.prenorm: 0.5,
    layers.loss: 1,
    heads.rotary: 2,
    heads.cache_write: 1,
    heads.attention: 3,
    heads.block: 2,
    heads.indexer: 0.5,
}


def drafts(seed, device):
    """Programs without end. Eager takes each line, but may yet refuse the gradients."""
    rng = random.Random(seed)
    torch.manual_seed(seed)
    while True:
        w = Writer(rng)
        with torch.enable_grad():  # A program may switch it off.
            for recipe in rng.choices(list(RECIPES), RECIPES.values(), k=rng.randint(2, 4)):
                with suppress(Refused):
                    w.finish(recipe(w, x := w.operand()))
                    if w.chance(2 * w.unrest):
                        w.do(f"{x}.add_(1)")
        w.return_unused()
        dynamic = w.pick(*[False] * 10, None, True)
        # On the CPU, Inductor takes as long as fifty other programs.
        shares = {"aten": 80, "aot_eager": 20, "inductor": 0.5 if device == "cpu" else 10}
        program = Program(
            seed,
            tuple(w.inputs),
            tuple(w.lines),
            tuple(w.results),
            lengths=(w.length, w.length if dynamic is False else w.pick(*LENGTHS)),
            dynamic=dynamic,
            autocast=w.chance(0.06),
            kernels=w.pick("auto", "auto", "own", "own", "portable"),
            remainder=rng.choices(list(shares), shares.values())[0],
            planned_for="cuda" if w.chance(0.3) and device == "cpu" else None,
        )
        if program.results:
            yield program
