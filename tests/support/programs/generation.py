"""From a seed to a program. The same seed gives the same text on every device."""

import random
from contextlib import suppress

import torch

from support.programs import heads, layers, networks, stacks, state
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
    state.saved_copy: 5,
    state.update: 2,
    state.decoder: 1.5,
}
STACKS = 0.02  # The share of programs that are deep and large.


def drafts(seed, device):
    """Programs without end. Eager takes each line, but may yet refuse the gradients."""
    rng = random.Random(seed)
    torch.manual_seed(seed)
    while True:
        w, is_stack = Writer(rng), rng.random() < STACKS
        with torch.enable_grad():  # A program may switch it off.
            _write_stack(w) if is_stack else _write_recipes(w)
        dynamic = False if is_stack else w.pick(*[False] * 10, None, True)
        program = Program(
            seed,
            tuple(w.inputs),
            tuple(w.lines),
            tuple(w.results),
            lengths=(w.length,) if dynamic is False else (w.length, w.pick(*LENGTHS)),
            dynamic=dynamic,
            autocast=not is_stack and w.chance(0.06),
            kernels="auto" if is_stack else w.pick(*["auto"] * 8, "own", "portable"),
            cuts=0 if is_stack else w.pick(0, 0.1, 0.4),
            checks_memory=is_stack,
            planned_for="cuda" if w.chance(0.2) and device == "cpu" and not is_stack else None,
        )
        if program.results:
            yield program


def network_drafts(seed):
    """Programs for the passes that only a GPU's launch lists have."""
    rng = random.Random(seed)
    torch.manual_seed(seed)
    while True:
        w = Writer(rng)
        w.learns, w.unrest = False, w.pick(0, 0, 0.04)
        networks.network(w)
        dynamic = w.pick(*[False] * 5, True)
        yield Program(
            *(seed, tuple(w.inputs), tuple(w.lines), tuple(w.results)),
            lengths=(w.length, w.pick(*LENGTHS)) if dynamic else (w.length,),
            dynamic=dynamic,
            autocast=w.dtype == torch.float32 and w.chance(0.3),
            kernels=w.pick("auto", "auto", "own", "portable"),
            cuts=w.pick(0, 0, 0.2),
            checks_memory=False,
            planned_for=None,
        )


def _write_stack(w):
    with suppress(Refused):
        stacks.stack(w)


def _write_recipes(w):
    for recipe in w.rng.choices(list(RECIPES), RECIPES.values(), k=w.rng.randint(2, 4)):
        with suppress(Refused):
            w.finish(recipe(w, x := w.operand()))
            if w.chance(2 * w.unrest):
                w.do(f"{x}.add_(1)")
    w.return_unused()
