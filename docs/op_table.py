"""Rewrite the table at the end of ops.md, by planning each op of the selftest for each device."""

import re
from collections.abc import Iterator
from pathlib import Path

from fusedk import ops
from fusedk.lowering.kernels.records import Step
from fusedk.lowering.ops.definition import Op
from fusedk.lowering.regions.planner import plan
from fusedk.lowering.runtime import cuda, hip, metal
from fusedk.lowering.runtime.platform import Device, Unsupported
from fusedk.lowering.runtime.targets import description_of
from fusedk.selftest import SAMPLES

DOCS = Path(__file__).parent
PAGE = DOCS / "ops.md"
MARK = "<!-- `python docs/op_table.py` writes the rest of this page. -->\n"
_OP_PAGES = ("ops.md", "rotary.md", "scaled.md", "sparse.md")
_HOPPER = cuda.describe((9, 0), multiprocessors=132)
# Each device, and the most that has been done with its kernels.
_COLUMNS = {
    "CUDA, Hopper": (_HOPPER, "**run**"),
    "CUDA, others": (cuda.describe((8, 0), multiprocessors=108), "compiled"),
    "HIP": (hip.describe(multiprocessors=304), "compiled"),
    "Metal": (metal.describe(cores=40), "emulated"),
    "CPU": (description_of("cpu"), "**run**"),
}


def _has_kernel(step: Step, device: Device) -> bool:
    try:
        return bool(plan([step], step.results, device, "own"))
    except Unsupported:
        return False


def _link(name: str) -> str:
    """To the section that gives the op's signature."""
    for page in _OP_PAGES:
        for section in (DOCS / page).read_text().split("\n## ")[1:]:
            if re.search(rf"(?m)(^|= |^\| `){name}\(", section):
                anchor = section.partition("\n")[0].lower().replace(",", "").replace(" ", "-")
                return f"[`{name}`]({page.removeprefix(PAGE.name)}#{anchor})"
    raise LookupError(f"no page gives the signature of {name}")


def _rows() -> Iterator[list[str]]:
    steps = [step for x in SAMPLES for step in x.plan(x.dtypes[0], _HOPPER, "own").steps]
    yield ["Op", *_COLUMNS]
    yield ["---"] * (1 + len(_COLUMNS))
    for name in sorted(ops.__all__):
        if isinstance(op := getattr(ops, name), Op):
            cells = (
                word if any(_has_kernel(x, device) for x in steps if x.op is op) else "stock"
                for device, word in _COLUMNS.values()
            )
            yield [_link(name), *cells]


def page() -> str:
    table = "".join(f"| {' | '.join(row)} |\n" for row in _rows())
    return f"{PAGE.read_text().partition(MARK)[0]}{MARK}\n{table}"


if __name__ == "__main__":
    PAGE.write_text(page())
