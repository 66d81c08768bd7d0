"""The data that planning takes and gives.

Planning sees tensors on the `meta` device. Their storages stand for buffers, and their offsets
keep the real alignment, so a plan names no address and needs no GPU.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, ClassVar

from torch import Tensor

from fusedk.lowering.codegen.source import Constant, kernel_source
from fusedk.lowering.configs.choice import Choice
from fusedk.lowering.kernels.epilogue import NO_EPILOGUE, Epilogue
from fusedk.lowering.ops.definition import Op, results_in
from fusedk.lowering.runtime.platform import Unsupported
from fusedk.lowering.torch_internals import storage_of

# What the launches of a list have computed so far for any step, by the storages that they read.
Reusable = dict[frozenset[int], dict[Any, Any]]
STOCK = "stock"  # What a `StockCall` has as its kernel's name.


def supported(condition: Any, reason: str) -> None:
    """Refuse the problem, with this reason, unless the condition holds."""
    if not condition:
        raise Unsupported(reason)


def check_runs(choice: Choice[Any]) -> None:
    """Refuse the problem if the configuration chosen for it breaks one of its kernel's rules."""
    if (reason := choice.reason(choice.config)) is not None:
        raise Unsupported(reason)


@dataclass(eq=False)
class Step:
    """One call of an op."""

    op: Op[..., Any]
    arguments: dict[str, Any]
    result: Any
    reusable: Reusable = field(default_factory=dict)
    readers: Mapping[int, int] = field(default_factory=dict)  # How many steps read each storage.
    # What its kernel also does, with tensors in the order that the op's own result has in memory.
    epilogue: Epilogue = NO_EPILOGUE
    stores_slice: bool = False  # Its result is a part of a buffer, which others fill too.
    merged: Sequence["Step"] = ()  # The steps that it stands for, if not itself.
    whole: "Step | None" = None  # The program's step, if this is a part of one.
    is_stock: bool = False  # Whether it is left to the vendor, though a kernel could take it.

    def __getitem__(self, name: str) -> Any:
        return self.arguments[name]

    @property
    def results(self) -> tuple[Tensor, ...]:
        kept = self.epilogue.kept
        return (*results_in(self.result), *([kept.tensor] if kept else []))

    @cached_property
    def operands(self) -> dict[str, Tensor]:
        given = _flattened(self.arguments | {"epilogue": self.epilogue.inputs})
        return {name: x for name, x in given.items() if isinstance(x, Tensor)}

    @cached_property
    def reads(self) -> set[int]:
        return set(map(storage_of, self.operands.values()))

    @cached_property
    def writes(self) -> set[int]:
        written = [*self.results, *(self[name] for name in self.op.writes)]
        return {storage_of(x) for x in written if x is not None}

    @property
    def originals(self) -> list["Step"]:
        """The program's own steps that it stands for."""
        return [step for part in self.merged for step in part.originals] or [self]

    def reads_what_it_writes(self) -> bool:
        """Whether an operand aliases what the op writes, which would race. An addend may be it."""
        return not self.op.refuses_overlap and any(
            storage_of(x) == storage_of(self[written])
            and not (name == "addend" and _coincide(x, self[written]))
            for written in self.op.writes
            for name, x in self.operands.items()
            if name != written
        )

    def conflicts_with(self, other: "Step") -> bool:
        apart = self.stores_slice and other.stores_slice  # Two slices never overlap.
        both_write = not apart and self.writes & other.writes
        return bool(both_write or self.writes & other.reads or self.reads & other.writes)


def _coincide(a: Tensor, b: Tensor) -> bool:
    return (a.storage_offset(), a.stride()) == (b.storage_offset(), b.stride())


@dataclass(frozen=True, eq=False)
class TensorMap:
    """A TMA descriptor of up to five axes: of 16-bit elements, or of float32 read as TF32."""

    WORDS: ClassVar[int] = 16

    tensor: Tensor
    box_rows: int
    box_columns: int = 64


Field = Tensor | TensorMap | int | float | None


@dataclass(eq=False)
class Launch:
    """One kernel launch. `params` mirrors the kernel's `Params`, with tensors for its pointers."""

    kernel: str
    constants: dict[str, Constant]
    params: dict[str, Any]
    blocks: int
    threads: int
    block_groups: int = 1
    cluster: int = 1
    shared_bytes: int = 0  # For a kernel that needs more than it may declare.
    # What the kernel reads before it waits for earlier kernels.
    early: Sequence[Tensor | None] = ()
    zeroed: Sequence[Tensor] = ()  # Its counters, which must be 0 when it starts.
    has_strayed: Tensor | None = None  # Where it notes a bad cache position, for a later launch.
    waits_first: bool = False  # The next kernel starts only once this one's wait is over.
    choice: Choice[Any] | None = None  # What chose its parameters, if they can be tuned.
    auxiliary: bool = False  # It copies, sorts, summarises or merges for another.
    steps: Sequence[Step] = ()
    dependent: bool = False  # A programmatic dependent launch (PDL), which may start early.

    def __post_init__(self) -> None:
        supported(self.blocks < 2**31 and self.block_groups < 2**16, "the tensors are too large")

    @cached_property
    def fields(self) -> dict[str, Field]:
        return _flattened(self.params)

    @cached_property
    def source(self) -> str:
        words = {name: getattr(field, "WORDS", 1) for name, field in self.fields.items()}
        return kernel_source(self.kernel, self.constants, words)

    @cached_property
    def tensors(self) -> list[Tensor]:
        fields = (x for x in self.fields.values() if isinstance(x, (Tensor, TensorMap)))
        return [x.tensor if isinstance(x, TensorMap) else x for x in fields]

    @property
    def entry(self) -> str:
        return self.kernel.rpartition("/")[2]


@dataclass(eq=False)
class StockCall(Launch):
    """A step that runs on stock PyTorch, in a launch's place."""

    reason: str = ""

    @staticmethod
    def of(step: Step, reason: str) -> "StockCall":
        tensors = {"operands": list(step.operands.values()), "results": list(step.results)}
        return StockCall(STOCK, {}, tensors, blocks=0, threads=0, reason=reason)


def _flattened(tree: Any, path: str = "") -> dict[str, Any]:
    """The leaves of nested dicts and lists, by their paths as C++ spells them."""
    leaves: dict[str, Any] = {}
    named = isinstance(tree, dict)
    items: Any = tree.items() if named else enumerate(tree)
    for key, item in items:
        name = (f"{path}.{key}" if path else key) if named else f"{path}[{key}]"
        if type(item) is not int and isinstance(item, (dict, list, tuple)):  # Most are integers.
            leaves |= _flattened(item, name)
        else:
            leaves[name] = item
    return leaves


def main_kernel(launches: Sequence[Launch]) -> str:
    """The kernel that does a step's own work."""
    return min(launches, key=lambda launch: launch.auxiliary).kernel
