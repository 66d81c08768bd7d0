"""Plans for linear layers: the few-row product where it can run, and otherwise a tiled one."""

from collections.abc import Sequence

from torch import Tensor

from fusedk.lowering.kernels import few_rows
from fusedk.lowering.kernels.copies import as_matrix
from fusedk.lowering.kernels.gemm import Product, as_matrices, plan_gemm, suits_warpgroups
from fusedk.lowering.kernels.records import Launch, Step, supported
from fusedk.lowering.runtime.platform import Device, Unsupported


def _product(steps: Sequence[Step]) -> tuple[Product, list[Launch]]:
    """Layers with one input as one product, and the copies that must come first."""
    copies: list[Launch] = []

    def matrix(x: Tensor) -> Tensor:
        return as_matrices(as_matrix(x, copies))

    weights, biases = zip(*(pair for s in steps for pair in few_rows.weights_of(s)), strict=True)
    residual = steps[0].arguments.get("residual")
    product = Product(
        matrix(steps[0]["x"]),
        list(map(as_matrices, weights)),
        [matrix(step.result) for step in steps],
        biases,
        steps[0]["activation"],
        None if residual is None else matrix(residual),
    )
    return product, copies


def plan_tiled(steps: Sequence[Step], device: Device) -> list[Launch]:
    product, copies = _product(steps)
    return [*copies, *plan_gemm(product, device)]


def plan_linear(step: Step, device: Device) -> list[Launch]:
    try:
        few_rows.check_is_faster(step)
        return few_rows.plan_product(step, device)
    except Unsupported:
        return plan_tiled([step], device)


def check_is_faster(step: Step, device: Device) -> None:
    try:
        few_rows.check_is_faster(step)
    except Unsupported:
        product, copies = _product([step])
        supported(
            suits_warpgroups(product, device) and not copies,
            "the vendor's product is faster, but for few aligned rows or 16-bit ones on Hopper",
        )
