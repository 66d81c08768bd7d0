"""Writing a program a line at a time. Each line is run at once, so its shape is known."""

import math
import re
from collections import Counter
from contextlib import suppress

from support.programs.program import PRELUDE
from support.tensors import BF16, F16, F32
from support.trial import Trial

NAMES = {F32: "F32", F16: "F16", BF16: "BF16"}
# Around the widths of vectors and tiles. No width is a length, so lengths can be told in a shape.
WIDTHS = [1, 2, 4, 6, 8, 8, 12, 15, 16, 16, 24, 31, 32, 32, 40, 64, 64, 66, 72, 128, 136]
LENGTHS = [5, 7, 11, 17, 35, 67]
LAYOUTS = [
    "column_major({})",
    "embedded({})",
    "embedded({}, offset=0, gap=8)",
    "embedded({}, offset=2, gap=3)",
    "embedded({}, step=2)",
]
DISTURBANCES = [
    "{v}.mul_(0.5)",
    "{v}.mul_(-1)",
    "{v}.add_({u}.flatten()[0].clone(), alpha=-0.25)",
    "{v}[0].add_(1)",
    "{v}[..., -1] = {u}.flatten()[0] * 0.5",
    "{v}.mT[..., :1].zero_()",
    "{v}.detach().sub_(0.25)",
    "{v}.copy_({v}.flip(-1))",
    "torch.add({v}, 1, out={v})",
    "torch.set_grad_enabled(not torch.is_grad_enabled())",
    "torch._dynamo.graph_break()",
]
OTHER_USES = ["{}", "{}", "{}.mT", "{}[0]", "{} * 1", "{}.clone()", "{}.detach()", "{}.sum(-1)"]
NO_CHANGES = [
    *("{}.contiguous()", "{}.clone()", "{}[...]", "{} * 1.0", "{0}.view({0}.shape)"),
    "F.dropout({}, 0.1, training=False)",
]


class Refused(Exception):
    """Eager does not take the line, or its result is of no use."""


class Writer:
    """Tensors are known by their names in the program; `writer[name]` is the value."""

    def __init__(self, rng):
        self.rng = rng
        self.dtype = self.pick(F32, F32, F32, BF16, BF16, F16)
        self.length = self.pick(*LENGTHS)
        self.learns = self.chance(0.25)
        self.unrest = self.pick(0, 0.04, 0.1, 0.2)  # The chance of a disturbance after a line.
        self.oddness = self.pick(0, 0.05, 0.15)  # That of a near miss, at each place for one.
        self.most_elements = 2**16
        self.inputs, self.lines, self.results = [], [], []
        self.operands = []  # Tensors of moderate size, which a pattern may start from.
        self._locals = []
        self._namespace = {"t": Trial("cpu"), "n": self.length}
        exec(PRELUDE, self._namespace)

    def __getitem__(self, name):
        return self._namespace[name]

    def pick(self, *choices):
        return self.rng.choice(choices)

    def chance(self, probability):
        return self.rng.random() < probability

    def usually(self, usual, *near_misses):
        return self.pick(*near_misses) if self.chance(self.oddness) else usual

    def either_way(self, a, operator, b):
        return self.pick(f"{a} {operator} {b}", f"{b} {operator} {a}")

    def width(self):
        return self.pick(*WIDTHS)

    def tokens(self):
        return self.pick(1, 1, 2, 3, *[self.length] * 4, *[0] * self.chance(0.1))

    def sizes(self, shape):
        return "(" + "".join("n, " if size == self.length else f"{size}, " for size in shape) + ")"

    def given(self, expression):
        name = f"x{len(self.inputs)}"
        self._run(f"{name} = {expression}")
        self.inputs.append((name, expression))
        return name

    def fresh(self, shape, dtype=None, scale=1, learned=True):
        """A new input, at times in an awkward layout."""
        if math.prod(shape) > self.most_elements:
            raise Refused
        dtype = NAMES[dtype or self.dtype]
        text = f"t.randn(*{self.sizes(shape)}, dtype={dtype}, scale={scale:.2g})"
        if shape and 0 not in shape and self.chance(0.2):
            text = self.pick(*LAYOUTS[len(shape) < 2 :]).format(text)
        elif dtype == "F32" and self.chance(0.01):
            text = f"torch.complex(*[{text}] * 2).conj().imag"
        return self.given(
            text + ".requires_grad_()" * (learned and self.learns and self.chance(0.6))
        )

    def like(self, shape, dtype, scale=1):
        """A tensor of this shape: a new input, another view of an input, or an earlier tensor."""
        known = [
            x for x in self.operands if (self[x].shape, self[x].dtype) == (tuple(shape), dtype)
        ]
        if not known or self.chance(0.5):
            self.operands.insert(0, self.fresh(shape, dtype, scale))
            return self.operands[0]
        name = self.pick(*known)
        if name not in self._locals and not self[name].requires_grad and self.chance(0.2):
            return self.given(f"{name}[...]")
        return name

    def broadcastable(self, shape):
        return [size if self.chance(0.6) else 1 for size in shape][self.pick(0, 0, 1, 2) :]

    def operand(self):
        """Most often the latest result, so that patterns follow each other."""
        known = [x for x in self.operands if self[x].ndim > 1 and self[x].shape[-1]]
        if known and self.chance(0.85):
            return known[-1] if self.chance(0.7) else self.pick(*known)
        batch = self.pick((), (1,), (2,), (3,), (2, 3))
        return self.like((*batch, self.tokens(), self.width()), self.dtype)

    def let(self, expression):
        name = f"v{len(self._locals)}"
        self._run(f"{name} = {expression}")
        self.lines.append(f"{name} = {expression}")
        self._locals.append(name)
        if self[name].numel() > self.most_elements:
            raise Refused
        if self.chance(self.unrest):
            with suppress(Refused):
                self._disturb()
        return self.let(self.pick(*NO_CHANGES).format(name)) if self.chance(0.02) else name

    def do(self, statement):
        self._run(statement)
        self.lines.append(statement)

    def finish(self, name):
        """The result of a pattern, which others may start from if it is moderate."""
        value = self[name].detach()
        if value.dtype in NAMES and (value.abs() < 50).all():
            self.operands.append(name)
        if name not in self.operands or self.chance(0.3):
            self.results.append(name)

    def return_unused(self):
        mentions = Counter(re.findall(r"\w+", " ".join(self.lines + self.results)))
        self.results += [x for x in self.operands if x in self._locals and mentions[x] == 1]

    def _disturb(self):
        recent = [*self._locals[-4:], *(name for name, _ in self.inputs[-3:]), *self.operands[-2:]]
        floats = [x for x in recent if self[x].dtype in NAMES]
        if not floats:
            raise Refused
        if self.chance(0.5):
            self.do(self.pick(*DISTURBANCES).format(v=self.pick(*floats), u=self.pick(*floats)))
        else:
            self.results.append(self.let(self.pick(*OTHER_USES).format(self.pick(*floats))))

    def _run(self, statement):
        try:
            exec(statement, self._namespace)
        except (RuntimeError, IndexError, TypeError, ValueError) as error:
            raise Refused from error
