"""Describing a norm's rows to portable/norm/row.h, in a pass of its own or within a GEMM."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

from torch import Tensor

from fusedk.lowering.checks import FLOATS
from fusedk.lowering.codegen.source import Constant
from fusedk.lowering.expression.ir import Expression, inputs
from fusedk.lowering.kernels.epilogue import NO_EPILOGUE, Epilogue
from fusedk.lowering.kernels.epilogue_params import epilogue_constants, function_of, input_list
from fusedk.lowering.kernels.layouts import as_rows, check_coalesced, shaped_like, widest_vector
from fusedk.lowering.kernels.norm.affine import (
    affine_params,
    affine_tensors,
    affine_type,
    norm_kind,
)
from fusedk.lowering.kernels.pointwise.expressions import expression_of, is_pointwise
from fusedk.lowering.kernels.records import Step, supported
from fusedk.lowering.shapes import ceil_div


def epilogue_of(norm: Step) -> Epilogue:
    """The norm's epilogue, with its tensors in the shape of the norm's rows."""
    if norm.epilogue.is_empty:
        return NO_EPILOGUE
    own = norm.op.layout(norm.arguments)
    return norm.epilogue.viewed(lambda x: shaped_like(x, own))


def first_stage(step: Step) -> tuple[Tensor, Step | None, Epilogue]:
    """Split a step before a norm into the rows it reads, any norm of those, and an epilogue."""
    if not is_pointwise(step):
        supported(step.epilogue.kept is None, "the first of two norms stores only its result")
        return step["x"], step, epilogue_of(step)
    expression, operands = expression_of(step)
    check_coalesced([*operands, step.result])
    floats = [index for index, x in enumerate(operands) if x.dtype in FLOATS]
    supported(floats, "the expression reads no floats")
    place = max(floats, key=lambda index: sum(map(bool, operands[index].stride())))
    x, *others = inputs(len(operands))
    reordered = Expression.of(expression(*others[:place], x, *others[place:]), len(operands))
    return operands[place], None, Epilogue(reordered, operands[:place] + operands[place + 1 :])


@dataclass(frozen=True, eq=False)
class NormRows:
    """A norm, with any `first` step that gives its rows."""

    norm: Step
    first: Step | None = None
    stores_first: bool = False

    @cached_property
    def _start(self) -> tuple[Tensor, Step | None, Epilogue]:
        return first_stage(self.first) if self.first else (self.norm["x"], None, NO_EPILOGUE)

    @cached_property
    def _after(self) -> Epilogue:
        return epilogue_of(self.norm)

    @cached_property
    def _stored(self) -> dict[str, Tensor | None]:
        total = self.first.result if self.first and self.stores_first else None
        kept = self._after.kept.tensor if self._after.kept else None
        return {"sum": total, "y": self.norm.result, "kept": kept}

    @property
    def steps(self) -> list[Step]:
        return [self.first, self.norm] if self.first else [self.norm]

    @property
    def x(self) -> Tensor:
        return self._start[0]

    @property
    def width(self) -> int:
        return self.x.shape[-1]

    @property
    def count(self) -> int:
        return self.x.shape[:-1].numel()

    @cached_property
    def vector(self) -> int:
        weights = [*affine_tensors(self._start[1]), *affine_tensors(self.norm)]
        return widest_vector([self.x, *self._stored.values(), *weights])

    @property
    def kind(self) -> dict[str, Any]:
        _, first_norm, before = self._start
        adds, norms = bool(before.inputs or self._after.inputs), 1 + bool(first_norm)
        return {"reads": self.x.dtype, "vector": self.vector, "adds": adds, "norms": norms}

    @property
    def held_bytes(self) -> int:
        """The most bytes of each channel that are in registers at once."""
        x, _, before = self._start
        return max(x.itemsize + sum(t.itemsize for t in before.inputs), self.norm["x"].itemsize)

    def items(self, team: int) -> int:
        return ceil_div(self.width, self.vector * team)

    def described(
        self, team: int, stores_norm: bool = True, **beside: Tensor | None
    ) -> tuple[dict[str, Constant], dict[str, Any], dict[str, Any]]:
        """Return the constants, the `NormRows` struct, and the `Rows` of each tensor `beside`."""
        (x, first_norm, before), after, norm = self._start, self._after, self.norm
        tensors = {"x": x, **self._stored} | ({} if stores_norm else {"y": None})
        for name, epilogue in (("first_inputs", before), ("inputs", after)):
            tensors |= {f"{name}[{i}]": t for i, t in enumerate(epilogue.inputs or [None])}
        rank, params = as_rows(**tensors, **beside)
        others = {name: params.pop(name) for name in beside}
        params["width"] = self.width
        params |= {"first_affine": affine_params(first_norm), "affine": affine_params(norm)}
        constants: dict[str, Constant] = {
            "In": x.dtype,
            "Sum": norm["x"].dtype,
            "Out": norm.result.dtype,
            "FIRST_STAGE": self.first is not None,
            "FIRST_NORM": norm_kind(first_norm),
            "FirstAffine": affine_type(first_norm),
            "FirstInputs": input_list(before.inputs, self.vector),
            "first_epilogue_of": function_of(before.expression, before.rounding, norm["x"].dtype),
            "NORM": norm_kind(norm),
            "NormAffine": affine_type(norm),
            "Inputs": input_list(after.inputs, self.vector),
            **epilogue_constants(after, norm.result.dtype),
            "RANK": rank,
            "VECTOR": self.vector,
            "ITEMS": self.items(team),
            "TEAM": team,
        }
        return constants, params, others
