"""Plans for einsums: each pair of operands is one strided, batched GEMM, or one template."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from fusedk.lowering import ops
from fusedk.lowering.expression.ir import Expression
from fusedk.lowering.kernels import table
from fusedk.lowering.kernels.copies import dense, plan_rearrangement
from fusedk.lowering.kernels.epilogue import NO_EPILOGUE, Epilogue
from fusedk.lowering.kernels.gemm import vendor
from fusedk.lowering.kernels.gemm.problem import Gemm
from fusedk.lowering.kernels.layouts import shaped_like
from fusedk.lowering.kernels.records import Launch, Step, supported
from fusedk.lowering.kernels.table import Kernel, Stock, enter, on_untimed_gpus, with_wgmma
from fusedk.lowering.kernels.templates.elementwise import elementwise_templates
from fusedk.lowering.kernels.templates.operands import TemplateProblem, template_function
from fusedk.lowering.kernels.templates.reduction import reduction_template
from fusedk.lowering.kernels.templates.template import Template
from fusedk.lowering.ops.einsum_order import contraction_order, labels_of
from fusedk.lowering.runtime.platform import Device

_CACHED_BYTES = 2**25
_TIMES = template_function(Expression.building(lambda a, b: a * b, 2))
Run = list[str]  # Labels, outermost first, that step through memory as one axis.


@dataclass(frozen=True)
class Operand:
    """A tensor as its stride for each label. A label that it lacks is broadcast."""

    tensor: Tensor
    strides: dict[str, int]

    @staticmethod
    def of(x: Tensor, labels: Sequence[str]) -> "Operand":
        strides: dict[str, int] = {}
        for label, size, stride in zip(labels, x.shape, x.stride(), strict=True):
            if size != 1:  # A repeated label is a diagonal, whose strides add up.
                strides[label] = strides.get(label, 0) + stride
        return Operand(x, strides)

    def stride(self, label: str) -> int:
        return self.strides.get(label, 0)

    def view(self, runs: Sequence[Run], sizes: Mapping[str, int]) -> Tensor:
        shape = [math.prod(sizes[label] for label in run) for run in runs]
        return self.tensor.as_strided(shape, [self.stride(run[-1]) if run else 0 for run in runs])

    def outermost_first(self) -> list[str]:
        return sorted(self.strides, key=self.stride, reverse=True)


class Contraction:
    """The GEMMs of one einsum, and the copies between them where strides call for one."""

    def __init__(self, step: Step) -> None:
        self.parts: list[Gemm | Template[Any] | Launch] = []
        self.multiplications = 0
        tensors = step.arguments.get("operands") or [step["a"], step["b"]]
        out = step.arguments.get("out", step.result)
        terms, output, self.sizes = labels_of(step["equation"], [x.shape for x in tensors])
        operands = list(map(Operand.of, tensors, terms))
        y, self._output = Operand.of(out, output), output
        epilogue = Epilogue.adding(step.arguments.get("addend"), out.dtype)
        if not step.epilogue.is_empty:
            own = step.op.layout(step.arguments)
            epilogue = step.epilogue.viewed(lambda x: shaped_like(x, own))
        order = contraction_order([set(x.strides) for x in operands], set(y.strides), self.sizes)
        for first, second in order[:-1]:
            b, a = operands.pop(second), operands.pop(first)
            kept = {label for x in (*operands, y) for label in x.strides}
            # What a later GEMM has as a batch axis belongs outermost.
            batched = y.strides.keys() & {label for x in operands for label in x.strides}
            a, b = (b, a) if batched & (b.strides.keys() - a.strides.keys()) else (a, b)
            operands.append(self._room_for(a, b, kept, a.tensor))
            self._multiply(a, b, operands[-1], NO_EPILOGUE)
        a, b = operands
        self._multiply(a, b, y, epilogue)

    def _room_for(self, a: Operand, b: Operand, kept: set[str], like: Tensor) -> Operand:
        left, right = ([n for n in x.outermost_first() if n in kept] for x in (a, b))
        labels = list(dict.fromkeys([*(n for n in left if n in right), *left, *right]))
        return Operand.of(like.new_empty([self.sizes[label] for label in labels]), labels)

    def _runs(self, labels: Sequence[str], operands: Sequence[Operand]) -> list[Run]:
        runs: list[Run] = []
        for label in labels:
            size = self.sizes[label]
            if runs and all(x.stride(runs[-1][-1]) == size * x.stride(label) for x in operands):
                runs[-1].append(label)
            else:
                runs.append([label])
        return runs

    def _gemm(self, a: Operand, b: Operand, y: Operand, epilogue: Epilogue) -> Gemm | None:
        """The pair as one GEMM with no copy, or None if that takes more axes than a kernel has."""
        operands = [a, b, y, *(Operand.of(x, self._output) for x in epilogue.tensors)]
        kept = y.outermost_first()
        summed = [
            n for n in dict.fromkeys(a.outermost_first() + b.outermost_first()) if n not in kept
        ]
        *folds, depth = self._runs(summed, operands) or [[]]
        *more_rows, rows = self._runs([n for n in kept if n not in b.strides], operands) or [[]]
        only_in_b = [n for n in kept if n not in a.strides]
        *more_columns, columns = self._runs(only_in_b, operands) or [[]]
        shared = self._runs([n for n in kept if n in a.strides and n in b.strides], operands)
        batches = [*shared, *more_rows, *more_columns]
        if len(batches) > 2 or len(folds) > 1:
            return None
        batches, fold = [[], [], *batches][-2:], folds[0] if folds else []
        if rows and (not columns or y.stride(rows[-1]) < y.stride(columns[-1])):
            a, b, rows, columns = b, a, columns, rows  # Results are stored along their columns.
        result = [*batches, [], rows, columns]
        return Gemm(
            a.view([*batches, fold, rows, depth], self.sizes),
            [b.view([*batches, fold, columns, depth], self.sizes)],
            [y.view(result, self.sizes)],
            epilogue=epilogue.viewed(
                lambda x: Operand.of(x, self._output).view(result, self.sizes)
            ),
        )

    def _multiply(self, a: Operand, b: Operand, y: Operand, epilogue: Epilogue) -> None:
        if not y.tensor.numel():
            return
        # A label that only one operand sums over is repeated along the other.
        summed = dict.fromkeys((n for n in a.strides | b.strides if n not in y.strides), 0)
        a, b = (Operand(x.tensor, summed | x.strides) for x in (a, b))
        self.multiplications += math.prod(self.sizes[label] for label in y.strides | summed)
        if epilogue.is_empty and self._add_template(a, b, y, list(summed)):
            return
        room = self._room_for(a, b, set(y.strides), y.tensor)
        order = [*room.outermost_first(), *summed]
        shared = a.strides.keys() & b.strides.keys() & y.strides.keys()
        # With a batch axis innermost, every load of a matrix would be a gather.
        a, b = (
            self._dense(x, order) if shared & set(x.outermost_first()[-1:]) else x for x in (a, b)
        )
        if not self._add_gemm(a, b, y, epilogue):
            a, b = self._dense(a, order), self._dense(b, order)
            if not self._add_gemm(a, b, y, epilogue):
                fits = epilogue.is_empty and self._add_gemm(a, b, room, NO_EPILOGUE)
                supported(fits, "the result has too many separate axes")
                source, target = (x.view([[n] for n in y.strides], self.sizes) for x in (room, y))
                self.parts.append(plan_rearrangement(source, target))

    def _add_template(self, a: Operand, b: Operand, y: Operand, summed: list[str]) -> bool:
        """Add the pair as a template, if it has no sum or one side is a vector, and say if so."""
        kept = y.outermost_first()
        has_matrices = all(y.strides.keys() - x.strides.keys() for x in (a, b))
        result = y.view([[label] for label in kept], self.sizes)
        inputs = [x.view([[label] for label in kept + summed], self.sizes) for x in (a, b)]
        if not inputs[0].numel() or (summed and (has_matrices or not result.is_contiguous())):
            return False
        problem = TemplateProblem(_TIMES, inputs, (), result)
        dims = range(len(kept), len(kept + summed)) if kept else None
        self.parts.append(
            reduction_template(problem, "sum", dims)
            if summed
            else elementwise_templates(problem)[0]
        )
        return True

    def _add_gemm(self, a: Operand, b: Operand, y: Operand, epilogue: Epilogue) -> bool:
        if gemm := self._gemm(a, b, y, epilogue):
            self.parts.append(gemm)
        return gemm is not None

    def _dense(self, x: Operand, order: list[str]) -> Operand:
        labels = [n for n in order if n in x.strides]
        arranged = x.view([[label] for label in labels], self.sizes)
        if arranged.is_contiguous():
            return Operand.of(arranged, labels)
        copies: list[Launch] = []
        copy = dense(arranged, copies)
        self.parts += copies
        return Operand.of(copy, labels)


def plan_einsum(step: Step, device: Device) -> list[Launch]:
    supported(not step.arguments.get("vendor"), "the caller asked for the vendor's library")
    launches: list[Launch] = []
    for part in Contraction(step).parts if step.arguments.get("out", step.result).numel() else ():
        if isinstance(part, Gemm):
            launches += table.plan(part, device)
        else:
            launches += part.plan(device) if isinstance(part, Template) else [part]
    return launches


def _cost(step: Step, device: Device) -> float:
    """The cost of an einsum is that of its slowest GEMM."""
    if not step.epilogue.is_empty:
        last = Contraction(Step(step.op, step.arguments, step.op.layout(step.arguments))).parts[-1]
        supported(isinstance(last, Gemm), "an einsum with a vector or no sum takes no epilogue")
    products = [part for part in Contraction(step).parts if isinstance(part, Gemm)]
    costs = (table.cost(gemm, device) for gemm in products)
    return max(costs, default=device.architecture.costs.one_pass)


def _cost_of_reducing(step: Step, device: Device) -> float:
    """Inductor's cost, where it never stores a result that fusedk would read back from memory."""
    parts = Contraction(step).parts
    spills = any(isinstance(x, Gemm) and x.ys[0].nbytes > _CACHED_BYTES for x in parts)
    supported(spills and isinstance(parts[-1], Template), "no large product is only reduced")
    return device.architecture.costs.best


def _plain_cost(step: Step, device: Device) -> float:
    return vendor.cost_if_large(Contraction(step).multiplications, device)


enter(
    [ops.einsum],
    Kernel(plan_einsum, _cost, anchors=True, takes_epilogue=True, stores_anywhere=True),
    Stock("the vendor's product is faster, but for aligned 16-bit operands on Hopper", vendor.cost),
    Stock(
        "Inductor is faster where a product too large for the cache is only reduced",
        _cost_of_reducing,
        with_wgmma,
    ),
    Stock(vendor.LARGE_AND_PLAIN, _plain_cost, on_untimed_gpus),
)
enter([ops.einsum_into], Kernel(plan_einsum))
