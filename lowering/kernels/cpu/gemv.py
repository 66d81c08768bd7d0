"""Plans for cpu/gemv.h."""

from collections.abc import Sequence

from torch import Tensor

from fusedk.lowering import ops
from fusedk.lowering.kernels.cpu.norm import norm_params
from fusedk.lowering.kernels.cpu.operands import launch, rows_of
from fusedk.lowering.kernels.cpu.weights import check_one_format, weight_params
from fusedk.lowering.kernels.gemm.formats import Weight, layer_of
from fusedk.lowering.kernels.layouts import REGROUPED, token_count, viewed
from fusedk.lowering.kernels.records import Launch, Step, supported
from fusedk.lowering.kernels.table import Kernel, Stock, enter, on_cpus
from fusedk.lowering.ops.products import ACTIVATIONS
from fusedk.lowering.runtime.platform import Device
from fusedk.lowering.shapes import ceil_div

_MOST_LAYERS = 4
FEW_TOKENS = 16
# So many multiplications take as long as splitting a launch list. With a short K torch still wins.
_SMALL, _LONG_SUM = 2**21, 128
_STAGED_ELEMENTS = 64 * 1024  # The tokens of a unit stay in a second-level cache.


def activation_code(activation: str | None) -> int:
    return list(ACTIVATIONS).index(activation)


def output_blocking(tokens: int, weights: Sequence[Weight]) -> tuple[int, int]:
    """Choose how many outputs a unit of work has, and the most that a thread does at once."""
    transposed = any(weight.data.stride(-1) != 1 < weight.data.shape[-1] for weight in weights)
    # Up to four tokens share one pass over the weights. More must find them in a cache.
    return 64 if transposed else 16, 1536 if tokens <= 4 else 192 if transposed else 48


def staged_tokens(tokens: int, depth: int) -> int:
    return min(tokens, max(_STAGED_ELEMENTS // depth // 12 * 12, FEW_TOKENS))


def _by_token(y: Tensor, x: Tensor) -> Tensor:
    """View `y` with the leading axes of `x`, which has as many rows."""
    return viewed(y, (*x.shape[:-1], y.shape[-1]), REGROUPED)


def plan_gemvs(steps: Sequence[Step], norm: Step | None = None) -> Launch:
    """Plan a gated pair, or linear layers that share their input, which `norm` may give."""
    x, residual = (norm or steps[0])["x"], steps[0].arguments.get("residual")
    tokens, depth = token_count(x), x.shape[-1]
    supported(depth, "the rows are empty")
    supported(steps[0].arguments.get("x_scales") is None, "the rows are quantised")
    pairs = [layer_of(step).weights for step in steps]
    weights = [weight for pair in pairs for weight in pair]
    check_one_format(weights)
    block, most_outputs = output_blocking(tokens, weights)
    output_blocks = sum(ceil_div(step.result.shape[-1], block) for step in steps)
    unit_tokens = staged_tokens(tokens, depth)

    spare = [None] * (_MOST_LAYERS - len(steps))
    ys = [*(_by_token(step.result, x) for step in steps), *spare]
    rows = rows_of(
        x=x,
        residual=None if residual is None else _by_token(residual, x),
        **{f"y{i}": y for i, y in enumerate(ys)},
    )
    layers = [
        {
            "weight": weight_params(pair[0] if pair else None),
            "y": rows.pop(f"y{i}"),
            "outputs": 0 if y is None else y.shape[-1],
        }
        for i, (pair, y) in enumerate(zip([*pairs, *spare], ys, strict=True))
    ]
    params = rows | {
        "norm": norm_params(norm),
        "layers": layers,
        "up": weight_params(pairs[0][1] if len(pairs[0]) > 1 else None),
        "activation": activation_code(steps[0]["activation"]),
        "depth": depth,
        "unit_tokens": unit_tokens,
        "unit_outputs": block,
        "output_blocks": output_blocks,
        "most_outputs": most_outputs,
    }
    return launch("few_rows", params, ceil_div(tokens, unit_tokens) * output_blocks)


def plan_linear(step: Step, device: Device) -> list[Launch]:
    return [plan_gemvs([step])]


def _stock_cost(step: Step, device: Device) -> float:
    x = step["x"]
    supported(token_count(x) > FEW_TOKENS, "there are few rows")
    supported(x.dtype not in device.architecture.slow_dtypes, "torch has no fast product for it")
    is_small = x.shape[-1] >= _LONG_SUM and step.result.numel() * x.shape[-1] <= _SMALL
    supported(not is_small, "the product is small")
    return device.architecture.costs.best


_STOCK = Stock("torch's product is faster for many rows", _stock_cost, on_cpus)
LAYERS = (ops.linear, ops.gated_linear, ops.scaled_linear)
enter(LAYERS, Kernel(plan_linear, runs_on=on_cpus, anchors=True), _STOCK)
